"""Hands a parsed kernel to the interpreter in native/, one cluster of blocks at a time."""

import ctypes
import functools
import math
import random
import threading
from collections.abc import Container, Sequence
from ctypes import POINTER, c_char_p, c_int, c_int64, c_uint64, c_void_p
from dataclasses import dataclass
from pathlib import Path

from fused_softmax.emulator.banks import counted_conflicts
from fused_softmax.emulator.errors import EmulationError
from fused_softmax.emulator.ptx import Instruction, PtxKernel
from fused_softmax.emulator.registers import fragments, fragments_of, registers_at_launch
from fused_softmax.runtime.compiling.cxx import build_library
from fused_softmax.runtime.launching.cuda.host import Geometry

ORDERS = ("forward", "reverse", "random")  # enum Order in native/scheduler.h

_machine_in_use = threading.Lock()  # the interpreter's state is global


@dataclass(frozen=True)
class Schedule:
    """The order in which blocks, warps and lanes run."""

    order: str = "forward"
    seed: int = 0

    def blocks(self, count: int) -> Sequence[int]:
        if self.order == "random":
            return random.Random(self.seed).sample(range(count), count)
        return range(count)[:: -1 if self.order == "reverse" else 1]


class _Instruction(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("run", "operands")),
        *((name, c_int) for name in ("operand_count", "guard", "guard_negated", "line")),
        *((name, c_int * 3) for name in ("type", "source")),
        *((name, c_int) for name in ("space", "count", "rounding", "flags")),
        ("fragments", POINTER(c_int)),
        *((name, c_int) for name in ("fragment_count", "fragments_written", "executed")),
    )


class _Launch(ctypes.Structure):
    _fields_ = (
        ("code", POINTER(_Instruction)),
        ("registers", POINTER(c_uint64)),
        ("register_count", c_int64),
        ("params", c_char_p),
        ("param_bytes", c_int64),
        ("regions", POINTER(c_uint64)),
        ("traffic", POINTER(c_uint64)),
        ("settled", c_char_p),
        ("region_count", c_int64),
        ("block", c_int64 * 3),
        ("grid", c_int64 * 3),
        ("cluster", c_int64),
        ("shared_end", c_int64),
        ("local_bytes", c_int64),
        ("fragment_count", c_int64),
        ("launch_registers", c_int64),
        ("bank_conflicts", POINTER(c_int64)),
        ("programmatic", c_int64),
    )


@functools.cache
def _interpreter() -> ctypes.CDLL:
    flags = ["-O3", "-ffp-contract=off", "-fwrapv"]
    library = build_library('#include "entry.h"', Path(__file__).parent / "native", flags)
    library.find_handler.argtypes, library.find_handler.restype = [c_char_p], c_void_p
    library.run_cluster.argtypes = [POINTER(_Launch), c_int64, c_int, c_uint64, POINTER(c_int)]
    library.run_cluster.restype = c_char_p
    return library


class Executable:
    def __init__(self, kernel: PtxKernel) -> None:
        self.kernel = kernel
        self._operands = [(c_int * len(each.operands))(*each.operands) for each in kernel.instructions]
        self._registers = (c_uint64 * len(kernel.registers))(*kernel.registers)
        self._code = (_Instruction * len(kernel.instructions))()
        self._fragments, self._launch_registers = fragments(kernel), registers_at_launch(kernel)
        for index, (each, operands) in enumerate(zip(kernel.instructions, self._operands, strict=True)):
            op = each.opcode
            run = _interpreter().find_handler(op.handler.encode())
            where = (each.guard, each.guard_negated, each.line)
            modifiers = (op.type, op.source, op.space, op.count, op.rounding, op.flags)
            numbers, written = fragments_of(each, self._fragments)
            watched = ((c_int * len(numbers))(*numbers) if numbers else None, len(numbers), written)
            self._code[index] = _Instruction(
                run, ctypes.addressof(operands), len(operands), *where, *modifiers, *watched
            )

    def executed(self) -> list[Instruction]:
        """The instructions that some thread has run so far."""
        pairs = zip(self.kernel.instructions, self._code, strict=True)
        return [instruction for instruction, code in pairs if code.executed]

    def run(
        self,
        geometry: Geometry,
        params: bytes,
        regions: Sequence[range],
        schedule: Schedule,
        settled: Container[range] = (),
    ) -> list[int]:
        """Runs the kernel, which may touch only the addresses in `regions`. Returns each one's traffic.

        `settled` are the regions that neither this kernel nor one that it may overlap writes. Only those may
        be read before `griddepcontrol.wait`.
        """
        traffic = (c_uint64 * len(regions))()
        bounds = [bound for region in regions for bound in (region.start, region.stop)]
        conflicts, lines = counted_conflicts.get(), self.kernel.lines
        by_line = None if conflicts is None else (c_int64 * len(lines))(*[-1] * len(lines))
        launch = _Launch(
            code=self._code,
            registers=self._registers,
            register_count=len(self._registers),
            params=params,
            param_bytes=len(params),
            regions=(c_uint64 * len(bounds))(*bounds),
            traffic=traffic,
            settled=bytes(region in settled for region in regions),
            region_count=len(regions),
            block=geometry.block,
            grid=geometry.grid,
            cluster=geometry.cluster,
            shared_end=self.kernel.shared.end + geometry.dynamic_shared_bytes,
            local_bytes=self.kernel.local.end,
            fragment_count=len(self._fragments),
            launch_registers=self._launch_registers,
            bank_conflicts=by_line,
            programmatic=geometry.programmatic,
        )
        order, where = ORDERS.index(schedule.order), (c_int * 3)()
        for index in schedule.blocks(math.prod(geometry.grid) // geometry.cluster):
            with _machine_in_use:
                fault = _interpreter().run_cluster(launch, index, order, hash((schedule.seed, index)), where)
            if fault:
                (x, y, _), (rank, thread, line) = geometry.grid, where
                number = index * geometry.cluster + rank
                raise EmulationError(
                    f"{fault.decode()}\n  in {self.kernel.name}, "
                    f"block {number % x, number // x % y, number // (x * y)}, "
                    f"thread {thread}, at {self.kernel.lines[line]}"
                )
        if conflicts is not None:
            for source, count in zip(lines, by_line or (), strict=True):
                if count >= 0:
                    conflicts[source] += count
        return list(traffic)
