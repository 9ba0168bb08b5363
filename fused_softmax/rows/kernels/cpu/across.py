"""A walk down many rows at once, one in each SIMD lane, so that no reduction crosses lanes."""

from collections.abc import Callable
from typing import Any

import tilelang.language as T

from fused_softmax.blocks.cpu.tiles import call, start_of
from fused_softmax.blocks.reducers import Reducer, Sum
from fused_softmax.blocks.scalars import quotient, tiles_in
from fused_softmax.blocks.states import State, States
from fused_softmax.rows.kernels.common.operands import Operands
from fused_softmax.rows.kernels.common.walk import Element, Operation
from fused_softmax.rows.kernels.cpu.staging import VECTOR, StagedWalk, fold_halves
from fused_softmax.rows.specs import CpuRows
from fused_softmax.runtime.tracing import Expr, each_lane, settled, when


class Across(StagedWalk):
    slots = CpuRows.most_rows

    def __init__(self, spec: CpuRows, operands: Operands, operation: Operation) -> None:
        super().__init__(spec, operands, operation)
        self._rows = operands.row_count
        self._staged = self.staging_for(self.task.inputs, spec.capacity)
        if self.task.writes_elements:
            self._out = self.staging_for(["out"], spec.capacity)["out"]

    def each_slot(self) -> Any:
        return each_lane(self._rows)

    def row(self, slot: Expr) -> tuple[Expr, Expr]:
        return self.operands.first_row + slot, True

    def load(self, start: Expr, count: Expr) -> None:
        self.start, self._count, self._passes = start, count, 0
        self._corners = self.offsets(self.operands.first_row, start)
        self._beyond = self.operands.beyond_diagonal(self.operands.first_row, start)
        for name, staged in self._staged.items():
            call("stage_tile", start_of(staged), self._corner(name), *self._extent(name))

    def fold(self, reducer: Reducer, term: Callable[[Any], State]) -> States:
        # Several running results for each row hide latency, and keep a float32 sum as accurate as PyTorch's.
        count = 8 if isinstance(reducer, Sum) and self.dtype == "float32" else 4
        states, chains = (States.like(reducer.identity, size) for size in (self.slots, count * VECTOR))
        self._passes += 1

        def take_in(strip: Expr, column: Expr, chain: Expr) -> None:
            if self._passes == 1:
                self._prefetch(strip, column)
            with each_lane(VECTOR) as lane:
                terms = tuple(map(T.bind, term(self._element(strip, column, lane))))
                chains[chain * VECTOR + lane] = reducer.combine(chains[chain * VECTOR + lane], terms)

        with self._each_strip() as strip:
            with each_lane(chains.slots) as lane:
                chains[lane] = reducer.identity
            rounds = settled(quotient(self._count, count))
            with T.serial(rounds) as step, T.unroll(count) as chain:
                take_in(strip, step * count + chain, chain)
            with T.unroll(count - 1) as chain, when(rounds * count + chain < self._count):
                take_in(strip, rounds * count + chain, chain)
            fold_halves(chains, reducer, VECTOR)
            with each_lane(VECTOR) as lane:
                states[strip * VECTOR + lane] = chains[lane]
        return states

    def write(self, result: Callable[[Element], Expr]) -> None:
        with self._each_strip() as strip, T.serial(self._count) as column, each_lane(VECTOR) as lane:
            value = result(self._element(strip, column, lane))
            T.buffer_store(self._out, T.cast(value, self._out.dtype), [self._index(strip, column, lane)])
        call("unstage_tile", self._corner("out"), start_of(self._out), *self._extent("out"))

    def scan(self, reducer: Reducer, carries: States) -> None:
        def advance(element: Element) -> Expr:
            carries[element.slot] = reducer.combine(carries[element.slot], (element["x"],))
            return carries[element.slot][0]

        self.write(advance)

    def _each_strip(self) -> Any:
        """The last strip's spare lanes compute on leftovers, and nothing comes of it."""
        return T.serial(tiles_in(self._rows, VECTOR))

    def _index(self, strip: Expr, column: Expr, lane: Expr) -> Expr:
        return (strip * self._count + column) * VECTOR + lane

    def _element(self, strip: Expr, column: Expr, lane: Expr) -> Element:
        slot, index = strip * VECTOR + lane, self._index(strip, column, lane)
        read = self.reader(self._staged, index, self._beyond(slot, column))
        return Element(slot, column, self.start, read, (self._out, index) if self.keeps else None)

    def _corner(self, name: str) -> Expr:
        return self.address(name, self._corners[name])

    def _prefetch(self, strip: Expr, column: Expr) -> None:
        """Fetches the next tile while this one is computed."""
        for name in self.task.inputs:
            down, right, rows, cols = self._extent(name)
            ahead = cols * right if self.streams else rows * down
            call(f"prefetch<{VECTOR}, 2>", self._corner(name), ahead + strip * VECTOR * down + column * right)

    def _extent(self, name: str) -> tuple[Expr, ...]:
        strides = (self.operands.stride(name, axis) for axis in ("row", "column"))
        return *strides, self._rows, self._count
