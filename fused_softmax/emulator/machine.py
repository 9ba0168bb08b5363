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
_NO_ACCESS = -1  # in place of a source line's bank conflicts, until it touches shared memory

_machine_in_use = threading.Lock()  # the interpreter's state is global


@dataclass(frozen=True)
class Schedule:
    """The order in which blocks, warps and lanes run."""

    order: str = "forward"
    seed: int = 0

    def blocks(self, count: int) -> Sequence[int]:
        if self.order == "random":
            return random.Random(self.seed).sample(range(count), count)
        if self.order == "reverse":
            return range(count)[::-1]
        return range(count)


class _Instruction(ctypes.Structure):
    """`Instruction` in native/machine.h."""

    _fields_ = (
        ("run", c_void_p),
        ("operands", POINTER(c_int)),
        ("operand_count", c_int),
        ("guard", c_int),
        ("guard_negated", c_int),
        ("line", c_int),
        ("type", c_int * 3),
        ("source", c_int * 3),
        ("space", c_int),
        ("count", c_int),
        ("rounding", c_int),
        ("flags", c_int),
        ("fragments", POINTER(c_int)),
        ("fragment_count", c_int),
        ("fragments_written", c_int),
        ("executed", c_int),
    )


class _Launch(ctypes.Structure):
    """`Launch` in native/machine.h."""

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
    library.find_handler.argtypes = [c_char_p]
    library.find_handler.restype = c_void_p
    library.run_cluster.argtypes = [POINTER(_Launch), c_int64, c_int, c_uint64, POINTER(c_int)]
    library.run_cluster.restype = c_char_p
    return library


def _encode(instruction: Instruction, fragment_numbers: dict[int, int]) -> _Instruction:
    """The structure keeps its arrays alive, as does an array that it is copied into."""
    opcode = instruction.opcode
    checked, written = fragments_of(instruction, fragment_numbers)
    return _Instruction(
        run=_interpreter().find_handler(opcode.handler.encode()),
        operands=(c_int * len(instruction.operands))(*instruction.operands),
        operand_count=len(instruction.operands),
        guard=instruction.guard,
        guard_negated=instruction.guard_negated,
        line=instruction.line,
        type=opcode.type,
        source=opcode.source,
        space=opcode.space,
        count=opcode.count,
        rounding=opcode.rounding,
        flags=opcode.flags,
        fragments=(c_int * len(checked))(*checked) if checked else None,
        fragment_count=len(checked),
        fragments_written=written,
    )


class Executable:
    """A parsed kernel in the form that the interpreter runs."""

    def __init__(self, kernel: PtxKernel) -> None:
        self.kernel = kernel
        self._registers = (c_uint64 * len(kernel.registers))(*kernel.registers)
        self._fragments = fragments(kernel)
        self._launch_registers = registers_at_launch(kernel)
        code = [_encode(instruction, self._fragments) for instruction in kernel.instructions]
        self._code = (_Instruction * len(code))(*code)

    def executed(self) -> list[Instruction]:
        """Returns the instructions that some thread has run so far."""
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
        conflicts = counted_conflicts.get()
        lines = self.kernel.lines
        by_line = None if conflicts is None else (c_int64 * len(lines))(*[_NO_ACCESS] * len(lines))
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
        for index in schedule.blocks(math.prod(geometry.grid) // geometry.cluster):
            self._run_cluster(launch, index, geometry, schedule)
        if conflicts is not None:
            for source, count in zip(lines, by_line or (), strict=True):
                if count != _NO_ACCESS:
                    conflicts[source] += count
        return list(traffic)

    def _run_cluster(self, launch: _Launch, index: int, geometry: Geometry, schedule: Schedule) -> None:
        order = ORDERS.index(schedule.order)
        where = (c_int * 3)()
        with _machine_in_use:
            fault = _interpreter().run_cluster(launch, index, order, hash((schedule.seed, index)), where)
        if fault:
            rank, thread, line = where
            number = index * geometry.cluster + rank
            width, height, _ = geometry.grid
            block = (number % width, number // width % height, number // (width * height))
            raise EmulationError(
                f"{fault.decode()}\n  in {self.kernel.name}, block {block}, thread {thread}, "
                f"at {self.kernel.lines[line]}"
            )
