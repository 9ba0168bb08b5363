"""One task of a forward or decode kernel: a tile of queries against a range of keys."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from attention.effects import Effect
from attention.kernels.common.block_sparse import BlockList
from attention.kernels.common.ordering import first_tile, l2_swizzled, sequence_with_tile
from attention.kernels.common.scoring import ScoreIndex, Scoring, descale, settled_span
from attention.kernels.common.sequences import RowSet, Sequence, chosen_keys
from attention.kernels.variant import Variant
from attention.options import CU_SEQLENS_Q, MAX_SCORE, SINK, V_DESCALE
from fused_softmax.blocks import OnlineSoftmax, Span
from fused_softmax.blocks.online_softmax import Totals
from fused_softmax.blocks.scalars import all_of, maximum, minimum, quotient, remainder, tiles_in
from fused_softmax.blocks.scores import MINUS_INFINITY, Scores
from fused_softmax.runtime.language.tracing import Buffer, Expr, settled, when


@dataclass(frozen=True)
class QueryTile:
    """A tile of `count` queries that share a KV head. Row `i` is query `position(i)` of head `head(i)`."""

    scoring: Scoring
    kv_head: Expr
    count: Expr
    position: Callable[[Expr], Expr]
    head: Callable[[Expr], Expr]
    positions: Span  # contains every position(i)
    keys: Span
    block_list: BlockList | None = None
    split: Expr = 0  # in split-KV, which of the sequence's `splits` has `keys`
    splits: Expr = 1
    is_run: bool = False  # its rows are consecutive queries of one head

    @property
    def rows(self) -> RowSet:
        return RowSet(lambda i: (*self.scoring.queries.locate(self.position(i)), self.head(i)), self.count)

    def lse_index(self, row: Expr) -> tuple[Expr, Expr, Expr]:
        """Where a row's entry is in a tensor like the LSE."""
        slot, token, head = self.rows.index(row)
        return slot, head, token

    def key_rows(self, keys: Span) -> RowSet:
        """The rows of K and V at `keys`, without those that none of this tile's queries sees."""
        return self.scoring.keys.rows(keys, self.kv_head, seen=self.keys)

    def score_index(self, row: Expr, key: Expr) -> ScoreIndex:
        return ScoreIndex(self.head(row), self.position(row), key)

    @T.inline
    def score(self, products: Scores, keys: Span, step: Expr) -> None:
        """Turns Q K^T into S, in place."""
        scoring = self.scoring
        if scoring.modifies_scores:
            products.apply(lambda product, i, j: scoring.score(product, self.score_index(i, keys.start + j)))
        self.mask(products, keys, step)

    @T.inline
    def mask(self, products: Scores, keys: Span, step: Expr) -> None:
        """Applies `mask_mod`, and the causal or window mask if it cuts this tile."""
        scoring = self.scoring
        if scoring.needs_mask_mod(self.block_list, step):
            products.apply(
                lambda score, i, j: scoring.apply_mask_mod(score, self.score_index(i, keys.start + j))
            )
        with when(T.Not(scoring.mask.keeps_all(self.positions, keys))):
            products.keep_spans(self._visible_keys, keys.start)

    def apply_dropout(self, weights: Scores, keys: Span) -> None:
        """Zeroes the dropped elements of P. `finish` scales up the others."""

        def dropped(weight: Expr, row: Expr, column: Expr) -> Expr:
            keeps = self.scoring.dropout_keeps(self.score_index(row, keys.start + column))
            return T.Select(keeps, weight, 0.0)

        if self.scoring.variant.has_effect(Effect.DROPOUT):
            weights.apply(dropped)

    @T.inline
    def finish(self, state: OnlineSoftmax, out: Scores, pending: Buffer = None) -> Totals:
        """The softmax's epilogue: adds the sink, and normalises O in one pass with any `pending` rescale."""
        factors = out.row_values()
        for slot in out.each_slot():
            factors[slot] = self.scoring.dropout_scale * (1.0 if pending is None else pending[slot])
            if self.scoring.variant.has(V_DESCALE):
                kv_head = self.scoring.kv_head(self.head(out.row(slot)))
                factors[slot] *= descale(self.scoring.args, V_DESCALE, self.scoring.batch, kv_head)
        if self.scoring.variant.has(MAX_SCORE):  # of the keys alone, so before the sink joins them
            highest = out.row_values()
            for slot in out.each_slot():
                highest[slot] = state.max[slot] * state.scale
        if self.scoring.variant.has_effect(Effect.SINK):
            sinks = out.row_values()
            for slot in out.each_slot():
                sink = self.sink(out.row(slot))
                sinks[slot] = T.Select(self.split == 0, sink / state.scale, MINUS_INFINITY)
            shrink = state.include(sinks)
            for slot in out.each_slot():
                factors[slot] *= shrink[slot]
        totals = state.finish()
        if self.scoring.variant.has(MAX_SCORE):
            for slot in out.each_slot():  # the max passes over a NaN, which the sum does not
                highest[slot] = T.Select(totals.normaliser[slot] >= 0, highest[slot], totals.normaliser[slot])
            self.store_per_query(self.scoring.args.max_score, out, highest)
        for slot in out.each_slot():
            factors[slot] *= totals.normaliser[slot]
        out.scale_rows(factors)
        return totals

    @T.inline
    def store_lse(self, tile: Scores, state: OnlineSoftmax, totals: Totals) -> None:
        """Stores each query's LSE, and if there can be a backward pass, its shift and normaliser."""
        args = self.scoring.args
        for slot in tile.each_slot():
            if all_of(tile.leads_its_rows, tile.row(slot) < self.count):
                sequence, row, head = T.meta_var(self.rows.index(tile.row(slot)))
                args.lse[sequence, head, row] = totals.lse[slot]
                if hasattr(args, "shift"):
                    args.shift[sequence, head, row] = state.shift[slot]
                    args.normaliser[sequence, head, row] = totals.normaliser[slot]

    @T.inline
    def store_per_query(self, tensor: Buffer, tile: Scores, values: Buffer) -> None:
        """Stores row values to a tensor that is laid out like the LSE."""
        for slot in tile.each_slot():
            if all_of(tile.leads_its_rows, tile.row(slot) < self.count):
                tensor[self.lse_index(tile.row(slot))] = values[slot]

    def sink(self, row: Expr) -> Expr:
        """The score of a row's sink. A row past `count` has no query, and gets any value."""
        args = self.scoring.args
        if self.scoring.variant.has(SINK):
            return args.sink[self.head(minimum(row, maximum(self.count - 1, 0)))]
        return T.if_then_else(row < self.count, args.token_sink[self.lse_index(row)], 0.0)

    def _visible_keys(self, row: Expr) -> Span:
        query = self.position(row)
        return self.scoring.band.narrow(Span(query, query + 1), Span(0, self.scoring.keys.length))


