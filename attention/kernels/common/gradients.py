"""What the backward programs share: the gradient of one score, and which task computes which."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from attention.kernels.common.scoring import ScoreIndex, Scoring
from attention.kernels.specs import Variant
from fused_softmax.blocks import Span
from fused_softmax.blocks.scalars import all_of, minimum, quotient, remainder, tiles_in
from fused_softmax.blocks.scores import MINUS_INFINITY, scaled_exp
from fused_softmax.runtime.tracing import Buffer, Expr, settled

Add = Callable[[Buffer, tuple[Expr, ...], Expr], None]  # (tensor, index, value)


@dataclass(frozen=True)
class QueryTotals:
    """The LSE is in two parts, since one float cannot hold both a large shift and log(sum)."""

    shift: Expr
    normaliser: Expr
    delta: Expr  # out . dout - dlse

    @classmethod
    def at(cls, packed: Buffer, *query: Expr) -> "QueryTotals":
        """On a GPU, a query's totals lie side by side."""
        return cls(*(packed[(*query, kind)] for kind in range(3)))


@T.macro
def recompute(scoring: Scoring, at: ScoreIndex, product: Expr, totals: QueryTotals) -> tuple[Expr, Expr]:
    """From q . k (-inf outside the band): the probability, and what dropout multiplies it by."""
    score = scoring.score(product, at)
    in_band = product != MINUS_INFINITY if scoring.variant.scales_first or scoring.variant.has_mods else True
    if scoring.variant.has_mods:  # past the last query, they may give anything
        in_band = T.And(in_band, totals.normaliser != 0)
    difference = T.Select(in_band, score - totals.shift, MINUS_INFINITY)
    # A huge score may round differently than it did in the forward pass, and must not overflow.
    power = scaled_exp(T.Select(difference > 0, 0.0, difference), scoring.softmax_scale)
    return power * totals.normaliser, T.Select(scoring.survives(at), scoring.dropout_scale, 0.0)


@T.macro
def backpropagate(
    scoring: Scoring, at: ScoreIndex, product: Expr, dweight: Expr, totals: QueryTotals, add: Add
) -> Any:
    """From q . k and dout . v: the weight, and the scaled product's gradient."""
    probability, dropout = recompute(scoring, at, product, totals)
    dscore = probability * (dweight * dropout - totals.delta)
    if scoring.variant.has("dmask"):
        _record(scoring, at, scoring.args.dmask, dscore, add)
    if scoring.variant.has("probabilities"):
        signed = T.Select(dropout > 0, probability, -probability)
        _record(scoring, at, scoring.args.probabilities, signed, add)
    dproduct = dscore * scoring.slope(product, at)
    if scoring.variant.has_mods:  # where there is no weight, the slope need not be finite
        dproduct = T.Select(probability == 0, 0.0, dproduct)
    return probability * dropout, dproduct


@T.macro
def _record(scoring: Scoring, at: ScoreIndex, tensor: Buffer, value: Expr, add: Add) -> None:
    """Indices wrap around, which sums over a broadcast dimension."""
    index = T.meta_var(tuple(map(remainder, (scoring.batch, at.head, at.query, at.key), tensor.shape)))
    if all_of(at.query < scoring.queries.length, at.key < scoring.keys.length):
        add(tensor, index, value)


@dataclass(frozen=True)
class Worker:
    """Takes every `batch_workers`th sequence, every `head_workers`th key head, and every `splits`th tile.

    Each count of workers is 1 or the whole dimension. planning.py picks them so that, where the order of a
    sum matters, no two workers add to one element.
    """

    args: Any
    variant: Variant
    split: Expr
    first_batch: Expr
    first_head: Expr

    @staticmethod
    def count(args: Any) -> Expr:
        return args.batch_workers * args.head_workers * args.splits

    @classmethod
    def numbered(cls, task: Expr, args: Any, variant: Variant) -> "Worker":
        split, rest = settled(remainder(task, args.splits)), quotient(task, args.splits)
        return cls(
            args, variant, split, quotient(rest, args.head_workers), remainder(rest, args.head_workers)
        )

    @property
    def group(self) -> Expr:
        """How many query heads share a key head."""
        return quotient(self.args.q.shape[2], self.args.k.shape[2])

    @property
    def units(self) -> Expr:
        return quotient(self.args.batch, self.args.batch_workers) * self._heads if self._shares_sums else 1

    def unit(self, number: Expr) -> tuple[Scoring, Expr]:
        """A sequence and a key head."""
        batch, head = self.first_batch, self.first_head
        if self._shares_sums:
            batch, head = batch + quotient(number, self._heads), head + remainder(number, self._heads)
        return Scoring.of(self.args, self.variant, settled(batch)), settled(head)

    def turns(self, length: Expr, size: int) -> Expr:
        return quotient(tiles_in(length, size) + self.args.splits - 1 - self.split, self.args.splits)

    def tile(self, turn: Expr, length: Expr, size: int) -> Span:
        start = settled((turn * self.args.splits + self.split) * size)
        return Span(start, settled(minimum(start + size, length)))

    @property
    def _shares_sums(self) -> bool:
        """Only a mask's gradient can be common to several sequences or key heads."""
        return self.variant.has("dmask")

    @property
    def _heads(self) -> Expr:
        return quotient(self.args.k.shape[2], self.args.head_workers)
