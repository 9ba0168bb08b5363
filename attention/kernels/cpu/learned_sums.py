"""Sums one tile's terms for the learned tensors, in a CPU task's own copy of `dcaptured`.

Lanes may share an element, so the additions to `dcaptured` cannot be vectorised. But where a load's element
is the same along a query or a diagonal, its terms are summed there, in vectors, and added once per tile.
"""

from typing import NamedTuple

import tilelang.language as T

from attention.kernels.common.hoisting import Patch, StagedMod
from attention.kernels.common.learning import CapturedGradients
from attention.kernels.common.scoring import ScoreIndex, Scoring
from attention.mods.stages import Stage
from attention.problem import SLOPES
from fused_softmax.runtime.language.tracing import Buffer, Expr, assign


class _Sums(NamedTuple):
    """For one load, a sum of terms and the element that it is for: one per query, or one per diagonal."""

    along: Stage
    lasts_a_tile: bool  # otherwise the elements change from key to key
    elements: Buffer
    terms: Buffer


class LearnedSums(CapturedGradients):
    """The caller loops over the `patch` key by key, and ends each key and then the tile."""

    def __init__(self, scoring: Scoring, patch: Patch, copy: Expr, queries: Expr) -> None:
        """Only the first `queries` of the patch's lanes hold one."""
        super().__init__(scoring.args, scoring.variant)
        self._patch = patch
        self._copy = copy
        self._counts = {Stage.QUERY: queries, Stage.DIAGONAL: queries + patch.keys - 1}
        self._at = patch.corner
        self._sums = {load: self._new_sums(_stage_of(scoring, load)) for load in self.loads}

    def at(self, score: ScoreIndex) -> "LearnedSums":
        """Says which score the next terms are from."""
        self._at = score
        return self

    def add(self, load: int, element: Expr, term: Expr) -> None:
        sums = self._sums[load]
        place = self._patch.place(sums.along, self._at)
        term = T.cast(term, "float64")
        assign(sums.elements[place], element)
        assign(sums.terms[place], sums.terms[place] + term if sums.lasts_a_tile else term)

    def end_key(self) -> None:
        for sums in self._sums.values():
            if not sums.lasts_a_tile:
                self._flush(sums)

    def end_tile(self) -> None:
        for sums in self._sums.values():
            if sums.lasts_a_tile:
                self._flush(sums)

    def _new_sums(self, stage: Stage) -> _Sums:
        along = Stage.DIAGONAL if stage is Stage.DIAGONAL else Stage.QUERY
        shape = (self._patch.size(along),)
        lasts_a_tile = stage not in (Stage.KEY, Stage.SCORE)
        sums = _Sums(along, lasts_a_tile, T.alloc_local(shape, "int32"), T.alloc_local(shape, "float64"))
        with T.serial(self._patch.count(along)) as place:
            assign(sums.terms[place], T.float64(0))
        return sums

    def _flush(self, sums: _Sums) -> None:
        with T.serial(self._counts[sums.along]) as place:
            total = self.args.dcaptured[self._copy, sums.elements[place]]
            assign(total, total + sums.terms[place])


def _stage_of(scoring: Scoring, load: int) -> Stage:
    if load == SLOPES:
        return Stage.TILE
    return StagedMod(scoring, scoring.variant.score_mod, scoring.variant.learned).stages[load]
