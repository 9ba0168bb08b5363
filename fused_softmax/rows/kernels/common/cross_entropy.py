"""Cross-entropy, with the entropy and the prediction on request, and their gradient.

loss_terms.py has the formula. The forward pass leaves the `LossTotals` of each row, so that the backward pass
needs no probabilities. With the operand `classes`, `x` has only some of the classes.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import tilelang.language as T

from fused_softmax.blocks.online_softmax import OnlineSoftmax
from fused_softmax.blocks.reducers import Element, Sum
from fused_softmax.blocks.scalars import all_of, any_of
from fused_softmax.blocks.scores import scaled_exp
from fused_softmax.blocks.states import State, choose
from fused_softmax.rows.kernels.common.loss_terms import Statistics, loss_and_slope
from fused_softmax.rows.kernels.common.predictions import Predictor
from fused_softmax.rows.kernels.common.row_tile import RowTile
from fused_softmax.rows.kernels.common.softmax import run_online_softmax, score_of
from fused_softmax.rows.kernels.common.softmax_sums import (
    EntropySoftmax,
    SmoothedSoftmax,
    class_weight,
    weighted,
)
from fused_softmax.rows.operations.descriptors import X
from fused_softmax.rows.operations.losses import (
    CLASS_COUNT_INDEX,
    CLASSES,
    ENTROPY_FACTOR_INDEX,
    ENTROPY_INDEX,
    FIRST_CLASS_INDEX,
    IGNORE_INDEX,
    SMOOTHING,
    TARGET,
    TOTALS,
    WEIGHT,
    Z_LOSS,
    Loss,
    LossTotals,
    ShardTotals,
)
from fused_softmax.rows.operations.softmax import FACTOR
from fused_softmax.runtime.language.tracing import Expr


def cross_entropy(tile: RowTile) -> None:
    _forward(tile, _softmax_for_loss(tile))


def entropy(tile: RowTile) -> None:
    _forward(tile, EntropySoftmax(tile))


def cross_entropy_backward(tile: RowTile) -> None:
    _backward(tile, with_entropy=False)


def entropy_backward(tile: RowTile) -> None:
    _backward(tile, with_entropy=True)


def shard_statistics(tile: RowTile) -> None:
    """Writes each row's `ShardTotals`."""
    constant = Sum(tile.accumulator).constant
    state = _softmax_for_loss(tile)
    prediction = _reduce(tile, state)

    def statistics(slot: Expr) -> State:
        is_here, score, weight = _at_target(tile, state, slot)
        _, total, *smoothing_sums = state.partial[slot]
        has_target, score, weight = choose(is_here, (constant(1), score, weight), (constant(0),) * 3)
        weights, distances = smoothing_sums or (constant(0), constant(0))
        totals = ShardTotals(state.shift[slot], total, has_target, score, weight, weights, distances)
        return totals + prediction(slot)

    tile.store_rows(statistics)


def _softmax_for_loss(tile: RowTile) -> OnlineSoftmax:
    return SmoothedSoftmax(tile) if tile.task.has(SMOOTHING) else OnlineSoftmax(tile)


def _reduce(tile: RowTile, state: OnlineSoftmax) -> Callable[[Expr], State]:
    """Takes whole rows into `state`. Returns what gives a slot's `PredictionTotals`, if it has any."""
    operation = tile.task.operation
    assert isinstance(operation, Loss)
    if not operation.predicts:
        run_online_softmax(tile, state)
        return lambda _: ()
    predictor = Predictor(tile, state)
    run_online_softmax(tile, predictor)
    return predictor.totals


def _forward(tile: RowTile, state: OnlineSoftmax) -> None:
    """Writes each row's `LossTotals`, its entropy if `state` has the sum for that, and any prediction."""
    constant = Sum(tile.accumulator).constant
    prediction = _reduce(tile, state)
    totals = state.finish(empty_is_nan=True)

    def row_totals(slot: Expr) -> State:
        is_here, score, weight = _at_target(tile, state, slot)
        weight = T.bind(T.Select(is_here, weight, constant(math.nan)))  # a GPU cannot raise, but can show it
        shift = state.shift[slot]
        log_sum = totals.log_sum[slot]
        normaliser = totals.normaliser[slot]
        row = Statistics(shift, log_sum, T.bind(shift - score), weight)
        if isinstance(state, SmoothedSoftmax):
            weights, distances = state.sums[slot]
            row = row._replace(weights=weights, distances=distances)
        classes = T.cast(tile.args.cols, tile.accumulator)
        loss, slope = loss_and_slope(row, classes, tile.scalar(SMOOTHING), tile.scalar(Z_LOSS))
        results: State = LossTotals(T.bind(loss), weight, shift, grad_scale=T.bind(slope * normaliser))
        if isinstance(state, EntropySoftmax):
            (distances,) = state.sums[slot]
            results += (T.bind(log_sum + distances * normaliser),)
        results += prediction(slot)
        is_ignored = tile.read(TARGET, slot) == tile.scalar(IGNORE_INDEX)
        return choose(is_ignored, (constant(0),) * len(results), results)

    tile.store_rows(row_totals)


