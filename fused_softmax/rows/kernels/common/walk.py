"""One thread's way through its rows: fold each piece, agree with the other lanes, then write."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from fused_softmax.blocks.reducers import Reducer
from fused_softmax.blocks.scalars import all_of, tiles_in
from fused_softmax.blocks.states import State, States
from fused_softmax.rows.kernels.common.operands import Operands
from fused_softmax.rows.specs import RowKernel
from fused_softmax.runtime.storage import narrowed, widened
from fused_softmax.runtime.tracing import Buffer, Expr, settled, when


@dataclass(frozen=True)
class Element:
    slot: Expr
    column: Expr  # counted from `start`
    start: Expr
    read: Callable[[str], Expr]
    place: tuple[Buffer, Expr] | None  # for a value that an earlier pass keeps

    def __getitem__(self, operand: str) -> Expr:
        return self.read(operand)

    def keep(self, value: Expr) -> Expr:
        if self.place:
            value = T.bind(value)
            T.buffer_store(self.place[0], value, [self.place[1]])
        return value

    @property
    def kept(self) -> Expr | None:
        return self.place and self.place[0][self.place[1]]


@dataclass(frozen=True)
class Row:
    """Reads and writes the operands that have one value for each row."""

    operands: Operands
    index: Expr
    writes: Expr  # true for one thread of those that have the row
    dtype: str

    def __getitem__(self, name: str) -> Expr:
        return self.at(name, 0)

    def store(self, name: str, *values: Expr) -> None:
        buffer = self.operands.buffer(name)
        with when(self.writes):
            for column, value in enumerate(values):
                offset = self.operands.offset(name, self.index, column)
                T.buffer_store(buffer, narrowed(value, buffer.dtype), [offset])

    def at(self, name: str, column: Expr) -> Expr:
        value = self.operands.buffer(name)[self.operands.offset(name, self.index, column)]
        return value if value.dtype == "int64" else widened(value, self.dtype)


class Operation(ABC):
    """What a row kernel computes: `reducer` over `value`, then `conclude`, then `result` for each element."""

    reducer: Reducer | None
    keeps = False  # where an element has a kept value, `result` needs nothing else
    padding: float | None = None  # an element whose inputs all have this value changes no state

    def __init__(self, spec: RowKernel, args: Any) -> None:
        self.task, self.args, self.dtype = spec.task, args, spec.task.accumulator

    def value(self, element: Any) -> Expr:
        return element["x"]

    @abstractmethod
    def conclude(self, row: Row, state: State) -> State:
        """Writes the row's own results, and returns what `result` needs."""

    def rescaled(self, totals: State, share: State) -> State:
        """The totals for values that were kept when only a share of the row had been reduced."""
        return totals

    def result(self, element: Element, totals: State) -> Expr:
        raise NotImplementedError(f"{self.task.op} has no result for each element")


