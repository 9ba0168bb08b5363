"""Parses one kernel of a PTX module into numbered register slots and a list of instructions."""

import math
import re
from dataclasses import dataclass, field, replace

from fused_softmax.emulator.calls import inline_calls
from fused_softmax.emulator.errors import EmulationError
from fused_softmax.emulator.opcodes import Opcode, decode

SHARED_START = 1024  # kSharedStart in native/machine.h
MAX_THREADS = 1024  # per block, on every GPU
_SPECIALS = [f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"]
_SPECIALS += ["%laneid", "%warpid", "%cluster_ctarank", "%cluster_nctarank"]
_UNWRITTEN = 0x7FF87FF8_7FF87FF8  # NaN in every float format

_VARIABLE = re.compile(r"(?:\.align\s+(\d+)\s+)?\.[busf](\d+)(?:\s+\.\w+|\s+\d+)*\s+([\w$]+)(?:\[(\d*)\])?")
_STATEMENT = re.compile(
    r"\s*(?:\.loc\s(?P<loc>[^\n]*)|(?P<brace>[{}])|(?P<label>[\w$]+):(?!:)|(?P<text>[^;]+);)"
)
# Inline assembly can leave a space inside an opcode.
_INSTRUCTION = re.compile(r"(?:@(!?)(\S+)\s+)?([\w.:]+(?:\s+\.[\w.:]+)*)\s*(.*)", re.DOTALL)


@dataclass(frozen=True)
class Instruction:
    """One PTX instruction. Its operands and its guard are slots: indices of `PtxKernel.registers`."""

    opcode: Opcode
    operands: list[int]
    guard: int
    guard_negated: bool
    line: int  # an index into PtxKernel.lines
    results: int = 1  # how many of the first operands it writes


@dataclass
class Segment:
    """A memory space whose variables are laid out in order of declaration."""

    end: int = 0
    variables: list[tuple[int, int]] = field(default_factory=list)  # (address, bytes)

    def place(self, declaration: str) -> tuple[str, int]:
        """Lays out one more variable. Returns its name and its address."""
        match = _VARIABLE.search(declaration)
        if match is None:
            raise EmulationError(f"unsupported: the declaration {declaration.strip()!r}")
        alignment, bits, name, count = match.groups()
        size = int(bits) // 8
        address = self.end + -self.end % int(alignment or size)
        elements = 1 if count is None else int(count or 0)  # dynamic shared memory is `name[]`
        self.end = address + size * elements
        self.variables.append((address, self.end - address))
        return name, address


class PtxKernel:
    """One kernel of a PTX module. `registers` has each slot's starting value; constants have slots too."""

    def __init__(self, module: str, name: str) -> None:
        module = re.sub(r"//.*", "", module)
        header = re.search(rf"\.entry {re.escape(name)}\((.*?)\)(.*?)\{{", module, re.DOTALL)
        if header is None:
            raise EmulationError(f"the PTX has no kernel named {name}")
        bound = re.search(r"\.(?:max|req)ntid ([\d, ]+)", header[2])

        self.name = name
        self.max_threads = math.prod(map(int, bound[1].split(","))) if bound else MAX_THREADS
        self.directives = header[2]
        self.params = Segment()
        self.shared = Segment(SHARED_START)
        self.local = Segment()
        self.registers = [0] * len(_SPECIALS)
        self.instructions: list[Instruction] = []
        self.lines = ["an unknown line"]

        self._files = dict(re.findall(r'\.file\s+(\d+)\s+"(.*?)"', module))
        self._inlined_at: dict[tuple[str, ...], int] = {}
        self._line = 0
        self._used_bytes: str | None = None  # the next load's mask, if NVRTC has widened it needlessly
        self._constants: dict[int, int] = {}
        # Inline assembly reuses names inside braces, so each brace opens a scope.
        self._scopes = [_Scope({special: slot for slot, special in enumerate(_SPECIALS)}, {"_"})]

        for declaration in filter(str.strip, header[1].split(",")):
            self._declare(self.params, declaration)
        for declaration in re.findall(r"^\.shared.*", module, re.MULTILINE):
            self._declare(self.shared, declaration)
        dynamic = re.findall(r"^\.extern \.shared.*", module, re.MULTILINE)
        slots = [self._declare(Segment(), declaration) for declaration in dynamic]
        self._parse_body(inline_calls(module[header.end() - 1 :], module))
        self.static_shared_bytes = self.shared.end - SHARED_START
        for declaration, slot in zip(dynamic, slots, strict=True):  # it follows every static variable
            self.registers[slot] = self.shared.place(declaration)[1]

    def shared_bytes(self, dynamic: int) -> int:
        return self.shared.end - SHARED_START + dynamic

    def is_register(self, slot: int) -> bool:
        """Whether a slot is a register, rather than a constant, an address or a special register."""
        return self.registers[slot] == _UNWRITTEN

    def _parse_body(self, body: str) -> None:
        for statement in _STATEMENT.finditer(body):
            text = statement["text"]
            if statement["loc"]:
                self._locate(statement["loc"])
            elif statement["brace"] == "{":
                self._scopes.append(_Scope())
            elif statement["brace"]:
                self._close_scope()
                if len(self._scopes) == 1:
                    return
            elif statement["label"]:
                self._scopes[-1].labels[statement["label"]] = len(self.instructions)
            elif text.startswith(".reg"):
                self._scopes[-1].declared.update(re.findall(r"[%\w$]+<?", re.sub(r"\.\w+|\d+>", "", text)))
            elif text.startswith((".shared", ".local")):
                self._declare(self.shared if text.startswith(".shared") else self.local, text)
            elif text.startswith(".pragma"):
                used_bytes = re.match(r'\.pragma "used_bytes_mask (\w+)"', text)
                if used_bytes is not None:
                    self._used_bytes = used_bytes[1]
            else:
                self._add_instruction(text)

    def _close_scope(self) -> None:
        scope = self._scopes.pop()
        for label, slot in scope.jumps:
            if label in scope.labels:
                self.registers[slot] = scope.labels[label]
            elif len(self._scopes) > 1:
                self._scopes[-1].jumps.append((label, slot))
            else:
                raise EmulationError(f"the label {label} is not defined")

    def _locate(self, directive: str) -> None:
        """Handles a .loc directive. Code inlined from a header gets the line of the kernel that calls it."""
        here, *caller = re.findall(r"(\d+) (\d+) (\d+)", directive)
        if caller and caller[0] in self._inlined_at:
            self._line = self._inlined_at[caller[0]]
        else:
            file, line, _ = caller[0] if caller else here
            self.lines.append(f"{self._files.get(file)}:{line}")
            self._line = len(self.lines) - 1
        self._inlined_at[here] = self._line

    def _add_instruction(self, text: str) -> None:
        match = _INSTRUCTION.fullmatch(text)
        if match is None:
            raise EmulationError(f"unsupported: the statement {text!r} at {self.lines[self._line]}")
        negated, guard, name, rest = match.groups()
        try:
            opcode = decode("".join(name.split()))
        except EmulationError as error:
            raise EmulationError(f"{error} at {self.lines[self._line]}") from None

        if opcode.handler == "branch":
            operands = [self._new_slot(0)]
            results = 0
            self._scopes[-1].jumps.append((rest.strip(), operands[0]))
        else:
            groups = [
                _split_operand(group) for group in re.findall(r"\[.*?\]|\{.*?\}|[^,\s]+", rest, re.DOTALL)
            ]
            opcode, groups = _fit_to_operands(opcode, groups, text)
            if opcode.handler == "load" and self._used_bytes is not None:
                opcode = replace(opcode, handler="load_in_part")
                groups.append([self._used_bytes])
                self._used_bytes = None
            operands = [self._slot(operand) for group in groups for operand in group]
            results = len(groups[0]) if groups and not rest.startswith("[") else 0
        self.instructions.append(
            Instruction(opcode, operands, self._slot(guard or "1"), bool(negated), self._line, results)
        )

    def _declare(self, segment: Segment, declaration: str) -> int:
        name, address = segment.place(declaration)
        slot = self._new_slot(address)
        self._scopes[-1].slots[name] = slot
        return slot

    def _new_slot(self, value: int) -> int:
        self.registers.append(value % 2**64)
        return len(self.registers) - 1

    def _slot(self, operand: str) -> int:
        """Returns an operand's slot. A negated predicate gets a new one, and an instruction to set it."""
        if operand[0] == "!":
            negation = [self._new_slot(0), self._slot(operand[1:])]
            self.instructions.append(
                Instruction(decode("not.pred"), negation, self._slot("1"), False, self._line)
            )
            return negation[0]
        if operand[0] in "-0123456789":
            is_float = operand[:2].lower() in ("0f", "0d")
            value = int(operand[2:], 16) if is_float else int(operand.rstrip("U"), 0)
            if value not in self._constants:
                self._constants[value] = self._new_slot(value)
            return self._constants[value]
        for scope in reversed(self._scopes):
            if operand not in scope.slots and scope.declares(operand):
                scope.slots[operand] = self._new_slot(_UNWRITTEN)
            if operand in scope.slots:
                return scope.slots[operand]
        raise EmulationError(f"unsupported: the operand {operand!r} at {self.lines[self._line]}")


@dataclass
class _Scope:
    """The names between one pair of braces."""

    slots: dict[str, int] = field(default_factory=dict)
    declared: set[str] = field(default_factory=set)  # "%r<" stands for %r0, %r1 and so on
    labels: dict[str, int] = field(default_factory=dict)
    jumps: list[tuple[str, int]] = field(default_factory=list)  # (label, the slot that gets its position)

    def declares(self, name: str) -> bool:
        return name in self.declared or name.rstrip("0123456789") + "<" in self.declared


def _split_operand(text: str) -> list[str]:
    """Splits a vector into its elements, and an address into base, offset and any TMA coordinates."""
    parts = re.findall(r"[^\s,{}\[\]|]+", re.sub(r"\s*\+\s*", "+", text))
    if text.startswith("["):
        base, _, offset = parts[0].partition("+")
        parts[:1] = [base, offset or "0"]
    return parts


def _fit_to_operands(opcode: Opcode, groups: list[list[str]], text: str) -> tuple[Opcode, list[list[str]]]:
    """Resolves the forms that PTX tells apart by their operands alone."""
    if ".L2::cache_hint" in text:
        groups = groups[:-1]
    if opcode.handler == "create_policy":
        return opcode, groups[:1]
    if opcode.handler.startswith("compare") and len(groups) == 4:
        return opcode, [groups[0][:1], *groups[1:], groups[0][1:] or ["_"]]
    if opcode.handler == "move" and max(map(len, groups)) > 1:
        return replace(opcode, handler="unpack" if len(groups[0]) > 1 else "pack"), groups
    if opcode.handler.startswith("shuffle") and len(groups[0]) == 1:
        return opcode, [groups[0], ["_"], *groups[1:]]
    if opcode.handler.startswith(("compare", "max_", "min_")) and sum(map(len, groups)) != 3:
        raise EmulationError(f"unsupported: the form {text!r}")
    if opcode.handler == "copy_async" and groups[-1][0].startswith("%p"):
        raise EmulationError(f"unsupported: the form {text!r}")
    return opcode, groups
