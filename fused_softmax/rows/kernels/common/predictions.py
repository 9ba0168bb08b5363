"""Finds each row's most probable class, in the pass that takes its softmax."""

from collections.abc import Callable

import tilelang.language as T

from fused_softmax.blocks.online_softmax import OnlineSoftmax
from fused_softmax.blocks.reducers import Element, FoldParts, Position
from fused_softmax.blocks.scores import Scores
from fused_softmax.blocks.states import State, States
from fused_softmax.rows.kernels.common.row_tile import RowTile
from fused_softmax.rows.operations.descriptors import X
from fused_softmax.rows.operations.losses import (
    CLASSES,
    CLASSES_PER_GROUP,
    FIRST_CLASS_INDEX,
    LOGIT_SCALE,
    PredictionTotals,
)
from fused_softmax.runtime.language.tracing import Buffer, Expr


class Predictor:
    """Steps `softmax` along, and keeps each row's argmax beside it. The two share one merge.

    It compares the logits, signed as the scale is. The scores have the same order, but a scale or a softcap
    rounds some of them together, and each back end's `tanh` rounds others.
    """

    def __init__(self, tile: RowTile, softmax: OnlineSoftmax) -> None:
        self._tile = tile
        self._softmax = softmax
        self._position = Position(tile.accumulator, sign=1)
        self._best = tile.map(lambda _: self._position.identity)
        scale = tile.scalar(LOGIT_SCALE)
        self._sign = None if scale is None else T.bind(_sign_of(scale))

    @property
    def partial(self) -> States:
        return States(self._softmax.partial.buffers + self._best.buffers)

    def update(self, scores: Scores, *, first: bool = False) -> Buffer:
        of_tile = self._position.summarise(self._tile, self._signed_logit)
        self._tile.include(self._position, self._best, of_tile.__getitem__)
        return self._softmax.update(scores, first=first)

    def merge_parts(self, fold: FoldParts) -> Buffer:
        size = len(self._softmax.partial.buffers)  # in a part's state, the argmax follows
        self._tile.map(fold(self._position, lambda part, _: part[size:]).__getitem__, self._best)

        def of_softmax(term: Callable[[State, Expr], State]) -> Callable[[State, Expr], State]:
            return lambda part, slot: term(part[:size], slot)

        return self._softmax.merge_parts(lambda reducer, term: fold(reducer, of_softmax(term)))

    def totals(self, slot: Expr) -> State:
        """Returns a row's `PredictionTotals`, in the numbering of all classes."""
        tile = self._tile
        logit, column = self._best[slot]
        predicted = T.cast(column, "int64")
        if tile.task.has(CLASSES):
            predicted += tile.read(CLASSES, slot, FIRST_CLASS_INDEX)
        predicted = T.bind(predicted)
        group = T.cast(predicted // CLASSES_PER_GROUP, tile.accumulator)
        ordinal = T.cast(predicted % CLASSES_PER_GROUP + 1, tile.accumulator)
        return PredictionTotals(logit, T.bind(group), T.bind(ordinal))

    def _signed_logit(self, element: Element) -> Expr:
        logit = element[X.name]
        return logit if self._sign is None else T.bind(logit * self._sign)


def _sign_of(value: Expr) -> Expr:
    return T.cast(value > 0, value.dtype) - T.cast(value < 0, value.dtype)