class _GradientRow(NamedTuple):
    """What the gradient needs of each row. The values for smoothing or for the entropy follow these."""

    shift: Expr
    grad_scale: Expr
    target_weight: Expr  # the part that smoothing leaves to the target
    factor: Expr  # the gradient of the row's loss
    target: Expr  # as a column of `x`
    counts: Expr  # 0 for a row whose gradient is 0 even if it holds a NaN: it is ignored, or dropped later


def _backward(tile: RowTile, with_entropy: bool) -> None:
    """Writes the gradient of the logits."""
    zero = T.cast(0, tile.accumulator)
    smoothing = tile.scalar(SMOOTHING)

    def row_values(slot: Expr) -> State:
        totals = LossTotals._make(tile.read(TOTALS, slot, index) for index in range(TOTALS.count))
        target_weight = totals.target_weight
        factor = tile.read(FACTOR, slot)
        is_used = factor != 0
        further: State = ()
        if smoothing is not None:
            classes = (
                tile.read(CLASSES, slot, CLASS_COUNT_INDEX) if tile.task.has(CLASSES) else tile.args.cols
            )
            target_weight = target_weight * (1 - smoothing)
            further = (smoothing / T.cast(classes, tile.accumulator),)
        elif with_entropy:
            entropy_factor = tile.read(FACTOR, slot, ENTROPY_FACTOR_INDEX)
            mean_distance = tile.read(TOTALS, slot, ENTROPY_INDEX) + T.log(totals.grad_scale)
            is_used = any_of(is_used, entropy_factor != 0)
            further = (entropy_factor, mean_distance)
        counts = T.cast(all_of(tile.read(TARGET, slot) != tile.scalar(IGNORE_INDEX), is_used), "int32")
        target = _own_target(tile, slot)
        return _GradientRow(totals.shift, totals.grad_scale, target_weight, factor, target, counts) + further

    def gradient(element: Element) -> Expr:
        values = rows[element.slot]
        row = _GradientRow._make(values[: len(_GradientRow._fields)])
        further = values[len(row) :]
        ahead = T.bind(row.target - tile.start)
        score = score_of(tile, element[X.name])
        # Columns are compared as int32. A target that is behind, or too far ahead for that, becomes -1.
        on_target = element.column == T.cast(T.Select(ahead >> 31 == 0, ahead, T.int64(-1)), "int32")
        below = T.bind(score.value - row.shift)
        if tile.task.has(CLASSES):  # logits that were multiplied out again may be rounded another way
            below = T.bind(T.Select(below > 0, zero, below))
        share = T.bind(scaled_exp(below, 1.0) * row.grad_scale)
        value = share - T.Select(on_target, row.target_weight, zero)
        if smoothing is not None:
            (smoothing_per_class,) = further
            value -= smoothing_per_class * class_weight(tile, element)
        value *= row.factor
        if with_entropy:
            entropy_factor, mean_distance = further
            value -= entropy_factor * weighted(share, below + mean_distance)
        return T.Select(row.counts == 0, zero, T.bind(score.chain(value)))

    rows = tile.map(row_values)
    for _ in tile.output_pass():
        tile.store(gradient)


def _own_target(tile: RowTile, slot: Expr) -> Expr:
    """Returns the target as a column of `x`."""
    target = tile.read(TARGET, slot)
    return target - tile.read(CLASSES, slot, FIRST_CLASS_INDEX) if tile.task.has(CLASSES) else target


def _at_target(tile: RowTile, state: OnlineSoftmax, slot: Expr) -> State:
    """Returns whether `x` has the target, and then its score and its weight."""
    target = T.bind(_own_target(tile, slot))
    is_here = all_of(target >= 0, target < tile.args.cols)
    column = T.bind(T.Select(is_here, target, T.int64(0)))
    weight = tile.read(WEIGHT, slot, column) if tile.task.has(WEIGHT) else T.cast(1, tile.accumulator)
    score = T.bind(score_of(tile, tile.read(X, slot, column)).value)
    # The score is computed again here. However a compiler rounds it, no log-probability may be positive.
    score = T.Select(score > state.shift[slot], state.shift[slot], score)
    return is_here, T.bind(score), T.bind(weight)
