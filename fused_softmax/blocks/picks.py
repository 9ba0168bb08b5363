"""The best few elements of each row of a tile in registers.

A pick is the reducer `Position`, over the elements that are still candidates. Beside each element a thread
keeps its column, which is infinite once it is no candidate. Overwriting a pick with -inf would not do: a row
that has a real -inf would get one column twice.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import tilelang.language as T

from fused_softmax.blocks.masks import Keeps
from fused_softmax.blocks.reducers import Element, Position, Reducer
from fused_softmax.blocks.register_tile import RegisterTile
from fused_softmax.blocks.states import State, States, choose
from fused_softmax.runtime.language.tracing import Buffer, Expr

_NO_COLUMN = -1


@dataclass(frozen=True)
class Pick:
    """One element of each row, as `Fragment.row_argmax` and `Fragment.row_top_k` return it.

    Args:
        values: Row values: the element, or `-inf` in a row that had none left to pick.
        columns: Row values of int32: its column, or -1 in such a row.

    Attributes:
        values, columns: As given.

    Example:
        best = scores.row_argmax()
        scores.store_row_values(best.columns, winners, (0,))
    """

    values: Buffer
    columns: Buffer


def best_of_rows(tile: RegisterTile, count: int, keeps: Keeps, first_column: Expr) -> list[Pick]:
    """Returns the `count` best elements of each row, best first. Their columns count from `first_column`."""
    position = Position(tile.accumulator, sign=1)
    candidates = _Candidates(tile, keeps)
    picks = []
    for _ in range(count):
        best, columns = position.locate(candidates, candidates.value)
        candidates.remove(columns)
        pick = Pick(tile.row_values(), tile.typed_row_values("int32"))
        with tile.each_slot() as slot:
            (column,) = columns[slot]
            shifted = T.cast(first_column, "int32") + T.cast(column, "int32")
            T.buffer_store(pick.values, *best[slot], [slot])
            T.buffer_store(pick.columns, T.Select(column < candidates.nowhere, shifted, _NO_COLUMN), [slot])
        picks.append(pick)
    return picks


class _Candidates:
    """The elements that a mask keeps, and that have not been picked."""

    def __init__(self, tile: RegisterTile, keeps: Keeps) -> None:
        self._tile = tile
        self.nowhere = T.cast(math.inf, tile.accumulator)
        # Computed once: TileLang would take seconds to simplify the mask and the layout again for each pick.
        self._columns = T.alloc_local((tile.layout.registers,), tile.accumulator)
        with T.unroll(tile.layout.registers) as register:
            row, column = tile.position(register)
            place = T.Select(keeps(row, column), T.cast(column, tile.accumulator), self.nowhere)
            T.buffer_store(self._columns, place, [register])

    def value(self, element: Element) -> Expr:
        return T.cast(self._tile[element.index], self._tile.accumulator)

    def fold(self, reducer: Reducer, term: Callable[[Element], State]) -> States:
        tile = self._tile
        states = States.filled(reducer.identity, tile.slots)
        with T.unroll(tile.layout.registers) as register:
            slot = tile.layout.slot(register)
            element = Element(slot, tile.row(slot), self._columns[register], register)
            terms = choose(element.column < self.nowhere, term(element), reducer.identity)
            states[slot] = reducer.combine(states[slot], tuple(map(T.bind, terms)))
        tile.reduce_states(states, reducer.combine)
        return states

    def remove(self, picked: States) -> None:
        """Removes from each row its column of `picked`."""
        layout = self._tile.layout
        with T.unroll(layout.registers) as register:
            column = self._columns[register]
            is_picked = column == picked[layout.slot(register)][0]
            T.buffer_store(self._columns, T.Select(is_picked, self.nowhere, column), [register])
