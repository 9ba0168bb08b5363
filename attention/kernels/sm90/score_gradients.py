"""The backward's passes over a tile of scores, whose columns are queries with totals in shared memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tilelang.language as T

from attention.kernels.common.gradients import QueryTotals, backpropagate
from attention.kernels.common.scoring import ScoreIndex
from attention.kernels.sm80.key_tiles import KeyTile, Step, add_atomically
from attention.kernels.sm90.workspace import GROUP, PER_LANE, is_marked
from fused_softmax.blocks.lanes import WARP
from fused_softmax.blocks.scalars import any_of, minimum
from fused_softmax.blocks.sm90.roles import lane
from fused_softmax.blocks.sm90.shared import load_shared
from fused_softmax.blocks.sm90.softmax import offset_exp
from fused_softmax.blocks.sm90.wgmma import Accumulator
from fused_softmax.runtime.inline_ptx import Registers
from fused_softmax.runtime.tracing import Expr, settled, when


class ScoreGradients:
    """Turns `scores` from q . k into weights, and `dweights` from dout . v into the products' gradients.

    That is `backpropagate`, or where the totals have an offset, `recompute` and then `differentiate`.
    """

    def __init__(
        self, tile: KeyTile, step: Step, totals: Expr, scores: Accumulator, dweights: Accumulator
    ) -> None:
        self._tile, self._step, self._totals = tile, step, totals
        self._scores, self._dweights, self._scoring = scores, dweights, tile.scoring

    def recompute(self) -> None:
        scores, scoring = self._scores, self._scoring
        if scoring.changes_products:
            scores.apply(lambda product, *at: scoring.score(product, self._place(at)))
        self._tile.mask(scores, self._step)
        self._shift_huge_scores()
        with self._each_register("offset") as (register, offset):
            scores[register] = offset_exp(scores[register], scoring.softmax_scale, offset)

    def differentiate(self) -> None:
        with self._each_register("delta") as (register, delta):
            self._dweights[register] = self._scores[register] * (self._dweights[register] - delta)

    def backpropagate(self) -> None:
        scores, dweights = self._scores, self._dweights
        self._tile.mask(scores, self._step)
        with (
            scores.each_part(dweights) as (count, passed),
            self._each_register("shift", "normaliser", "delta", part=(count, passed)) as (r, *totals),
        ):
            at = self._place(scores.position(r)).moved(passed, 0)
            results = backpropagate(
                self._scoring, at, scores[r], dweights[r], QueryTotals(*totals), add_atomically
            )
            scores[r], dweights[r] = map(settled, results)

    def _shift_huge_scores(self) -> None:
        """Rare, so it may be slow."""
        scores, queries, count = self._scores, self._scoring.queries, self._tile.spec.queries // WARP
        offsets = T.alloc_local((count,), "uint32")
        load_shared(self._totals + lane() * 4 * count, Registers(offsets, count, access="="))
        any_marked = T.any_sync(is_marked(any_of(*(offsets[i] for i in range(count))))) != 0
        with when(any_marked), self._each_register("offset") as (register, offset):
            at = self._place(scores.position(register))
            slot, row = queries.locate(minimum(at.query, queries.length - 1))
            difference = settled(scores[register] - self._scoring.args.shift[slot, at.head, row])
            # A huge score may round differently than it did in the forward pass, and must not overflow.
            shifted = T.Select(difference > 0, 0.0, difference)
            scores[register] = T.Select(is_marked(offset), shifted, scores[register])

    @contextmanager
    def _each_register(
        self, *planes: str, part: tuple[int, Expr] | None = None
    ) -> Iterator[tuple[Expr, ...]]:
        """With its query's value in each of `planes`."""
        spec: Any = self._tile.spec
        count, passed = part or (self._scores.layout.registers, 0)
        pairs, first = T.alloc_local((2 * len(planes),), "float32"), self._scores.position(0)[1] + passed
        with T.unroll(count // PER_LANE) as group:
            for number, plane in enumerate(planes):
                column = spec.totals.index(plane) * spec.queries + group * GROUP + first
                load_shared(self._totals + 4 * column, Registers(pairs, 2, 2 * number, "="))
            with T.unroll(PER_LANE) as i:
                yield group * PER_LANE + i, *(pairs[2 * number + i % 2] for number in range(len(planes)))

    def _place(self, position: tuple[Expr, ...]) -> ScoreIndex:
        return self._step.place(self._tile.keys, position)
