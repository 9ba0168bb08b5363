"""Online softmaxes that take further sums over a row in the same pass."""

from abc import ABC, abstractmethod

import tilelang.language as T

from fused_softmax.blocks.online_softmax import OnlineSoftmax
from fused_softmax.blocks.reducers import Element, FoldParts, Sum
from fused_softmax.blocks.scores import Scores
from fused_softmax.blocks.states import State, States
from fused_softmax.rows.kernels.common.row_tile import RowTile
from fused_softmax.rows.kernels.common.softmax import compute_scores, score_of
from fused_softmax.rows.operations.losses import TEACHER, WEIGHT
from fused_softmax.runtime.language.tracing import Buffer, Expr


class SoftmaxWithSums(OnlineSoftmax, ABC):
    """An online softmax with further sums. For accuracy, they are of distances from the shift."""

    def __init__(self, tile: RowTile, count: int) -> None:
        super().__init__(tile)
        self._tile = tile
        self._adder = Sum(tile.accumulator, count)
        self.sums = tile.map(lambda _: self._adder.identity)

    @abstractmethod
    def _terms(self, element: Element, distance: Expr, weight: Expr) -> State:
        """An element's part in each sum. `distance` is the shift minus its score, and `weight` exp(-that)."""

    @abstractmethod
    def _from_shift(self, part: State, slot: Expr) -> State:
        """The sums of a `partial`, measured from the row's present shift."""

    @property
    def partial(self) -> States:
        return States(super().partial.buffers + self.sums.buffers)

    def update_max(self, scores: Scores, *, first: bool = False) -> Buffer:
        earlier = self._tile.map(self.partial.__getitem__)
        factor = self._update_shifts(scores, first)
        if not first:
            self._tile.map(lambda slot: self._from_shift(earlier[slot], slot), self.sums)
        return factor

    def merge_parts(self, fold: FoldParts) -> Buffer:
        factor = super().merge_parts(fold)
        self._tile.map(fold(self._adder, self._from_shift).__getitem__, self.sums)
        return factor

    def _update_shifts(self, scores: Scores, first: bool) -> Buffer:
        return super().update_max(scores, first=first)

    def _exp_diff(self, scores: RowTile) -> Buffer:  # type: ignore[override]
        """Takes all the sums in one pass, and keeps no exponentials."""

        def terms(element: Element) -> State:
            score = T.bind(scores.value(element))
            weight = T.bind(self._weight(score, element.slot))
            return weight, *self._terms(element, self.shift[element.slot] - score, weight)

        sums = scores.fold(Sum(scores.accumulator, 1 + self._adder.terms), terms)
        scores.include(self._adder, self.sums, lambda slot: sums[slot][1:])
        return sums.buffers[0]

    def _rise(self, maximum: Expr, slot: Expr) -> Expr:
        """How far the shift has moved since the row's maximum was `maximum`."""
        return T.bind(self.shift[slot] - self._shift_for(maximum))


class SmoothedSoftmax(SoftmaxWithSums):
    """An online softmax with label smoothing's sum(w) and sum(w * distance)."""

    def __init__(self, tile: RowTile) -> None:
        super().__init__(tile, 2)

    def _terms(self, element: Element, distance: Expr, weight: Expr) -> State:
        own = class_weight(self._tile, element)
        return own, own * distance

    def _from_shift(self, part: State, slot: Expr) -> State:
        maximum, _, weights, distances = part
        return weights, distances + weights * self._rise(maximum, slot)


class EntropySoftmax(SoftmaxWithSums):
    """An online softmax with sum(weight * distance). The entropy is its mean, plus the log of the sum."""

    def __init__(self, tile: RowTile) -> None:
        super().__init__(tile, 1)

    def _terms(self, element: Element, distance: Expr, weight: Expr) -> State:
        return (weighted(weight, distance),)

    def _from_shift(self, part: State, slot: Expr) -> State:
        maximum, total, distances = part
        return (weighted(self._weight(maximum, slot), distances + total * self._rise(maximum, slot)),)


class TeacherSoftmax(SoftmaxWithSums):
    """The softmax of the operand `teacher`, with sum(weight * (the model's distance - its own)).

    It steps `model`, the softmax of `x`, along with itself.
    """

    def __init__(self, tile: RowTile) -> None:
        super().__init__(tile, 1)
        self.model = OnlineSoftmax(tile)

    @property
    def partial(self) -> States:
        return States(super().partial.buffers + self.model.partial.buffers)

    def merge_parts(self, fold: FoldParts) -> Buffer:
        own = len(super().partial.buffers)  # in a part's state, the model's values follow
        self.model.merge_parts(lambda reducer, term: fold(reducer, lambda part, slot: term(part[own:], slot)))
        return super().merge_parts(fold)

    def _update_shifts(self, scores: Scores, first: bool) -> Buffer:
        self.model.update(scores, first=first)
        compute_scores(self._tile, TEACHER)
        return super()._update_shifts(scores, first)

    def _terms(self, element: Element, distance: Expr, weight: Expr) -> State:
        models = T.bind(self.model.shift[element.slot] - score_of(self._tile, element["x"]).value)
        return (weighted(weight, models - T.bind(distance)),)

    def _from_shift(self, part: State, slot: Expr) -> State:
        maximum, total, excess, model_maximum, _ = part
        rise = T.bind(self.model.shift[slot] - self._shift_for(model_maximum)) - self._rise(maximum, slot)
        return (weighted(self._weight(maximum, slot), excess + total * rise),)


def weighted(weight: Expr, value: Expr) -> Expr:
    """Returns `weight * value`, in which a weight of 0 cancels even an infinite value, as in 0 * log(0)."""
    weight = T.bind(weight)
    return T.Select(weight == 0, T.cast(0, weight.dtype), T.bind(weight * value))


def class_weight(tile: RowTile, element: Element) -> Expr:
    return element[WEIGHT.name] if tile.task.has(WEIGHT) else T.cast(1, tile.accumulator)
