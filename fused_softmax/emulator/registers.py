"""Static analysis of a kernel's registers, for checking `wgmma` and `setmaxnreg`."""

import math
import re
from collections import defaultdict

from fused_softmax.emulator.ptx import Instruction, PtxKernel

_SCHEDULERS, _REGISTERS_PER_LANE = 4, 512  # each of an SM's schedulers has its own register file
_A_REGISTERS, _AFTER_A = 4, 5  # operands of a wgmma that has A in registers


def fragments(kernel: PtxKernel) -> dict[int, int]:
    """Numbers the registers to check: a wgmma's accumulators and A, and those that a mov links to them."""
    moves, found = defaultdict(list), []
    for each in kernel.instructions:
        if each.opcode.handler == "wgmma":
            found += _held(each)
        elif each.opcode.handler == "move" and kernel.is_register(each.operands[1]):
            to, source = each.operands
            moves[to].append(source)
            moves[source].append(to)
    numbers: dict[int, int] = {}
    while found:
        if (slot := found.pop()) not in numbers and kernel.is_register(slot):
            numbers[slot] = len(numbers)
            found += moves[slot]
    return numbers


def fragments_of(instruction: Instruction, numbers: dict[int, int]) -> tuple[list[int], int]:
    """The numbers of an instruction's checked registers, written ones first, and how many it writes."""
    slots = _held(instruction) if instruction.opcode.handler == "wgmma" else instruction.operands
    written = sum(slot in numbers for slot in slots[: instruction.results])
    return [numbers[slot] for slot in slots if slot in numbers], written


def registers_at_launch(kernel: PtxKernel) -> int:
    """The registers that ptxas gives each thread at launch, or 0 if it would ignore setmaxnreg."""
    given = {name: int(count) for name, count in re.findall(r"\.(\w+)\s+(\d+)", kernel.directives)}
    limits = [given["maxnreg"] + -given["maxnreg"] % 8] if "maxnreg" in given else []
    if "minnctapersm" in given:
        warps = math.ceil(kernel.max_threads / 32) * given["minnctapersm"]
        limits.append(_REGISTERS_PER_LANE // math.ceil(warps / _SCHEDULERS) // 8 * 8)
    asked = [
        kernel.registers[each.operands[0]]
        for each in kernel.instructions
        if each.opcode.handler in ("registers_inc", "registers_dec")
    ]
    return min(*limits, max(asked)) if limits and asked else 0


def _held(wgmma: Instruction) -> list[int]:
    a_in_registers = len(wgmma.operands) == wgmma.results + _A_REGISTERS + _AFTER_A
    return wgmma.operands[: wgmma.results + _A_REGISTERS * a_in_registers]
