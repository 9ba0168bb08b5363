"""A walk down one row, with vectors along it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from fused_softmax.blocks.reducers import Reducer
from fused_softmax.blocks.scalars import all_of, quotient, tiles_in
from fused_softmax.blocks.states import State, States, choose
from fused_softmax.cpu.staging import StagedWalk
from fused_softmax.cpu.tiles import call, start_of
from fused_softmax.engine.operands import Operands
from fused_softmax.engine.walk import Element, Operation
from fused_softmax.runtime.tracing import Buffer, Expr, each_lane, settled
from fused_softmax.specs import CpuRows

_RUN = 64  # columns at a time: four of the widest vectors, to hide the latency of an addition
_STRETCH = 32 * _RUN  # columns in a subtotal; subtotals keep a long sum accurate


@dataclass(frozen=True)
class _Run:
    """`_RUN` columns from `first` on. In the usual case, all are there and adjacent in every operand."""

    first: Expr
    count: Expr
    usual: bool
    staged: dict[str, Buffer]


class Along(StagedWalk):
    slots = 1

    def __init__(self, spec: CpuRows, operands: Operands, operation: Operation, row: Expr) -> None:
        super().__init__(spec, operands, operation)
        self._index = row
        self._kept = T.alloc_local((spec.capacity,), self.dtype) if self.keeps else None
        self._names = [*self.task.inputs, *["out"] * self.task.writes_elements]

    @contextmanager
    def each_slot(self) -> Iterator[Expr]:
        yield 0

    def row(self, slot: Expr) -> tuple[Expr, Expr]:
        return self._index, True

    def load(self, start: Expr, count: Expr) -> None:
        """Each pass reads the piece where it lies. The first brings it into the cache."""
        self.start, self._count, self._passes = start, count, 0
        self._origins = {
            name: settled(self.operands.offset(name, self._index, start)) for name in self._names
        }
        self._beyond = self.operands.beyond_diagonal(self._index, start)

    def fold(self, reducer: Reducer, term: Callable[[Any], State]) -> States:
        totals, subtotals = (States.like(reducer.identity, _RUN) for _ in range(2))
        self._passes += 1

        def take_in(run: _Run) -> None:
            if self._passes == 2 and run.usual:
                self._prefetch(run)
            with each_lane(_RUN) as lane:
                terms = tuple(map(T.bind, term(self._element(run, lane))))
                terms = choose(run.usual or lane < run.count, terms, reducer.identity)
                subtotals[lane] = reducer.combine(subtotals[lane], terms)

        with each_lane(_RUN) as lane:
            totals[lane] = reducer.identity
        with T.serial(tiles_in(self._count, _STRETCH)) as stretch:
            with each_lane(_RUN) as lane:
                subtotals[lane] = reducer.identity
            count = settled(T.min(self._count - stretch * _STRETCH, _STRETCH))
            self._each_run(self.task.inputs, stretch * _STRETCH, count, take_in)
            with each_lane(_RUN) as lane:
                totals[lane] = reducer.combine(totals[lane], subtotals[lane])
        for half in [_RUN >> level for level in range(1, _RUN.bit_length())]:
            with each_lane(half) as lane:
                totals[lane] = reducer.combine(totals[lane], totals[lane + half])
        return self.map(lambda _: totals[0])

    def write(self, result: Callable[[Element], Expr]) -> None:
        def compute(run: _Run, out: Buffer) -> None:
            with each_lane(_RUN) as lane:
                T.buffer_store(out, T.cast(result(self._element(run, lane)), out.dtype), [lane])

        self._write([] if self.keeps else self.task.inputs, compute)

    def scan(self, reducer: Reducer, carries: States) -> None:
        def compute(run: _Run, out: Buffer) -> None:
            with T.serial(run.count) as lane:
                carries[0] = reducer.combine(carries[0], (self._element(run, lane)["x"],))
                T.buffer_store(out, T.cast(carries[0][0], out.dtype), [lane])

        self._write(self.task.inputs, compute)

    def _write(self, inputs: list[str], compute: Callable[[_Run, Buffer], None]) -> None:
        def write_run(run: _Run) -> None:
            out = self.staging_for(["out"], _RUN)["out"]
            compute(run, out)
            address, stride = self._locate("out", run)
            call(f"unstage_run<{_RUN}>", address, start_of(out), stride, run.count)

        self._each_run(inputs, 0, self._count, write_run)

    def _each_run(self, inputs: list[str], first: Expr, count: Expr, visit: Callable[[_Run], None]) -> None:
        def stage_and_visit(index: Expr, size: Expr, usual: bool) -> None:
            run = _Run(first + index * _RUN, size, usual, self.staging_for(inputs, _RUN))
            for name, staged in run.staged.items():
                call(f"stage_run<{_RUN}>", start_of(staged), *self._locate(name, run), run.count)
            visit(run)

        adjacent = all_of(*(self.operands.stride(name, "column") == 1 for name in self._names))
        usual = settled(T.Select(adjacent, quotient(count, _RUN), 0))
        with T.serial(usual) as index:
            stage_and_visit(index, _RUN, True)
        with T.serial(usual, tiles_in(count, _RUN)) as index:
            stage_and_visit(index, settled(T.min(count - index * _RUN, _RUN)), False)

    def _locate(self, name: str, run: _Run) -> tuple[Expr, Expr]:
        stride = 1 if run.usual else self.operands.stride(name, "column")
        return self.address(name, self._origins[name] + run.first * stride), stride

    def _element(self, run: _Run, lane: Expr) -> Element:
        column = run.first + lane
        read = self.reader(run.staged, lane, self._beyond(0, column))
        return Element(0, column, self.start, read, (self._kept, column) if self.keeps else None)

    def _prefetch(self, run: _Run) -> None:
        """A second pass finds its operands in the cache, so it has time to fetch what comes next."""
        for name in self.task.inputs:
            ahead = self._count if self.streams else self.operands.stride(name, "row")
            call(f"prefetch_run<{_RUN}, false>", self._locate(name, run)[0], ahead)
        if self.task.writes_elements and not self.streams:
            call(f"prefetch_run<{_RUN}, true>", self._locate("out", run)[0], 0)
