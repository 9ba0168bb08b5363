"""Cross-entropy and its gradient. With class weights w and smoothing s, over C classes, a row's loss is

    -(1 - s) * w[target] * log p[target] - s / C * sum(w * log p).

The forward pass leaves four totals for each row: that loss, w[target], the softmax's shift, and the *pull*,
which is the factor of exp(x - shift) in the gradient. So the backward pass needs no probabilities.
"""

import math
from typing import Any

import tilelang.language as T

from fused_softmax.blocks.reducers import MaxAndSum
from fused_softmax.blocks.scalars import all_of
from fused_softmax.blocks.states import State, choose
from fused_softmax.rows.kernels.common.walk import Element, Operation, Row
from fused_softmax.rows.specs import RowKernel
from fused_softmax.runtime.tracing import Expr


class _Smoothed(MaxAndSum):
    """Adds sum(w) and sum(w * (shift - x)). Measuring from the shift keeps large logits accurate."""

    def __init__(self, dtype: str, weighted: bool) -> None:
        super().__init__(dtype)
        self.weighted = weighted

    @property
    def identity(self) -> State:
        return *super().identity, self.constant(0), self.constant(0)

    def terms(self, element: Any, value: Expr, shift: Expr) -> State:
        weight = element["weight"] if self.weighted else self.constant(1)
        return *super().terms(element, value, shift), weight, weight * (shift - value)

    def combine(self, a: State, b: State) -> State:
        maximum, total = super().combine(a, b)
        depths = [
            depth + weights * (self.shift(maximum) - self.shift(own)) for own, _, weights, depth in (a, b)
        ]
        return maximum, total, a[2] + b[2], depths[0] + depths[1]


class _Loss(Operation):
    def __init__(self, spec: RowKernel, args: Any) -> None:
        super().__init__(spec, args)
        self.pair = MaxAndSum(self.dtype)
        self.smooths, self.weighted = "smoothing" in self.task.scalars, "weight" in self.task.dtypes
        if self.smooths:
            self.share = T.bind(args.smoothing / T.cast(args.cols, self.dtype))  # of each class


class CrossEntropy(_Loss):
    def __init__(self, spec: RowKernel, args: Any) -> None:
        super().__init__(spec, args)
        self.reducer = _Smoothed(self.dtype, self.weighted) if self.smooths else self.pair

    def conclude(self, row: Row, state: State) -> State:
        constant, target = self.pair.constant, T.bind(row["target"])
        valid = all_of(target >= 0, target < self.args.cols)
        column = T.bind(T.Select(valid, target, T.int64(0)))
        weight = row.at("weight", column) if self.weighted else constant(1)
        weight = T.bind(T.Select(valid, weight, constant(math.nan)))  # a GPU cannot raise, but can show it
        shift, log_sum = T.bind(self.pair.shift(state[0])), T.bind(T.log(state[1]))

        loss, pull = weight * (log_sum + T.bind(shift - row.at("x", column))), weight
        if self.smooths:
            loss = (1 - self.args.smoothing) * loss + self.share * (state[2] * log_sum + state[3])
            pull = (1 - self.args.smoothing) * weight + self.share * state[2]
        results = (T.bind(loss), weight, shift, T.bind(pull / state[1]))
        row.store("totals", *choose(target == self.args.ignore_index, (constant(0),) * 4, results))
        return ()


class CrossEntropyBackward(_Loss):
    """`factor` is the gradient of each row's loss."""

    reducer = None

    def conclude(self, row: Row, state: State) -> State:
        weight, shift, pull = (row.at("totals", column) for column in (1, 2, 3))
        weight = weight * (1 - self.args.smoothing) if self.smooths else weight
        counts = T.cast(row["target"] != self.args.ignore_index, "int32")
        return shift, pull, weight, row["factor"], row["target"], counts

    def result(self, element: Element, totals: State) -> Expr:
        shift, pull, target_weight, factor, target, counts = totals
        zero = self.pair.constant(0)
        ahead = T.bind(target - element.start)
        on_target = element.column == T.cast(T.Select(ahead >> 31 == 0, ahead, T.int64(-1)), "int32")
        gradient = self.pair.weight(element["x"], shift) * pull - T.Select(on_target, target_weight, zero)
        if self.smooths:
            gradient -= self.share * element["weight"] if self.weighted else self.share
        return T.Select(counts == 0, zero, T.bind(gradient * factor))
