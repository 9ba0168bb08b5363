"""Cross-entropy and its gradient. With class weights w and smoothing s, over C classes, a row's loss is

    -(1 - s) * w[target] * log p[target] - s / C * sum(w * log p).

The forward pass leaves four totals for each row: that loss, w[target], the softmax's shift, and `grad_scale`,
which is the factor of exp(x - shift) in the gradient. So the backward pass needs no probabilities.
"""

import math

import tilelang.language as T

from fused_softmax.blocks.online_softmax import OnlineSoftmax
from fused_softmax.blocks.reducers import Element, FoldParts, Sum
from fused_softmax.blocks.scalars import all_of
from fused_softmax.blocks.scores import Scores, scaled_exp
from fused_softmax.blocks.states import State, States, choose
from fused_softmax.rows.kernels.common.row_tile import RowTile
from fused_softmax.rows.kernels.common.softmax import run_online_softmax
from fused_softmax.runtime.tracing import Buffer, Expr


def forward(tile: RowTile) -> None:
    args, smooths, constant = tile.args, "smoothing" in tile.task.scalars, Sum(tile.accumulator).constant
    state = _SmoothedSoftmax(tile) if smooths else OnlineSoftmax(tile)
    run_online_softmax(tile, state)
    totals = state.finish(empty_is_nan=True)

    def row_totals(slot: Expr) -> State:
        target, shift, log_sum = T.bind(tile.read("target", slot)), state.shift[slot], totals.log_sum[slot]
        valid = all_of(target >= 0, target < args.cols)
        column = T.bind(T.Select(valid, target, T.int64(0)))
        weight = tile.read("weight", slot, column) if "weight" in tile.task.dtypes else constant(1)
        weight = T.bind(T.Select(valid, weight, constant(math.nan)))  # a GPU cannot raise, but can show it

        loss, grad_scale = weight * (log_sum + T.bind(shift - tile.read("x", slot, column))), weight
        if smooths:
            share, (weights, distances) = _share(tile), state.partial[slot][2:]
            loss = (1 - args.smoothing) * loss + share * (weights * log_sum + distances)
            grad_scale = (1 - args.smoothing) * weight + share * weights
        results = (T.bind(loss), weight, shift, T.bind(grad_scale * totals.normaliser[slot]))
        return choose(target == args.ignore_index, (constant(0),) * 4, results)

    tile.store_rows("totals", row_totals)


def backward(tile: RowTile) -> None:
    """The gradient of the logits. The operand `factor` is that of each row's loss."""
    args, smooths, zero = tile.args, "smoothing" in tile.task.scalars, T.cast(0, tile.accumulator)

    def saved(slot: Expr) -> State:
        weight, shift, grad_scale = (tile.read("totals", slot, column) for column in (1, 2, 3))
        weight, target = weight * (1 - args.smoothing) if smooths else weight, tile.read("target", slot)
        counts = T.cast(target != args.ignore_index, "int32")
        return shift, grad_scale, weight, tile.read("factor", slot), target, counts

    def gradient(element: Element) -> Expr:
        shift, grad_scale, target_weight, factor, target, counts = rows[element.slot]
        ahead = T.bind(target - tile.start)
        on_target = element.column == T.cast(T.Select(ahead >> 31 == 0, ahead, T.int64(-1)), "int32")
        value = scaled_exp(element["x"] - shift, 1.0) * grad_scale - T.Select(on_target, target_weight, zero)
        if smooths:
            value -= share * _class_weight(tile, element)
        return T.Select(counts == 0, zero, T.bind(value * factor))

    rows, share = tile.map(saved), _share(tile) if smooths else None
    for _ in tile.output_pass():
        tile.store(gradient)


class _SmoothedSoftmax(OnlineSoftmax):
    """An online softmax with sum(w) and sum(w * (shift - x)), which stays accurate on large logits."""

    def __init__(self, tile: RowTile) -> None:
        super().__init__(tile)
        self._tile, self._pair = tile, Sum(tile.accumulator, 2)
        self._sums = tile.map(lambda _: self._pair.identity)

    @property
    def partial(self) -> States:
        return States(super().partial.buffers + self._sums.buffers)

    def update_max(self, scores: Scores, *, first: bool = False) -> Buffer:
        tile = self._tile
        earlier, factor = tile.map(self.partial.__getitem__), super().update_max(scores, first=first)
        if not first:
            tile.map(lambda slot: self._from_shift(earlier[slot], slot), self._sums)
        return factor

    def merge_parts(self, fold: FoldParts) -> Buffer:
        factor = super().merge_parts(fold)
        self._tile.map(fold(self._pair, self._from_shift).__getitem__, self._sums)
        return factor

    def _exp_diff(self, scores: RowTile) -> Buffer:  # type: ignore[override]
        """Takes all three sums in one pass, and keeps no exponentials."""

        def terms(element: Element) -> State:
            score, weight, slot = scores.value(element), _class_weight(scores, element), element.slot
            return self._weight(score, slot), weight, weight * (self.shift[slot] - score)

        sums = scores.fold(Sum(scores.accumulator, 3), terms)
        scores.include(self._pair, self._sums, lambda slot: sums[slot][1:])
        return sums.buffers[0]

    def _from_shift(self, part: State, slot: Expr) -> State:
        """A part's two sums, measured from the row's present shift."""
        maximum, _, weights, distances = part
        return weights, distances + weights * (self.shift[slot] - self._shift_for(maximum))


def _share(tile: RowTile) -> Expr:
    """Each class's share of the smoothing."""
    return T.bind(tile.args.smoothing / T.cast(tile.args.cols, tile.accumulator))


def _class_weight(tile: RowTile, element: Element) -> Expr:
    return element["weight"] if "weight" in tile.task.dtypes else T.cast(1, tile.accumulator)