def forward_tasks(args: Any, variant: Variant, size: int) -> Expr:
    """The number of tiles of `size` queries. A packed batch counts one more for each sequence, as a bound."""
    queries, heads = args.q.shape[1:3]
    if variant.has(CU_SEQLENS_Q):
        return heads * (quotient(queries, size) + args.batch)
    return heads * args.batch * tiles_in(queries, size)


def forward_tile(task: Expr, args: Any, variant: Variant, size: int) -> QueryTile:
    """The tile of one of the `forward_tasks`. It is empty if the task is one too many for its sequence."""
    queries, heads = args.q.shape[1:3]
    if variant.has(CU_SEQLENS_Q):
        head, number = l2_swizzled(task, heads, quotient(queries, size) + args.batch, args.l2_swizzle)
        batch = sequence_with_tile(args.cu_seqlens_q, queries, number, size)
        from_end = number - first_tile(args.cu_seqlens_q, queries, batch, size)
    else:
        entry, from_end = l2_swizzled(task, args.batch * heads, tiles_in(queries, size), args.l2_swizzle)
        batch = settled(quotient(entry, heads))
        head = settled(remainder(entry, heads))
    return query_tile(args, variant, size, batch, head, from_end)


def query_tile(args: Any, variant: Variant, size: int, batch: Expr, head: Expr, from_end: Expr) -> QueryTile:
    """The query tile `from_end` before a sequence's last. If causal, that puts the longest tasks first."""
    scoring = Scoring.of(args, variant, batch)
    length = scoring.queries.length
    kv_head = settled(scoring.kv_head(head))
    tile = tiles_in(length, size) - 1 - from_end
    is_left_to_decode = variant.has(CU_SEQLENS_Q) and length <= args.decoded
    start = settled(T.Select(all_of(from_end >= 0, tile >= 0, T.Not(is_left_to_decode)), tile * size, length))
    positions = Span(start, settled(minimum(start + size, length)))
    return run_of_queries(scoring, head, kv_head, positions, tile)


def run_of_queries(scoring: Scoring, head: Expr, kv_head: Expr, positions: Span, number: Expr) -> QueryTile:
    """The tile of one head's queries at `positions`, which has that `number` in any block mask's lists."""
    keys = settled_span(scoring.keys_seen_by(positions))
    block_list = BlockList.of(scoring.args, scoring.batch, head, number)
    return QueryTile(
        scoring=scoring.for_kv_head(kv_head),
        kv_head=kv_head,
        count=positions.stop - positions.start,
        position=lambda row: positions.start + row,
        head=lambda _: head,
        positions=positions,
        keys=keys,
        block_list=block_list,
        is_run=True,
    )


def tiles_per_group(args: Any, size: Expr) -> Expr:
    """How many tiles of `size` rows hold the heads that share a KV head."""
    return tiles_in(quotient(args.q.shape[2], args.k.shape[2]), size)


def sparse_tile(
    args: Any, variant: Variant, size: Expr, token: tuple[Expr, Expr], kv_head: Expr, number: Expr
) -> QueryTile:
    """One of the `tiles_per_group` of sparse attention, for the token at a (slot, row) of q.

    The token is a sequence of its own. The tile's rows are its heads, which all have the same keys.
    """
    sequence, keys = chosen_keys(args, variant, *token, kv_head)
    scoring = Scoring(args, variant, sequence, Sequence(*token, length=1), keys)
    group = settled(quotient(args.q.shape[2], args.k.shape[2]))
    first_head = settled(kv_head * group + number * size)
    return QueryTile(
        scoring=scoring.for_kv_head(kv_head),
        kv_head=kv_head,
        count=settled(minimum(group - number * size, size)),
        position=lambda _: 0,
        head=lambda row: settled(first_head + row),
        positions=Span(0, 1),
        keys=Span(0, keys.length),
    )
