"""Tiles with vectors along their rows: one row, or a stack of short ones."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import tilelang.language as T

from fused_softmax.blocks.cpu.tiles import call, start_of, whole_vectors
from fused_softmax.blocks.reducers import Element, Reducer, Sum, Value
from fused_softmax.blocks.scalars import all_of, quotient, tiles_in
from fused_softmax.blocks.states import State, States, choose
from fused_softmax.rows.kernels.common.operands import Operands
from fused_softmax.rows.kernels.cpu.staging import VECTOR, ManyRows, StagedTile, fold_halves
from fused_softmax.rows.operations.descriptors import OUT
from fused_softmax.rows.specs import CpuRows
from fused_softmax.runtime.language.tracing import Buffer, Expr, each_lane, settled

_AHEAD = 2048  # columns, how far a streaming pass prefetches
_RESULT_AHEAD = 512  # and how far the last fold prefetches the result, which it may be writing to
_GROUP = 4  # a scan's columns for each step of its carry
_CHUNK_RUNS = 32  # in a subtotal; subtotals keep a long sum accurate


@dataclass(frozen=True)
class _Run:
    """A row's columns from `first` on: `lanes` adjacent ones, or if there is a `count`, only so many."""

    slot: Expr
    first: Expr
    lanes: int
    count: Expr | None
    staged: dict[str, Buffer]  # the inputs' copies

    @property
    def is_whole(self) -> bool:
        return self.count is None


@dataclass(frozen=True)
class _Element(Element):
    in_result: Expr | None = None  # its offset there, if what is kept of it waits in its result's place


