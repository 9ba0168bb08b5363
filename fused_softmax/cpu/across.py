"""A walk down many rows at once, one in each SIMD lane, so that no reduction crosses lanes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tilelang.language as T

from fused_softmax.blocks.reducers import Reducer
from fused_softmax.blocks.scalars import tiles_in
from fused_softmax.blocks.states import State, States
from fused_softmax.cpu.staging import VECTOR, StagedWalk
from fused_softmax.cpu.tiles import call, start_of
from fused_softmax.engine.operands import Operands
from fused_softmax.engine.walk import Element, Operation
from fused_softmax.runtime.tracing import Expr, each_lane
from fused_softmax.specs import CpuRows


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
        self.start, self._count = start, count
        self._beyond = self.operands.beyond_diagonal(self.operands.first_row, start)
        for name, staged in self._staged.items():
            call("stage_tile", start_of(staged), self._corner(name), *self._extent(name))

    def fold(self, reducer: Reducer, term: Callable[[Any], State]) -> States:
        states, running = (States.like(reducer.identity, size) for size in (self.slots, VECTOR))
        with self._each_strip() as strip:
            with each_lane(VECTOR) as lane:
                running[lane] = reducer.identity
            with self._each_element(strip) as (element, lane, _):
                running[lane] = reducer.combine(running[lane], tuple(map(T.bind, term(element))))
            with each_lane(VECTOR) as lane:
                states[strip * VECTOR + lane] = running[lane]
        return states

    def write(self, result: Callable[[Element], Expr]) -> None:
        with self._each_strip() as strip, self._each_element(strip) as (element, _, index):
            T.buffer_store(self._out, T.cast(result(element), self._out.dtype), [index])
        call("unstage_tile", self._corner("out"), start_of(self._out), *self._extent("out"))

    def scan(self, reducer: Reducer, carries: States) -> None:
        def advance(element: Element) -> Expr:
            carries[element.slot] = reducer.combine(carries[element.slot], (element["x"],))
            return carries[element.slot][0]

        self.write(advance)

    def _each_strip(self) -> Any:
        """The last strip's spare lanes compute on leftovers, and nothing comes of it."""
        return T.serial(tiles_in(self._rows, VECTOR))

    @contextmanager
    def _each_element(self, strip: Expr) -> Iterator[tuple[Element, Expr, Expr]]:
        with T.serial(self._count) as column, each_lane(VECTOR) as lane:
            slot, index = strip * VECTOR + lane, (strip * self._count + column) * VECTOR + lane
            read = self.reader(self._staged, index, self._beyond(slot, column))
            place = (self._out, index) if self.keeps else None
            yield Element(slot, column, self.start, read, place), lane, index

    def _corner(self, name: str) -> Expr:
        return self.address(name, self.operands.offset(name, self.operands.first_row, self.start))

    def _extent(self, name: str) -> tuple[Expr, ...]:
        return (
            self.operands.stride(name, "row"),
            self.operands.stride(name, "column"),
            self._rows,
            self._count,
        )
