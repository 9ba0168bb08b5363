"""Shared by the backward kernels: P and dS for one score, and the division of tiles among workers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from attention.kernels.common.learning import CapturedGradients
from attention.kernels.common.query_tiles import QueryTile, run_of_queries, sparse_tile, tiles_per_group
from attention.kernels.common.scoring import ScoreIndex, Scoring
from attention.kernels.variant import Variant
from attention.options import DMASK, DWEIGHTS, PROBABILITIES
from fused_softmax.blocks import Span
from fused_softmax.blocks.scalars import all_of, minimum, quotient, remainder, tiles_in
from fused_softmax.blocks.scores import MINUS_INFINITY, scaled_exp
from fused_softmax.runtime.language.tracing import Buffer, Expr, settled

Add = Callable[[Buffer, tuple[Expr, ...], Expr], None]  # (tensor, index, value)


@dataclass(frozen=True)
class QueryTotals:
    """One query's softmax statistics. The LSE is in two parts, as a large shift would swamp log(sum)."""

    shift: Expr
    normaliser: Expr
    delta: Expr  # rowsum(O * dO) - dLSE


@T.macro
def recompute(scoring: Scoring, at: ScoreIndex, product: Expr, totals: QueryTotals) -> tuple[Expr, Expr]:
    """Returns P and its dropout factor. `product` is q . k, or -inf outside the causal or window mask."""
    score = scoring.score(product, at)
    in_band = product != MINUS_INFINITY if scoring.variant.scales_first or scoring.variant.has_mods else True
    if scoring.variant.has_mods:  # past the last query, a mod may return anything
        in_band = T.And(in_band, totals.normaliser != 0)
    difference = T.Select(in_band, score - totals.shift, MINUS_INFINITY)
    # A huge score may round differently than it did in the forward pass, and must not overflow.
    power = scaled_exp(T.Select(difference > 0, 0.0, difference), scoring.softmax_scale)
    return power * totals.normaliser, T.Select(scoring.dropout_keeps(at), scoring.dropout_scale, 0.0)


@T.macro
def backpropagate(
    scoring: Scoring,
    at: ScoreIndex,
    product: Expr,
    dp: Expr,
    totals: QueryTotals,
    add: Add,
    captured: CapturedGradients,
) -> Any:
    """From q . k and dP = dO . v, returns P after dropout, and dS, the gradient of scale * q . k."""
    probability, dropout = recompute(scoring, at, product, totals)
    dweight = dp + scoring.dweight(at, probability * dropout) if scoring.variant.has(DWEIGHTS) else dp
    dscore = probability * (dweight * dropout - totals.delta)
    if scoring.variant.has(DMASK):
        record(scoring, at, scoring.args.dmask, dscore, add)
    if scoring.variant.has(PROBABILITIES):
        signed = T.Select(dropout > 0, probability, -probability)
        record(scoring, at, scoring.args.probabilities, signed, add)
    slope, load_slopes = T.meta_var(scoring.slopes(product, at))
    for load, (element, load_slope) in list(load_slopes.items()):
        captured.add(load, element, T.Select(probability == 0, 0.0, dscore * load_slope))
    dproduct = dscore * slope
    if scoring.variant.has_mods:  # where P is 0, a mod's derivative may be infinite or NaN
        dproduct = T.Select(probability == 0, 0.0, dproduct)
    return probability * dropout, dproduct


@T.macro
def record(scoring: Scoring, at: ScoreIndex, tensor: Buffer, value: Expr, add: Add) -> None:
    """Adds `value` to a score's element of `tensor`."""
    if scoring.write_record is not None:
        scoring.write_record(at, value)
    elif all_of(at.query < scoring.queries.length, at.key < scoring.keys.length):
        add(tensor, record_index(scoring, at, tensor), value)


def record_index(scoring: Scoring, at: ScoreIndex, tensor: Buffer) -> tuple[Expr, ...]:
    """A score's element of a record. Indices wrap, which sums over a broadcast dimension."""
    return tuple(map(remainder, (scoring.batch, at.head, at.query, at.key), tensor.shape))


@dataclass(frozen=True)
class Worker:
    """One task of a backward kernel: every `splits`th tile of one or more (sequence, KV head) pairs.

    `batch_workers` take the sequences in turn, and `head_workers` is 1 or all the KV heads. The planner picks
    them so that, in a deterministic backward, no two workers add to the same element.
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
        split = settled(remainder(task, args.splits))
        pair = quotient(task, args.splits)
        first_batch = quotient(pair, args.head_workers)
        first_head = remainder(pair, args.head_workers)
        return cls(args, variant, split, first_batch, first_head)

    @property
    def group(self) -> Expr:
        """The GQA group size: how many query heads share a KV head."""
        return quotient(self.args.q.shape[2], self.args.k.shape[2])

    @property
    def units(self) -> Expr:
        """How many (sequence, KV head) pairs this worker has."""
        if not self._shares_sums:
            return 1
        return tiles_in(self.args.batch - self.first_batch, self.args.batch_workers) * self._heads

    def unit(self, number: Expr) -> tuple[Scoring, Expr]:
        """The sequence and the KV head of this worker's `number`th pair."""
        batch = self.first_batch
        head = self.first_head
        if self._shares_sums:
            batch += quotient(number, self._heads) * self.args.batch_workers
            head += remainder(number, self._heads)
        return Scoring.of(self.args, self.variant, settled(batch)), settled(head)

    def tile_count(self, length: Expr, size: int) -> Expr:
        """How many of the tiles that cover `length` are this worker's."""
        return quotient(tiles_in(length, size) + self.args.splits - 1 - self.split, self.args.splits)

    def tile(self, iteration: Expr, length: Expr, size: int) -> Span:
        start = settled((iteration * self.args.splits + self.split) * size)
        return Span(start, settled(minimum(start + size, length)))

    @contextmanager
    def each_run(self, size: Expr) -> Iterator[QueryTile]:
        """Where the outer loop is over queries: a loop over this worker's runs of up to `size` rows."""
        if self.variant.is_sparse:
            with T.serial(self.sparse_tile_count(size)) as number:
                yield self.sparse_tile(number, size)
            return
        with T.serial(settled(self.units)) as unit:
            scoring, kv_head = self.unit(unit)
            length = scoring.queries.length
            # Given these formulas as a loop's bounds, TileLang's simplifier would take half a minute.
            group, runs = settled(self.group), settled(self.tile_count(length, size))
            with T.serial(group) as member, T.serial(runs) as iteration:
                queries = self.tile(iteration, length, size)
                head = settled(kv_head * group + member)
                yield run_of_queries(scoring, head, kv_head, queries, quotient(queries.start, size))

    def sparse_tile_count(self, size: Expr) -> Expr:
        """In sparse attention a worker has every `splits`th token of a slot, in tiles of `size` heads."""
        return self.tile_count(self.args.q.shape[1], 1) * tiles_per_group(self.args, size)

    def sparse_tile(self, number: Expr, size: Expr) -> QueryTile:
        args = self.args
        tiles = settled(tiles_per_group(args, size))
        token = settled(self.first_batch), self.tile(quotient(number, tiles), args.q.shape[1], 1).start
        return sparse_tile(
            args, self.variant, size, token, settled(self.first_head), remainder(number, tiles)
        )

    @property
    def _shares_sums(self) -> bool:
        """Whether several sequences or KV heads may add to one element. Only these gradients can."""
        return self.variant.has(DMASK) or bool(self.variant.learned)

    @property
    def _heads(self) -> Expr:
        return quotient(self.args.k.shape[2], self.args.head_workers)