class Walk(ABC):
    """A back end supplies the abstract methods. Between `load`s, a walk is the reducers' `Piece`."""

    slots: int
    tile_cols: Expr
    start: Expr
    place: Expr = 0  # among the `lanes` threads that share each of this thread's rows
    lanes = 1

    def __init__(self, spec: RowKernel, operands: Operands, operation: Operation) -> None:
        self.operands, self.operation, self.task = operands, operation, spec.task
        self.streams, self.phase, self.dtype = spec.streams, spec.phase, spec.task.accumulator
        self.keeps = operation.keeps and not spec.streams

    @abstractmethod
    def each_slot(self) -> AbstractContextManager[Expr]: ...

    @abstractmethod
    def row(self, slot: Expr) -> tuple[Expr, Expr]:
        """A slot's row, and whether it exists. One that does not is given the index of one that does."""

    @abstractmethod
    def load(self, start: Expr, count: Expr) -> None: ...

    @abstractmethod
    def fold(self, reducer: Reducer, term: Callable[[Any], State]) -> States:
        """Reduces the piece. While a row streams, the result may be this lane's share alone."""

    @abstractmethod
    def write(self, result: Callable[[Element], Expr]) -> None: ...

    @abstractmethod
    def scan(self, reducer: Reducer, carries: States) -> None:
        """Writes the running result from `carries` on, and leaves the last in them."""

    def join_lanes(self, reducer: Reducer, shares: States) -> None:
        """Turns each lane's share into the whole. A thread that has its rows to itself has it already."""
        return

    def conclude(self, states: States | None) -> States:
        return self.map(lambda slot: self.operation.conclude(self._row(slot), states[slot] if states else ()))

    def map(self, function: Callable[[Expr], State]) -> States:
        with self.each_slot() as slot:
            state = function(slot)
            states = States.like(state, self.slots)
            states[slot] = state
        return states

    def run(self) -> None:
        operation, reducer = self.operation, self.operation.reducer
        if not self.streams:
            first, stop = self.operands.first_column, self.operands.stop_column
            self.load(first, T.cast(stop - first, "int32"))
        states = self._reduce(reducer) if reducer else None
        if self.phase == "fold" and states:
            self._save(states)
        elif self.task.scans and reducer and states:
            self._each_piece(lambda: self.scan(reducer, states))
        else:
            totals = self.conclude(states)
            if self.task.writes_elements:
                self._each_piece(lambda: self.write(lambda e: operation.result(e, totals[e.slot])))

    def _reduce(self, reducer: Reducer) -> States:
        """For a scan, over the columns before this block's part; otherwise over all."""
        if not self.streams and not self.task.scans:
            return reducer.summarise(self, self.operation.value)
        states = self.map(lambda _: reducer.identity)

        def include(more: Callable[[Expr], State]) -> None:
            with self.each_slot() as slot:
                states[slot] = reducer.combine(states[slot], more(slot))

        if self.phase == "merge":
            parts = self.operands.part if self.task.scans else T.cast(self.operands.args.parts, "int32")
            with T.serial(tiles_in(parts - self.place, self.lanes)) as i:
                include(lambda slot: self._saved(reducer, i * self.lanes + self.place, slot))
        elif self.task.scans and self.phase == "whole":
            return states
        else:
            self._each_piece(lambda: include(reducer.summarise(self, self.operation.value).__getitem__))
        self.join_lanes(reducer, states)
        return states

    def _each_piece(self, visit: Callable[[], None]) -> None:
        if not self.streams:
            return visit()
        first, stop = self.operands.first_column, self.operands.stop_column
        with T.serial(tiles_in(stop - first, self.tile_cols)) as step:
            start = settled(first + step * self.tile_cols)
            self.visit_piece(start, settled(T.cast(T.min(stop - start, self.tile_cols), "int32")), visit)

    def visit_piece(self, start: Expr, count: Expr, visit: Callable[[], None]) -> None:
        self.load(start, count)
        visit()

    def _row(self, slot: Expr) -> Row:
        index, exists = self.row(slot)
        leads = [self.place == 0, exists] + [self.operands.part == 0] * (self.phase == "merge")
        return Row(self.operands, index, all_of(*leads), self.dtype)

    def _save(self, states: States) -> None:
        workspace = self.operands.buffer("workspace")
        with self.each_slot() as slot, when(self._row(slot).writes):
            for component, value in enumerate(states[slot]):
                offset = self.operands.workspace_offset(component, self.operands.part, self.row(slot)[0])
                T.buffer_store(workspace, T.cast(value, "float64"), [offset])

    def _saved(self, reducer: Reducer, part: Expr, slot: Expr) -> State:
        workspace, row = self.operands.buffer("workspace"), self.row(slot)[0]
        return tuple(
            T.bind(T.cast(workspace[self.operands.workspace_offset(component, part, row)], like.dtype))
            for component, like in enumerate(reducer.identity)
        )
