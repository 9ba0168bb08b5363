"""Static analysis of a kernel's registers, for checking `wgmma` and `setmaxnreg`."""

import math
import re
from collections import defaultdict

from fused_softmax.emulator.ptx import Instruction, PtxKernel

_WARP = 32  # lanes
_SCHEDULERS = 4  # per SM, each with its own register file
_REGISTERS_PER_LANE = 512  # in one such file
_REGISTER_STEP = 8  # a thread gets a multiple of this many
_A_REGISTERS = 4  # operands of a wgmma that has A in registers
_AFTER_A = 5  # the operands that follow those


def fragments(kernel: PtxKernel) -> dict[int, int]:
    """Numbers the registers to check: a wgmma's accumulators and A, and those that a mov links to them."""
    moves = defaultdict(list)
    found = []
    for each in kernel.instructions:
        if each.opcode.handler == "wgmma":
            found += _held(each)
        elif each.opcode.handler == "move" and kernel.is_register(each.operands[1]):
            to, source = each.operands
            moves[to].append(source)
            moves[source].append(to)
    numbers: dict[int, int] = {}
    while found:
        slot = found.pop()
        if slot not in numbers and kernel.is_register(slot):
            numbers[slot] = len(numbers)
            found += moves[slot]
    return numbers


def fragments_of(instruction: Instruction, numbers: dict[int, int]) -> tuple[list[int], int]:
    """Returns the numbers of an instruction's checked registers, written first, and how many it writes."""
    slots = _held(instruction) if instruction.opcode.handler == "wgmma" else instruction.operands
    written = sum(slot in numbers for slot in slots[: instruction.results])
    return [numbers[slot] for slot in slots if slot in numbers], written


def registers_at_launch(kernel: PtxKernel) -> int:
    """Returns the registers that ptxas gives each thread at launch, or 0 if it would ignore setmaxnreg."""
    given = {name: int(count) for name, count in re.findall(r"\.(\w+)\s+(\d+)", kernel.directives)}
    limits = []
    if "maxnreg" in given:
        limits.append(math.ceil(given["maxnreg"] / _REGISTER_STEP) * _REGISTER_STEP)
    if "minnctapersm" in given:
        warps = math.ceil(kernel.max_threads / _WARP) * given["minnctapersm"]
        available = _REGISTERS_PER_LANE // math.ceil(warps / _SCHEDULERS)
        limits.append(available // _REGISTER_STEP * _REGISTER_STEP)
    asked = [
        kernel.registers[each.operands[0]]
        for each in kernel.instructions
        if each.opcode.handler in ("registers_inc", "registers_dec")
    ]
    return min(*limits, max(asked)) if limits and asked else 0


def _held(wgmma: Instruction) -> list[int]:
    """Returns the slots of the registers that a wgmma holds: its accumulators, and A if that is in any."""
    held = wgmma.results
    if len(wgmma.operands) == held + _A_REGISTERS + _AFTER_A:
        held += _A_REGISTERS
    return wgmma.operands[:held]
