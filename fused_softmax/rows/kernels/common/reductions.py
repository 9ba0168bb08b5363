"""Reductions and scans: any `Reducer` over the rows, for every back end and strategy."""

from collections.abc import Callable
from typing import Any

import tilelang.language as T

from fused_softmax.blocks import reducers
from fused_softmax.blocks.reducers import Reducer, Value
from fused_softmax.blocks.states import States
from fused_softmax.rows.kernels.common.row_tile import RowTile

_REDUCERS: dict[str, Callable[[str, Any], Reducer]] = {
    "sum": lambda dtype, _: reducers.Sum(dtype),
    "mean": lambda dtype, _: reducers.Mean(dtype),
    "max": lambda dtype, _: reducers.Extreme(dtype, 1),
    "min": lambda dtype, _: reducers.Extreme(dtype, -1),
    "prod": lambda dtype, _: reducers.Product(dtype),
    "norm2": lambda dtype, _: reducers.Norm2(dtype),
    "var": lambda dtype, args: reducers.Welford(dtype, args.correction, root=False),
    "std": lambda dtype, args: reducers.Welford(dtype, args.correction, root=True),
    "argmax": lambda dtype, _: reducers.Position(dtype, 1),
    "argmin": lambda dtype, _: reducers.Position(dtype, -1),
}


def reduce(tile: RowTile) -> None:
    reducer = _REDUCERS[tile.task.op](tile.accumulator, tile.args)
    states, count = reduce_rows(tile, reducer), T.cast(tile.args.cols, tile.accumulator)
    tile.store_rows("result", lambda slot: (reducer.finish(states[slot], count),))


def scan(tile: RowTile) -> None:
    """An inclusive scan. Each part of a split row starts from the reduction of the parts before it."""
    reducer = _REDUCERS[tile.task.op.removeprefix("cum")](tile.accumulator, tile.args)
    carries = tile.map(lambda _: reducer.identity) if tile.phase == "whole" else reduce_rows(tile, reducer)
    for _ in tile.output_pass():
        tile.scan(reducer, carries)


def reduce_rows(
    tile: RowTile, reducer: Reducer, value: Value = lambda element: element["x"], fill: float | None = None
) -> States:
    states = tile.map(lambda _: reducer.identity)
    for _ in tile.input_pass(fill):
        if tile.streams:
            tile.include(reducer, states, reducer.summarise(tile, value).__getitem__)
        else:
            states = reducer.summarise(tile, value)
    tile.merge(states, lambda fold: tile.map(fold(reducer, lambda part, _: part).__getitem__, states))
    return states
