"""Cross-entropy, with the entropy on request, and their gradient. loss_terms.py has the formula.

The forward pass leaves a few totals for each row: the loss, the target's weight, the softmax's shift, and
`grad_scale`, which is the factor of exp(score - shift) in the gradient. So the backward pass needs no
probabilities. With the operand `classes`, `x` has only some of them: it has the first, and the total.
"""

import math

import tilelang.language as T

from fused_softmax.blocks.online_softmax import OnlineSoftmax
from fused_softmax.blocks.reducers import Element, Sum
from fused_softmax.blocks.scalars import all_of, any_of
from fused_softmax.blocks.scores import scaled_exp
from fused_softmax.blocks.states import State, choose
from fused_softmax.rows.kernels.common.loss_terms import Statistics, loss_and_slope
from fused_softmax.rows.kernels.common.row_tile import RowTile
from fused_softmax.rows.kernels.common.softmax import run_online_softmax, score_of
from fused_softmax.rows.kernels.common.softmax_sums import (
    EntropySoftmax,
    SmoothedSoftmax,
    class_weight,
    weighted,
)
from fused_softmax.runtime.language.tracing import Expr


def forward(tile: RowTile) -> None:
    args, task, constant = tile.args, tile.task, Sum(tile.accumulator).constant
    state = _softmax_of(tile)
    totals, options = state.finish(empty_is_nan=True), {name: getattr(args, name) for name in task.scalars}

    def row_totals(slot: Expr) -> State:
        is_here, score, weight = _at_target(tile, state, slot)
        weight = T.bind(T.Select(is_here, weight, constant(math.nan)))  # a GPU cannot raise, but can show it
        shift, log_sum, sums = state.shift[slot], totals.log_sum[slot], state.partial[slot][2:]
        row = Statistics(shift, log_sum, T.bind(shift - score), weight, *sums)
        loss, slope = loss_and_slope(row, T.cast(args.cols, tile.accumulator), options)
        results: State = (T.bind(loss), weight, shift, T.bind(slope * totals.normaliser[slot]))
        if task.op == "entropy":
            results += (T.bind(log_sum + sums[0] * totals.normaliser[slot]),)
        return choose(tile.read("target", slot) == args.ignore_index, (constant(0),) * len(results), results)

    tile.store_rows("totals", row_totals)


def shard_statistics(tile: RowTile) -> None:
    """What the other processes need to know of this one's classes."""
    state, constant = _softmax_of(tile), Sum(tile.accumulator).constant

    def statistics(slot: Expr) -> State:
        is_here, score, weight = _at_target(tile, state, slot)
        _, total, *sums = state.partial[slot]
        at_target = choose(is_here, (constant(1), score, weight), (constant(0),) * 3)
        return state.shift[slot], total, *at_target, *(sums or [constant(0)] * 2)

    tile.store_rows("totals", statistics)


def backward(tile: RowTile) -> None:
    """The gradient of the logits. The operand `factor` is that of each row's loss, then its entropy's."""
    args, task, zero = tile.args, tile.task, T.cast(0, tile.accumulator)
    smooths, has_entropy = "smoothing" in task.scalars, task.op == "entropy_backward"

    def saved(slot: Expr) -> State:
        weight, shift, grad_scale = (tile.read("totals", slot, column) for column in (1, 2, 3))
        factor = tile.read("factor", slot)
        is_used = factor != 0  # a row that the caller drops gets the gradient 0, even if it holds a NaN
        more: State = ()
        if smooths:
            classes = tile.read("classes", slot, 1) if "classes" in task.dtypes else args.cols
            weight, more = (
                weight * (1 - args.smoothing),
                (args.smoothing / T.cast(classes, tile.accumulator),),
            )
        if has_entropy:  # and the mean distance from the shift
            more = tile.read("factor", slot, 1), tile.read("totals", slot, 4) + T.log(grad_scale)
            is_used = any_of(is_used, more[0] != 0)
        counts = T.cast(all_of(tile.read("target", slot) != args.ignore_index, is_used), "int32")
        return shift, grad_scale, weight, factor, _own_target(tile, slot), counts, *more

    def gradient(element: Element) -> Expr:
        shift, grad_scale, target_weight, factor, target, counts, *more = rows[element.slot]
        ahead, score = T.bind(target - tile.start), score_of(tile, element["x"])
        on_target = element.column == T.cast(T.Select(ahead >> 31 == 0, ahead, T.int64(-1)), "int32")
        below = T.bind(score.value - shift)
        if "classes" in task.dtypes:  # logits that were multiplied out again may be rounded another way
            below = T.bind(T.Select(below > 0, zero, below))
        share = T.bind(scaled_exp(below, 1.0) * grad_scale)
        value = share - T.Select(on_target, target_weight, zero)
        value = (value - more[0] * class_weight(tile, element) if smooths else value) * factor
        if has_entropy:
            value -= more[0] * weighted(share, below + more[1])
        return T.Select(counts == 0, zero, T.bind(score.chain(value)))

    rows = tile.map(saved)
    for _ in tile.output_pass():
        tile.store(gradient)


def _softmax_of(tile: RowTile) -> OnlineSoftmax:
    smooths, has_entropy = "smoothing" in tile.task.scalars, tile.task.op == "entropy"
    state = SmoothedSoftmax(tile) if smooths else EntropySoftmax(tile) if has_entropy else OnlineSoftmax(tile)
    run_online_softmax(tile, state)
    return state


def _own_target(tile: RowTile, slot: Expr) -> Expr:
    """The target as a column of `x`."""
    target = tile.read("target", slot)
    return target - tile.read("classes", slot, 0) if "classes" in tile.task.dtypes else target


def _at_target(tile: RowTile, state: OnlineSoftmax, slot: Expr) -> State:
    """Whether `x` has the target, and then its score and its weight."""
    target = T.bind(_own_target(tile, slot))
    is_here = all_of(target >= 0, target < tile.args.cols)
    column = T.bind(T.Select(is_here, target, T.int64(0)))
    weight = (
        tile.read("weight", slot, column) if "weight" in tile.task.dtypes else T.cast(1, tile.accumulator)
    )
    score = T.bind(score_of(tile, tile.read("x", slot, column)).value)
    # The score is computed again here. However a compiler rounds it, no log-probability may be positive.
    score = T.Select(score > state.shift[slot], state.shift[slot], score)
    return is_here, T.bind(score), T.bind(weight)
