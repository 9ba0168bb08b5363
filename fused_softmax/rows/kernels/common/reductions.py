"""Reductions and scans: any `Reducer` over the rows, for every back end and strategy."""

import tilelang.language as T

from fused_softmax.blocks import reducers
from fused_softmax.blocks.reducers import Reducer, Value
from fused_softmax.blocks.selection import Selection
from fused_softmax.blocks.states import States
from fused_softmax.rows.kernels.common.row_tile import RowTile
from fused_softmax.rows.operations.reductions import CORRECTION
from fused_softmax.rows.specs import Phase


def row_sum(tile: RowTile) -> None:
    reduce(tile, reducers.Sum(tile.accumulator))


def row_mean(tile: RowTile) -> None:
    reduce(tile, reducers.Mean(tile.accumulator))


def row_max(tile: RowTile) -> None:
    reduce(tile, reducers.Extreme(tile.accumulator, sign=1))


def row_min(tile: RowTile) -> None:
    reduce(tile, reducers.Extreme(tile.accumulator, sign=-1))


def row_product(tile: RowTile) -> None:
    reduce(tile, reducers.Product(tile.accumulator))


def row_norm2(tile: RowTile) -> None:
    reduce(tile, reducers.Norm2(tile.accumulator))


def row_variance(tile: RowTile) -> None:
    reduce(tile, reducers.Welford(tile.accumulator, tile.scalar(CORRECTION), root=False))


def row_deviation(tile: RowTile) -> None:
    reduce(tile, reducers.Welford(tile.accumulator, tile.scalar(CORRECTION), root=True))


def row_argmax(tile: RowTile) -> None:
    reduce(tile, reducers.Position(tile.accumulator, sign=1))


def row_argmin(tile: RowTile) -> None:
    reduce(tile, reducers.Position(tile.accumulator, sign=-1))


def cumsum(tile: RowTile) -> None:
    scan(tile, reducers.Sum(tile.accumulator))


def cumprod(tile: RowTile) -> None:
    scan(tile, reducers.Product(tile.accumulator))


def reduce(tile: RowTile, reducer: Reducer) -> None:
    """Writes the reducer's result for each row."""
    states = reduce_rows(tile, reducer)
    count = T.cast(tile.args.cols, tile.accumulator)
    tile.store_rows(lambda slot: (reducer.finish(states[slot], count),))


def scan(tile: RowTile, reducer: Reducer) -> None:
    """Writes an inclusive scan. Each part of a split row starts from the reduction of the parts before it."""
    if tile.phase is Phase.WHOLE:
        carries = tile.map(lambda _: reducer.identity)
    else:
        carries = reduce_rows(tile, reducer)
    for _ in tile.output_pass():
        tile.scan(reducer, carries)


def reduce_rows(
    tile: RowTile, reducer: Reducer, value: Value = lambda element: element["x"], fill: float | None = None
) -> States:
    """Returns the reducer's state of `value` over each whole row. `fill` is that of `RowTile.load`."""
    states = tile.map(lambda _: reducer.identity)
    for _ in tile.input_pass(fill):
        if tile.streams:
            tile.include(reducer, states, reducer.summarise(tile, value).__getitem__)
        else:
            states = reducer.summarise(tile, value)
    merge_states(tile, reducer, states)
    return states


def merge_states(tile: RowTile, reducer: Reducer, states: States) -> None:
    """Turns the reducer's `states` of each thread's part of its rows into those of the whole rows."""
    tile.merge(states, lambda fold: tile.map(fold(reducer, lambda part, _: part).__getitem__, states))


def run_round(tile: RowTile, search: Selection) -> None:
    """The body of a search's `rounds`: one pass over the row."""
    for _ in tile.input_pass():
        search.update(tile)
    merge_states(tile, search.reducer, search.partial)
