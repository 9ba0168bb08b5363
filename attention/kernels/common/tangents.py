"""Shared by the JVP and HVP kernels: the forward's and the backward's steps, carrying a tangent.

A prime marks a tangent. With S' the tangent of the scores, and D dropout's factors:

    JVP   LSE' = rowsum(P * S')             O'  = (D * P * S') V + (D * P) V' - LSE' * O
    HVP   P'   = P * (S' - LSE')            dS' = P' * (D * dP - delta) + P * (D * dP' - delta')
          dQ'  = dS' K + dS K'              dK' = dS'^T Q + dS^T Q'              dV' = (D * P')^T dO

The HVP is the backward's tangent while dO stays fixed. That is a Hessian-vector product, and since a Hessian
is symmetric, it also serves as the backward's gradient.
"""

import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import tilelang.language as T

from attention.effects import Effect
from attention.kernels.common.gradients import Add, QueryTotals, recompute, record
from attention.kernels.common.learning import CapturedGradients
from attention.kernels.common.query_tiles import QueryTile
from attention.kernels.common.scoring import ScoreIndex, Scoring
from attention.options import DMASK, SINK_TANGENT
from fused_softmax.blocks import OnlineSoftmax, Span
from fused_softmax.blocks.online_softmax import Totals
from fused_softmax.blocks.scores import Scores
from fused_softmax.blocks.states import States
from fused_softmax.formulas.dual import Dual
from fused_softmax.runtime.language.tracing import Buffer, Expr, settled

Tile = Any  # a `Fragment` or the CPU's `Columns`, which both have `apply_with` and `fold_own`


class DualTile(NamedTuple):
    """A tile and its tangent, in the same layout."""

    value: Tile
    tangent: Tile


class DualSoftmax(OnlineSoftmax):
    """An online softmax that also sums P * S', for the JVP."""

    def __init__(self, scores: Scores, scale: Expr = 1.0) -> None:
        super().__init__(scores, scale)
        self._tangent_sum = scores.row_values(0.0)

    @property
    def partial(self) -> States:
        return States((*super().partial.buffers, self._tangent_sum))

    def step(self, tile: QueryTile, products: DualTile, keys: Span, number: Expr) -> None:
        """Turns Q K^T and its tangent into D * P and D * P * S', in place. `rescale` must follow."""

        def score_tangent(tangent: Expr, product: Expr, row: Expr, column: Expr) -> Expr:
            at = tile.score_index(row, keys.start + column)
            return tile.scoring.score_tangent(Dual(product, tangent), at)

        products.tangent.apply_with(products.value, score_tangent)
        tile.score(products.value, keys, number)
        self._rescale_tangent_sum(self.update(products.value))
        products.tangent.apply_with(products.value, lambda tangent, weight, *_: _weighted(weight, tangent))
        products.tangent.fold_own(self._tangent_sum, operator.add)
        for weights in products:
            tile.apply_dropout(weights, keys)

    def include(self, extras: Buffer) -> Buffer:
        factor = super().include(extras)
        self._rescale_tangent_sum(factor)
        return factor

    def finish_dual(self, tile: QueryTile, out: DualTile) -> Totals:
        """The epilogue: completes O and O', and stores LSE'."""
        totals = tile.finish(self, out.value)
        if tile.scoring.variant.has_effect(Effect.SINK):
            self.rescale(out.tangent)
        self._rows.sum_shares(self._tangent_sum)
        factors, lse_tangent = out.value.row_values(), out.value.row_values()
        with out.value.each_slot() as slot:
            row = out.value.row(slot)
            normaliser = totals.normaliser[slot]
            T.buffer_store(factors, normaliser * tile.scoring.dropout_scale, [slot])
            total = self._tangent_sum[slot] + self._sink_term(tile, row, slot)
            T.buffer_store(lse_tangent, total * normaliser, [slot])
        tile.store_per_query(tile.scoring.args.lse_tangent, out.value, lse_tangent)
        out.tangent.scale_rows(factors)
        out.tangent.apply_with(out.value, lambda own, o, _, __, mean: own - mean * o, lse_tangent)
        return totals

    def _sink_term(self, tile: QueryTile, row: Expr, slot: Expr) -> Expr:
        if not tile.scoring.variant.has(SINK_TANGENT):
            return 0.0
        tangent = T.if_then_else(row < tile.count, tile.scoring.args.sink_tangent[tile.lse_index(row)], 0.0)
        return self._weight(tile.sink(row) / self.scale, slot) * tangent

    def _rescale_tangent_sum(self, factor: Buffer) -> None:
        with self._rows.each_slot() as slot:
            T.buffer_store(self._tangent_sum, self._tangent_sum[slot] * factor[slot], [slot])


@dataclass(frozen=True)
class DualTotals(QueryTotals):
    """What the HVP reads of each query. The fields are named as the kernel's tensors are."""

    lse_tangent: Expr
    delta_tangent: Expr  # rowsum(O' * dO)


class ScoreTangents(NamedTuple):
    """One score's entries in the left operands of the HVP's last products."""

    p_tangent: Expr  # after dropout
    ds: Expr  # the gradient of q . k
    ds_tangent: Expr


def backpropagate_dual(
    scoring: Scoring,
    at: ScoreIndex,
    product: Dual,
    dp: Dual,
    totals: DualTotals,
    add: Add,
    captured: CapturedGradients,
) -> ScoreTangents:
    """`backpropagate` on dual numbers. It records the tangents of the learned tensors' gradients."""
    weight, dropout = map(settled, recompute(scoring, at, product.value, totals))
    centred_tangent = scoring.score_tangent(product, at) - totals.lse_tangent
    probability = Dual(weight, settled(_weighted(weight, centred_tangent)))
    dscore = probability * (dp * dropout - Dual(totals.delta, totals.delta_tangent))
    if scoring.variant.has(DMASK):
        record(scoring, at, scoring.args.dmask, dscore.tangent, add)
    slope, load_slopes = scoring.dual_slopes(product, at)
    for load, (element, load_slope) in load_slopes.items():
        captured.add(load, element, _unless_masked(weight, (dscore * load_slope).tangent))
    dproduct = dscore * slope * scoring.args.scale
    return ScoreTangents(
        p_tangent=settled(probability.tangent * dropout),
        ds=settled(_unless_masked(weight, dproduct.value)),
        ds_tangent=settled(_unless_masked(weight, dproduct.tangent)),
    )


def _weighted(weight: Expr, tangent: Expr) -> Expr:
    return _unless_masked(weight, weight * tangent)


def _unless_masked(weight: Expr, term: Expr) -> Expr:
    """Where P is 0, a score's derivatives may be infinite or NaN."""
    return T.Select(weight == 0, 0.0, term)
