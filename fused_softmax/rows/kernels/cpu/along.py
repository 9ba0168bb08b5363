"""A tile of one row, with vectors along it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import tilelang.language as T

from fused_softmax.blocks.cpu.tiles import call, start_of
from fused_softmax.blocks.reducers import Element, Reducer, Sum, Value
from fused_softmax.blocks.scalars import all_of, quotient, tiles_in
from fused_softmax.blocks.states import State, States, choose
from fused_softmax.rows.kernels.common.operands import Operands
from fused_softmax.rows.kernels.cpu.staging import VECTOR, StagedTile, fold_halves
from fused_softmax.rows.operations.descriptors import OUT
from fused_softmax.rows.specs import CpuRows
from fused_softmax.runtime.language.tracing import Buffer, Expr, each_lane, settled

_RUN = 4 * VECTOR  # four vectors at a time hide the latency of an addition
_AHEAD = 32 * _RUN  # how far a streaming pass prefetches
_GROUP = 4  # a scan's columns for each step of its carry
_CHUNK = 32 * _RUN  # columns in a subtotal; subtotals keep a long sum accurate


@dataclass(frozen=True)
class _Run:
    """The columns from `first` on: `_RUN` adjacent ones, or if there is a `count`, that much of a vector."""

    first: Expr
    count: Expr | None
    staged: dict[str, Buffer]  # the inputs' copies

    @property
    def is_whole(self) -> bool:
        return self.count is None

    @property
    def lanes(self) -> int:
        return _RUN if self.is_whole else VECTOR


class Along(StagedTile):
    slots = 1

    def __init__(self, spec: CpuRows, operands: Operands, row: Expr) -> None:
        super().__init__(spec, operands)
        self.first_row += row
        self.buffer = T.alloc_local((spec.capacity,), self.accumulator) if self.keeps else None

    def load(self, start: Expr, count: Expr, fill: float | None) -> None:
        """Copies nothing: each pass reads the tile where it lies. The first brings it into the cache."""
        self.start = start
        self._count = count
        self._passes = 0  # the folds over this tile so far
        self._origins = self.offsets()

    def fold(self, reducer: Reducer, term: Callable[[Element], State]) -> States:
        totals = States.like(reducer.identity, VECTOR)
        subtotals = States.like(reducer.identity, _RUN)
        self._passes += 1

        def take_in(run: _Run) -> None:
            self._prefetch_in_fold(run, reducer)
            with each_lane(run.lanes) as lane:
                terms = tuple(map(T.bind, term(self._element(run, lane))))
                terms = choose(run.is_whole or lane < run.count, terms, reducer.identity)
                subtotals[lane] = reducer.combine(subtotals[lane], terms)

        with each_lane(VECTOR) as lane:
            totals[lane] = reducer.identity
        with T.serial(tiles_in(self._count, _CHUNK)) as chunk:
            with each_lane(_RUN) as lane:
                subtotals[lane] = reducer.identity
            count = settled(T.min(self._count - chunk * _CHUNK, _CHUNK))
            self._each_run(self.task.inputs, chunk * _CHUNK, count, take_in)
            fold_halves(subtotals, reducer, VECTOR)
            with each_lane(VECTOR) as lane:
                totals[lane] = reducer.combine(totals[lane], subtotals[lane])
        fold_halves(totals, reducer, 1)
        return self.map(lambda _: totals[0])

    def store(self, value: Value, name: str = OUT.name) -> None:
        def compute(run: _Run, outs: list[Buffer]) -> None:
            with each_lane(run.lanes) as lane:
                T.buffer_store(outs[0], T.cast(value(self._element(run, lane)), outs[0].dtype), [lane])

        self._write([] if self.keeps else self.task.inputs, [name], compute)

    def store_all(self, values: Callable[[Element, Sequence[str]], State]) -> None:
        """Writes them in one loop, so that they share their work."""

        def compute(run: _Run, outs: list[Buffer]) -> None:
            with each_lane(run.lanes) as lane:
                for out, value in zip(outs, values(self._element(run, lane), self.task.outputs), strict=True):
                    T.buffer_store(out, T.cast(value, out.dtype), [lane])

        self._write(self.task.inputs, self.task.outputs, compute)

    def scan(self, reducer: Reducer, carries: States) -> None:
        def compute(run: _Run, outs: list[Buffer]) -> None:
            (out,) = outs
            group = _GROUP if run.is_whole else 1
            with T.serial(_RUN // group if run.is_whole else run.count) as step:
                carry = tuple(map(T.bind, carries[0]))
                prefix = None  # of the group's columns so far
                for lane in [step * group + i for i in range(group)]:
                    term = (self._element(run, lane)["x"],)
                    prefix = tuple(map(T.bind, reducer.combine(prefix, term) if prefix else term))
                    carries[0] = reducer.combine(carry, prefix)
                    T.buffer_store(out, T.cast(carries[0][0], out.dtype), [lane])

        self._write(self.task.inputs, [OUT.name], compute)

    def _write(
        self, inputs: list[str], results: list[str], compute: Callable[[_Run, list[Buffer]], None]
    ) -> None:
        def write_run(run: _Run) -> None:
            outs = self.staging_for(results, run.lanes)
            compute(run, list(outs.values()))
            if self.streams:
                self._prefetch(run, list(self._origins), lambda _: _AHEAD, level=1)
            elif self._passes:
                self._prefetch_next_row(run)
            for name, out in outs.items():
                self._move("unstage", name, run, self._address(name, run), start_of(out))

        self._each_run(inputs, 0, self._count, write_run)

    def _each_run(self, inputs: list[str], first: Expr, count: Expr, visit: Callable[[_Run], None]) -> None:
        """Visits `count` columns in whole runs where all operands' are adjacent, and the rest in vectors."""

        def stage_and_visit(start: Expr, length: Expr | None) -> None:
            run = _Run(start, length, staged={})
            run = replace(run, staged=self.staging_for(inputs, run.lanes, widens=run.is_whole))
            for name, staged in run.staged.items():
                self._move("stage", name, run, start_of(staged), self._address(name, run))
            visit(run)

        adjacent = all_of(*(self.operands.strides(name).column == 1 for name in self._origins))
        whole = settled(T.Select(adjacent, quotient(count, _RUN), 0))
        with T.serial(whole) as index:
            stage_and_visit(first + index * _RUN, None)
        with T.serial(whole * (_RUN // VECTOR), tiles_in(count, VECTOR)) as index:
            stage_and_visit(first + index * VECTOR, settled(T.min(count - index * VECTOR, VECTOR)))

    def _move(self, direction: str, name: str, run: _Run, to: Expr, source: Expr) -> None:
        if run.is_whole:
            call(f"{direction}_whole<{_RUN}>", to, source)
        else:
            call(f"{direction}_some", to, source, self.operands.strides(name).column, run.count)

    def _address(self, name: str, run: _Run) -> Expr:
        stride = 1 if run.is_whole else self.operands.strides(name).column
        return self.address(name, self._origins[name] + run.first * stride)

    def _element(self, run: _Run, lane: Expr) -> Element:
        column = run.first + lane
        return Element(0, 0, column, column, self.reader(run.staged, lane))

    def _prefetch_in_fold(self, run: _Run, reducer: Reducer) -> None:
        """Keeps memory busy: a pass that finds its operands in the cache fetches for a later one."""
        if (
            self.streams and self.task.operation.merges
        ):  # several folds share a tile, and the sums are slowest
            if isinstance(reducer, Sum) or self.task.state_size == 1:
                self._prefetch(run, self.task.inputs, lambda _: self.tile_cols, level=2)
        elif self.streams and self._passes == 1:
            self._prefetch(run, self.task.inputs, lambda _: _AHEAD, level=1)
        if not self.streams and self._passes == self.task.state_size:
            self._prefetch(run, self.task.outputs, lambda _: 0, level=2)

    def _prefetch_next_row(self, run: _Run) -> None:
        self._prefetch(run, self.task.inputs, lambda name: self.operands.strides(name).row, level=2)

    def _prefetch(self, run: _Run, names: list[str], ahead: Callable[[str], Expr], level: int) -> None:
        if run.is_whole:
            for name in names:
                call(f"prefetch<{_RUN}, {level}>", self._address(name, run), ahead(name))
