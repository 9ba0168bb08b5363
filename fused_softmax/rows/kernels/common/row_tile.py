"""The tile that a row operation works on, and its passes over rows that are wider than it."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import tilelang.language as T

from fused_softmax.blocks.collectives import Votes
from fused_softmax.blocks.masks import Mask, Predicate
from fused_softmax.blocks.reducers import Element, FoldParts, Reducer, Value
from fused_softmax.blocks.scalars import all_of, minimum, tiles_in
from fused_softmax.blocks.scores import Elementwise, Scores, scaled_exp
from fused_softmax.blocks.states import Combine, State, States, choose
from fused_softmax.rows.kernels.common.operands import Operands
from fused_softmax.rows.operations.descriptors import OUT, Operand, Option
from fused_softmax.rows.specs import WORKSPACE, Phase, RowKernel
from fused_softmax.runtime.language.storage import narrowed, widened
from fused_softmax.runtime.language.tracing import Buffer, Expr, settled, when

Merged = TypeVar("Merged")


class RowTile(Scores):
    """Scores that are computed from a row kernel's operands. A back end supplies the abstract methods.

    A reduction covers the part of each row that a group of threads has, and `merge` combines the parts.
    """

    start: Expr  # the first column of what is loaded
    tile_cols: Expr
    value: Value  # reads the tile's own elements
    lanes = 1  # the threads that share a row
    place: Expr = 0  # this thread's among them
    voters = 1  # the adjacent ones among them that form a group, and can `vote`

    def __init__(self, spec: RowKernel, operands: Operands) -> None:
        self.operands = operands
        self.args = operands.args
        self.first_row = operands.first_row
        self.task = spec.task
        self.accumulator = spec.task.accumulator
        self.streams = spec.streams
        self.phase = spec.phase
        self._is_held = False  # whether a row that fits the tile has been loaded

    @abstractmethod
    def load(self, start: Expr, count: Expr, fill: float | None) -> None:
        """Brings the inputs on chip. Where the tile is wider than `count`, `x` is padded with `fill`."""

    @abstractmethod
    def assign(self, value: Value) -> None:
        """Sets the tile's own elements."""

    @abstractmethod
    def fold(self, reducer: Reducer, term: Callable[[Element], State]) -> States:
        """Returns the reduction of `term` over each row's loaded elements."""

    @abstractmethod
    def store(self, value: Value, name: str = OUT.name) -> None:
        """Writes a result that has a value per element."""

    def store_all(self, values: Callable[[Element, Sequence[str]], State]) -> None:
        """Writes every such result. `values(element, names)` returns that element of the named ones."""
        for name in self.task.outputs:
            self.store(lambda element, name=name: values(element, [name])[0], name)  # type: ignore[misc]

    @abstractmethod
    def keep(self, element: Element, value: Expr) -> None:
        """Keeps a value on chip for `kept`, in a tile that holds its rows and `Holds.EXPONENTIALS`."""

    @abstractmethod
    def kept(self, element: Element) -> Expr: ...

    def exponential(self, distance: Expr) -> Expr:
        """Returns exp(distance) as `exp_diff` computes it."""
        return scaled_exp(distance, 1.0)

    def scan(self, reducer: Reducer, carries: States) -> None:
        """Writes the running result from `carries` on, and leaves the last in them."""

        def advance(element: Element) -> Expr:
            carries[element.slot] = reducer.combine(carries[element.slot], (element["x"],))
            return carries[element.slot][0]

        self.store(advance)

    def sum_shares(self, shares: Buffer) -> None:
        """Does nothing: `exp_diff` has summed over the group already, since merging needs that."""

    def apply(self, function: Elementwise) -> None:
        previous = self.value

        def applied(element: Element) -> Expr:
            value = T.bind(previous(element))
            self._visited = element  # for the masks of `where`
            return function(value, element.row, element.column)

        self.assign(applied)

    def where(self, keeps: Value) -> Mask:
        """Returns a mask for this tile that may read its operands."""
        return Predicate(lambda *_: keeps(self._visited))

    def map(self, function: Callable[[Expr], State], into: States | None = None) -> States:
        """Evaluates `function` for each slot."""
        with self.each_slot() as slot:
            state = function(slot)
            states = into or States.like(state, self.slots)
            states[slot] = state
        return states

    def include(self, reducer: Reducer, states: States, more: Callable[[Expr], State]) -> None:
        """Combines each slot's state with `more(slot)`."""
        self.map(lambda slot: self._combine_of(reducer)(states[slot], more(slot)), states)

    def input_pass(self, fill: float | None = None) -> Iterator[None]:
        """A loop that loads each tile in turn, to reduce it. A split row's second launch skips it."""
        return iter(()) if self.phase is Phase.MERGE else self._each_tile(fill)

    def output_pass(self) -> Iterator[None]:
        """The same loop, to write results. A split row's first launch skips it."""
        return iter(()) if self.phase is Phase.FOLD else self._each_tile(None)

    @contextmanager
    def only_columns(self, first: Expr, stop: Expr) -> Iterator[None]:
        """Makes the passes of a tile that streams cover these columns alone."""
        operands = self.operands
        whole = operands.first_column, operands.stop_column
        operands.first_column, operands.stop_column = first, stop
        yield
        operands.first_column, operands.stop_column = whole

    def merge(self, partial: States, merge_parts: Callable[[FoldParts], Merged]) -> Merged | None:
        """Has `merge_parts` turn `partial` into the state of whole rows, unless it is that already."""
        parts = self._saved_parts(partial) if self.phase is Phase.MERGE else self._parts_on_chip(partial)
        merged = merge_parts(parts) if parts else None
        if self.phase is Phase.FOLD:
            with self.each_slot() as slot, when(self._writes(slot)):
                for component, value in enumerate(partial[slot]):
                    at = self.operands.workspace_offset(component, self.operands.part, self._row_index(slot))
                    T.buffer_store(self.operands.buffer(WORKSPACE), T.cast(value, "float64"), [at])
        return merged

    def scalar(self, option: Option) -> Expr | None:
        """Returns an option's run-time value, or None if the kernel is built without the option."""
        return getattr(self.args, option.name) if self.task.has(option) else None

    def read(self, operand: Operand, slot: Expr, column: Expr = 0) -> Expr:
        """Returns one value of an operand, straight from memory."""
        offset = self.operands.offset(operand.name, self._row_index(slot), column)
        value = self.operands.buffer(operand.name)[offset]
        return value if value.dtype == "int64" else widened(value, self.accumulator)

    def store_rows(self, values: Callable[[Expr], State], result: Operand | None = None) -> None:
        """Writes a result that has a few values per row: by default, the operation's first."""
        if self.phase is Phase.FOLD:
            return
        name = (result or self.task.operation.result).name
        buffer = self.operands.buffer(name)
        with self.each_slot() as slot, when(self._writes(slot)):
            for column, value in enumerate(values(slot)):
                offset = self.operands.offset(name, self._row_index(slot), column)
                T.buffer_store(buffer, narrowed(value, buffer.dtype), [offset])

    def _each_tile(self, fill: float | None) -> Iterator[None]:
        first = self.operands.first_column
        stop = self.operands.stop_column
        if self.streams:
            with T.serial(tiles_in(stop - first, self.tile_cols)) as step:
                start = settled(first + step * self.tile_cols)
                count = settled(T.cast(T.min(stop - start, self.tile_cols), "int32"))
                for _ in self._each_case(count):
                    yield self.load(start, count, fill)
            return
        if not self._is_held:
            self.load(first, T.cast(stop - first, "int32"), fill)
        self._is_held = True
        yield

    def _saved_parts(self, like: States) -> FoldParts:
        """The parts in the workspace: all of them, or for a scan those before this block's."""

        def saved(part: Expr, slot: Expr) -> State:
            row = self._row_index(slot)
            workspace = self.operands.buffer(WORKSPACE)
            offsets = [self.operands.workspace_offset(i, part, row) for i in range(len(like.buffers))]
            pairs = zip(offsets, like.buffers, strict=True)
            return tuple(T.bind(T.cast(workspace[at], buffer.dtype)) for at, buffer in pairs)

        count = self.operands.part if self.task.operation.scans else T.cast(self.args.parts, "int32")
        return self._fold_parts(count, saved, self.lanes)

    def _fold_parts(self, count: Expr, read: Callable[[Expr, Expr], State], lanes: int) -> FoldParts:
        """A fold over `count` parts, which `lanes` threads take turns to `read(part, slot)`."""

        def fold(reducer: Reducer, term: Callable[[State, Expr], State]) -> States:
            def take(turn: Expr) -> Callable[[Expr], State]:
                part = turn * lanes + self.place % lanes
                fills_every_turn = lanes == 1 or (isinstance(count, int) and count % lanes == 0)
                exists = fills_every_turn or part < count
                at = minimum(part, count - 1)
                return lambda slot: choose(exists, term(read(at, slot), slot), reducer.identity)

            if isinstance(count, int):
                states = self.map(take(0))
                for turn in range(1, tiles_in(count, lanes)):
                    self.include(reducer, states, take(turn))
            else:
                states = self.map(lambda _: reducer.identity)
                with T.serial(tiles_in(count, lanes)) as turn:
                    self.include(reducer, states, take(turn))
            self._across(reducer, states, lanes)
            return states

        return fold

    def _writes(self, slot: Expr) -> Expr:
        """Returns whether this thread is the one that writes the slot's values per row."""
        is_first_part = self.phase is not Phase.MERGE or self.operands.part == 0
        return all_of(self.leads_its_rows, self._has_row(self.row(slot)), is_first_part)

    # These defaults are for a thread that has its rows to itself, as on the CPU.

    def vote(self, condition: Expr) -> Votes:
        """Counts the threads of this one's group for which a condition holds. All of them must call it."""
        return Votes(before=0, total=T.cast(condition, "int32"))

    def scan_groups(self, reducer: Reducer, states: States) -> State:
        """Leaves in the one slot of `states` the combination over the earlier groups of `voters`.

        Returns the combination over all of the row's threads.
        """
        total = tuple(map(settled, states[0]))
        states[0] = reducer.identity
        return total

    def _each_case(self, count: Expr) -> Iterator[None]:
        """The branches in which a tile of `count` columns is worked on."""
        yield

    def _parts_on_chip(self, partial: States) -> FoldParts | None:
        """A fold over the groups that share a row in a block or a cluster, if there are several."""
        return None

    def _across(self, reducer: Reducer, states: States, lanes: int) -> None:
        """Combines the states of `lanes` threads of a row."""

    def _combine_of(self, reducer: Reducer) -> Combine:
        return reducer.combine

    def _has_row(self, row: Expr) -> Expr:
        return True

    def _row_index(self, slot: Expr) -> Expr:
        return self.first_row + self.row(slot)
