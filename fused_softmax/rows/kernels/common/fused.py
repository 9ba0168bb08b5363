"""The kernel of a fused function, for every back end and strategy.

It makes the passes of programs/passes.py, and then writes the results. Each pass computes its elements
anew from the inputs, and from the values per row that earlier passes have left.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import tilelang.language as T

from fused_softmax.blocks import reducers
from fused_softmax.blocks.online_softmax import OnlineSoftmax
from fused_softmax.blocks.reducers import Element, FoldParts, Reducer
from fused_softmax.blocks.states import State, States
from fused_softmax.rows.kernels.common.fused_steps import Normalised, Steps
from fused_softmax.rows.kernels.common.row_tile import RowTile
from fused_softmax.rows.kernels.common.softmax import InfinitySafeSoftmax
from fused_softmax.rows.operations.descriptors import Holds, Span
from fused_softmax.rows.operations.fused import FusedOperation
from fused_softmax.rows.programs.passes import Fold, Pass, elements_read
from fused_softmax.runtime.language.tracing import Buffer, Expr


def fused(tile: RowTile) -> None:
    operation = tile.task.operation
    assert isinstance(operation, FusedOperation)
    steps = Steps(tile, operation)
    for each in operation.passes:
        _reduce(tile, steps, each)

    results = list(zip(operation.results, operation.program.results, strict=True))
    stored = {operand.name: result.step for operand, result in results if operand.span is Span.ELEMENT}
    if stored:
        steps.prepare(list(stored.values()))
        for _ in tile.output_pass():
            tile.store_all(lambda element, names: steps.at(element, [stored[name] for name in names]))
    for operand, result in results:
        if operand.span is Span.ROW:
            tile.store_rows(partial(steps.of_row, roots=[result.step]), operand)


class _Folding(NamedTuple):
    fold: Fold
    reducer: Reducer
    states: States


def _reduce(tile: RowTile, steps: Steps, each: Pass) -> None:
    """Takes whole rows through a pass's reductions, and gives `steps` their results."""
    steps.prepare(elements_read(steps.program, each))
    softmaxes = {scores: _softmax_of(tile, steps, scores) for scores in each.softmaxes}
    foldings = []
    for fold in each.folds:
        reducer = _reducer_of(fold)
        foldings.append(_Folding(fold, reducer, tile.map(lambda _, reducer=reducer: reducer.identity)))  # type: ignore[misc]

    for _ in tile.input_pass():
        for scores, softmax in softmaxes.items():
            tile.assign(partial(_score, tile, steps, scores))
            softmax.update(tile, first=not tile.streams)
        for folding in foldings:
            tile.include(folding.reducer, folding.states, _summary(tile, steps, folding).__getitem__)

    rescales = _merge(tile, list(softmaxes.values()), foldings)
    for (scores, softmax), rescale in zip(softmaxes.items(), rescales, strict=True):
        is_kept = tile.task.operation.holds is Holds.EXPONENTIALS and not tile.streams
        totals = softmax.finish(empty_is_nan=True)
        steps.add_softmax(scores, Normalised(softmax, totals, tile.value if is_kept else None, rescale))
    for folding in foldings:
        for position, index in enumerate(folding.fold.steps):
            steps.add_reduction(index, partial(_result, tile, folding, position))


def _softmax_of(tile: RowTile, steps: Steps, scores: int) -> OnlineSoftmax:
    has_logsumexp = any(step.op == "logsumexp" and step.operands == (scores,) for step in steps.program.steps)
    return InfinitySafeSoftmax(tile) if has_logsumexp else OnlineSoftmax(tile)


def _reducer_of(fold: Fold) -> Reducer:
    if fold.op == "sum":
        return reducers.Sum(fold.dtype, len(fold.steps))
    if fold.op == "var":
        return reducers.Welford(fold.dtype, correction=0, root=False)
    sign = 1 if fold.op in ("amax", "argmax") else -1
    kind = reducers.Position if fold.op in ("argmax", "argmin") else reducers.Extreme
    return kind(fold.dtype, sign)


def _score(tile: RowTile, steps: Steps, scores: int, element: Element) -> Expr:
    """An element of a softmax's input. The tile's padding is -inf."""
    (value,) = steps.at(element, [scores])
    if element.in_bounds is True:
        return value
    return T.Select(element.in_bounds, value, T.cast(-math.inf, tile.accumulator))


def _summary(tile: RowTile, steps: Steps, folding: _Folding) -> States:
    """Returns the reducer's state of the loaded tile."""
    operands = [steps.program.steps[index].operands[0] for index in folding.fold.steps]

    def terms(element: Element) -> State:
        return tuple(T.cast(value, folding.fold.dtype) for value in steps.at(element, operands))

    if folding.fold.op == "sum":
        return tile.fold(folding.reducer, terms)
    return folding.reducer.summarise(tile, lambda element: terms(element)[0])


def _merge(
    tile: RowTile, softmaxes: list[OnlineSoftmax], foldings: list[_Folding]
) -> Sequence[Buffer | None]:
    """Completes all the states in one exchange. Returns the factor that each softmax's exponentials need."""
    partials = [softmax.partial for softmax in softmaxes] + [folding.states for folding in foldings]

    def merge_parts(fold: FoldParts) -> list[Buffer]:
        own = iter(_folds_by_state(fold, [len(each.buffers) for each in partials]))
        rescales = [softmax.merge_parts(next(own)) for softmax in softmaxes]
        for folding in foldings:
            tile.map(next(own)(folding.reducer, lambda part, _: part).__getitem__, folding.states)
        return rescales

    together = States(tuple(buffer for each in partials for buffer in each.buffers))
    return tile.merge(together, merge_parts) or [None] * len(softmaxes)


def _folds_by_state(fold: FoldParts, sizes: list[int]) -> list[FoldParts]:
    """Divides a fold over parts that hold several states, of these sizes, into a fold for each state."""

    def over(own: slice, reducer: Reducer, term: Callable[[State, Expr], State]) -> States:
        return fold(reducer, lambda part, slot: term(part[own], slot))

    starts = [sum(sizes[:index]) for index in range(len(sizes))]
    return [partial(over, slice(start, start + size)) for start, size in zip(starts, sizes, strict=True)]


def _result(tile: RowTile, folding: _Folding, position: int, slot: Expr) -> Expr:
    if folding.fold.op == "sum":
        return folding.states[slot][position]
    return folding.reducer.finish(folding.states[slot], T.cast(tile.args.cols, folding.fold.dtype))