class Along(StagedTile):
    slots = 1

    def __init__(self, spec: CpuRows, operands: Operands, row: Expr = 0) -> None:
        super().__init__(spec, operands)
        self.first_row += row
        self._run = spec.run
        self.buffer = T.alloc_local((spec.capacity,), self.accumulator) if self.keeps else None

    def load(self, start: Expr, count: Expr, fill: float | None) -> None:
        """Copies nothing: each pass reads the tile where it lies. The first brings it into the cache."""
        self.start = start
        self._count = count
        self._passes = 0  # the folds over this tile so far
        self._origins = self.offsets()

    def fold(self, reducer: Reducer, term: Callable[[Element], State]) -> States:
        totals = States.like(reducer.identity, VECTOR)
        chunk_cols = _CHUNK_RUNS * self._run
        self._passes += 1
        with each_lane(VECTOR) as lane:
            totals[lane] = reducer.identity
        with T.serial(tiles_in(self._count, chunk_cols)) as chunk:
            count = settled(T.min(self._count - chunk * chunk_cols, chunk_cols))
            subtotals = self._fold_lanes(reducer, term, 0, chunk * chunk_cols, count)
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
            with T.serial(self._run // group if run.is_whole else run.count) as step:
                carry = tuple(map(T.bind, carries[0]))
                prefix = None  # of the group's columns so far
                for lane in [step * group + i for i in range(group)]:
                    term = (self._element(run, lane)["x"],)
                    prefix = tuple(map(T.bind, reducer.combine(prefix, term) if prefix else term))
                    carries[0] = reducer.combine(carry, prefix)
                    T.buffer_store(out, T.cast(carries[0][0], out.dtype), [lane])

        self._write(self.task.inputs, [OUT.name], compute)

    def keep(self, element: Element, value: Expr) -> None:
        buffer, index = self._place_to_keep(element)
        T.buffer_store(buffer, value, [index])

    def kept(self, element: Element) -> Expr:
        buffer, index = self._place_to_keep(element)
        return buffer[index]

    def _place_to_keep(self, element: Element) -> tuple[Buffer, Expr]:
        """Whole runs wait in the result if they can, so that a wide row needs a third less of the cache."""
        assert isinstance(element, _Element)
        if element.in_result is None:
            return self.buffer, element.index
        return self.operands.buffer(OUT.name), element.in_result

    def _fold_lanes(
        self, reducer: Reducer, term: Callable[[Element], State], slot: Expr, first: Expr, count: Expr
    ) -> States:
        """Reduces `count` columns of a row, to a state for each lane of a run."""
        states = States.like(reducer.identity, self._run)

        def take_in(run: _Run) -> None:
            self._prefetch_in_fold(run, reducer)
            with each_lane(run.lanes) as lane:
                terms = tuple(map(T.bind, term(self._element(run, lane))))
                terms = choose(run.is_whole or lane < run.count, terms, reducer.identity)
                states[lane] = reducer.combine(states[lane], terms)

        with each_lane(self._run) as lane:
            states[lane] = reducer.identity
        self._each_run(self.task.inputs, slot, first, count, take_in)
        return states

    def _write(
        self, inputs: list[str], results: list[str], compute: Callable[[_Run, list[Buffer]], None]
    ) -> None:
        def write_run(run: _Run) -> None:
            outs = self.staging_for(results, run.lanes)
            compute(run, list(outs.values()))
            if self.streams:
                self._prefetch(run, list(self._origins), lambda _: _AHEAD, level=1)
            elif self._passes == 1:
                self._prefetch_next_rows(run)
            for name, out in outs.items():
                self._move("unstage", name, run, self._address(name, run), start_of(out))

        with self._each_row() as slot:
            self._each_run(inputs, slot, 0, self._count, write_run)

    def _each_row(self) -> Any:
        return nullcontext(0)

    @property
    def _row_count(self) -> Expr:
        return 1

    def _each_run(
        self, inputs: list[str], slot: Expr, first: Expr, count: Expr, visit: Callable[[_Run], None]
    ) -> None:
        """Visits `count` columns in whole runs where all operands' are adjacent, and the rest in vectors."""

        def stage_and_visit(start: Expr, lanes: int, length: Expr | None) -> None:
            run = _Run(slot, start, lanes, length, staged={})
            run = replace(run, staged=self.staging_for(inputs, run.lanes, widens=run.is_whole))
            for name, staged in run.staged.items():
                self._move("stage", name, run, start_of(staged), self._address(name, run))
            visit(run)

        adjacent = all_of(*(self.operands.strides(name).column == 1 for name in self._origins))
        whole = settled(T.Select(adjacent, quotient(count, self._run), 0))
        with T.serial(whole) as index:
            stage_and_visit(first + index * self._run, self._run, None)
        with T.serial(whole * (self._run // VECTOR), tiles_in(count, VECTOR)) as index:
            stage_and_visit(first + index * VECTOR, VECTOR, settled(T.min(count - index * VECTOR, VECTOR)))

    def _move(self, direction: str, name: str, run: _Run, to: Expr, source: Expr) -> None:
        if run.is_whole:
            call(f"{direction}_whole<{self._run}>", to, source)
        else:
            call(f"{direction}_some", to, source, self.operands.strides(name).column, run.count)

    def _address(self, name: str, run: _Run) -> Expr:
        return self.address(name, self._offset(name, run))

    def _offset(self, name: str, run: _Run) -> Expr:
        strides = self.operands.strides(name)
        right = 1 if run.is_whole else strides.column
        return self._origins[name] + run.slot * strides.row + run.first * right

    def _element(self, run: _Run, lane: Expr) -> Element:
        column = run.first + lane
        index = run.slot * whole_vectors(self._count) + column
        fits_result = self.task.outputs == [OUT.name] and self.task.dtypes[OUT.name] == self.accumulator
        in_result = self._offset(OUT.name, run) + lane if fits_result and run.is_whole else None
        return _Element(run.slot, run.slot, column, index, self.reader(run.staged, lane), in_result=in_result)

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
            self._prefetch(run, self.task.outputs, lambda _: _RESULT_AHEAD, level=2)
        if not self.streams and self._passes == 2:  # a softmax's exponentials, which leave time for both
            self._prefetch_next_rows(run)

    def _prefetch_next_rows(self, run: _Run) -> None:
        self._prefetch(
            run, self.task.inputs, lambda name: self._row_count * self.operands.strides(name).row, level=2
        )

    def _prefetch(self, run: _Run, names: list[str], ahead: Callable[[str], Expr], level: int) -> None:
        if run.is_whole:
            for name in names:
                call(f"prefetch<{self._run}, {level}>", self._address(name, run), ahead(name))


class Stacked(ManyRows, Along):
    """Short rows. Each pass goes over all of them, so no row waits for its own reduction across lanes."""

    def __init__(self, spec: CpuRows, operands: Operands) -> None:
        super().__init__(spec, operands)
        self._lanes = spec.accumulator_lanes

    def fold(self, reducer: Reducer, term: Callable[[Element], State]) -> States:
        states = States.like(reducer.identity, self.slots)
        partials = States.like(reducer.identity, VECTOR * self._lanes)  # a vector for each row of a strip
        self._passes += 1
        with each_lane(partials.slots) as lane:
            partials[lane] = reducer.identity
        with self.each_strip() as strip:
            with T.serial(settled(T.min(self.rows - strip * VECTOR, VECTOR))) as row:
                own = self._fold_lanes(reducer, term, strip * VECTOR + row, 0, self._count)
                fold_halves(own, reducer, self._lanes)
                with each_lane(self._lanes) as lane:
                    partials[row * self._lanes + lane] = own[lane]
            totals = _fold_neighbours(partials, reducer)
            with each_lane(VECTOR) as lane:
                states[strip * VECTOR + lane] = totals[lane]
        return states

    def _each_row(self) -> Any:
        return T.serial(self.rows)

    @property
    def _row_count(self) -> Expr:
        return self.rows


def _fold_neighbours(states: States, reducer: Reducer) -> States:
    """Combines adjacent states in pairs, until `VECTOR` are left."""
    while states.slots > VECTOR:
        pairs = States.like(reducer.identity, states.slots // 2)
        with each_lane(pairs.slots) as lane:
            pairs[lane] = reducer.combine(states[2 * lane], states[2 * lane + 1])
        states = pairs
    return states
