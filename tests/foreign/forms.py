"""Sorts PTX instructions into forms. Two instructions of one form mean the same, whatever their spelling."""

import re

# Modifiers that change no result of a single thread: cache hints, scopes, and synonyms.
_HINT = re.compile(r"uni|aligned|volatile|weak|relaxed|nc|c[agsv]|lu|L[12]::.*|tile|cta|gpu|sys")
# These move bits, or compute the same bits from signed and unsigned integers.
_SIGNLESS = re.compile(r"(ld|st|mov|selp|mapa)\.|(.*add|sub|mul\.lo|mad\.lo|setp\.(eq|ne))\.[bsu]\d")
_SIGN_EXTENDING = re.compile(r"ld\..*\.s(8|16|32)$")


def form_of(instruction, kernel):
    """The opcode without hints, and after it whatever the operands add to its meaning."""
    name = instruction.opcode.name.replace("::cta", "")
    name = ".".join(part for part in name.split(".") if not _HINT.fullmatch(part))
    name = re.sub(r"^barrier\.(?=sync|arrive)", "bar.", name)
    name = re.sub(r"\.m64n\d+k", ".m64nNk", name)
    name = re.sub(r"^(add|sub|mul)\.rn", r"\1", name)  # it is the default, and only keeps ptxas from fusing
    name = name.replace(".m8n8", "")  # it may stand on either side of the count
    if _SIGNLESS.match(name) and not _SIGN_EXTENDING.match(name):
        name = re.sub(r"\.[suf](\d+)$", r".b\1", name)
    notes = _operand_notes(instruction, kernel)
    return f"{name} ({', '.join(notes)})" if notes else name


def _operand_notes(instruction, kernel):
    handler, operands = instruction.opcode.handler, instruction.operands
    if handler == "wgmma":
        return _wgmma_notes(instruction, kernel)
    if handler in ("pack", "unpack"):
        return [f"{handler} {len(operands) - 1}"]
    if handler == "load_in_part":
        return ["some bytes used"]
    if handler == "copy_async":
        size = f"{kernel.registers[operands[4]]} bytes"
        return [size, "source size"] if len(operands) == 6 else [size]
    if handler == "barrier_sync" and len(operands) == 2:
        return ["thread count"]
    if handler == "mbarrier_arrive" and len(operands) == 4:
        return ["count"]
    return []


def _wgmma_notes(instruction, kernel):
    """After the accumulators come A, B, three flags, and the transpositions of those in shared memory."""
    operands = instruction.operands[instruction.results :]
    transposes_a, transposes_b = (kernel.registers[slot] for slot in operands[-2:])
    notes = []
    if len(operands) == 9:
        notes.append("A in registers")
    elif transposes_a:
        notes.append("A transposed")
    if transposes_b:
        notes.append("B transposed")
    return notes
