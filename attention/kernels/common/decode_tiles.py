"""One task of a decode kernel, with packed GQA and split-KV.

Its rows are the queries of all the heads that share a KV head, query by query. In a kernel that allows it, a
task takes several KV heads if all their rows fit one tile. ../split_kv.py decides how many splits there are.
In sparse attention no two queries have the same keys, so a tile has only one query.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import tilelang.language as T

from attention.kernels.common.merging import store_statistics
from attention.kernels.common.ordering import binary_search, scheduled
from attention.kernels.common.query_tiles import QueryTile, sparse_tile, tiles_per_group
from attention.kernels.common.scoring import Scoring, settled_span
from attention.kernels.common.sequences import RowSet
from attention.kernels.specs import AttentionSpec, Scheduled
from attention.options import CU_SEQLENS_Q
from fused_softmax.blocks import OnlineSoftmax, Span
from fused_softmax.blocks.online_softmax import Totals
from fused_softmax.blocks.scalars import maximum, minimum, quotient, remainder, tiles_in
from fused_softmax.blocks.scores import Scores
from fused_softmax.runtime.language.tracing import Buffer, Expr, settled


@dataclass(frozen=True)
class DecodeTask:
    tile: QueryTile
    kv_heads: Expr
    is_split: Expr
    parts: RowSet  # the tile's rows in `outs`

    @T.inline
    def store(
        self, out: Scores, state: OnlineSoftmax, totals: Totals, write: Callable[[Buffer, RowSet], None]
    ) -> None:
        """Stores the results, or a split's for the merge. `write` stores O to some rows of a tensor."""
        args = self.tile.scoring.args
        if self.is_split:
            write(args.outs, self.parts)
            store_statistics(args.lses, self.parts, out, state, totals)
        else:
            write(args.out, self.tile.rows)
            self.tile.store_lse(out, state, totals)


def decode_tasks(args: Any) -> Expr:
    """Returns the number of tasks. For a packed batch, `args.tasks` is only a bound."""
    return scheduled(args, args.batch).tasks_before if hasattr(args, "cu_seqlens_q") else args.tasks


def locate(args: Any, task: Expr) -> tuple[Expr, Expr]:
    """A task's sequence, or that one's row of the schedule, and its number among the sequence's tasks."""
    if not hasattr(args, "cu_seqlens_q"):
        each = quotient(args.tasks, args.batch)
        return settled(quotient(task, each)), settled(remainder(task, each))
    row = binary_search(task, lambda row: scheduled(args, row).tasks_before, args.batch)
    return row, settled(task - scheduled(args, row).tasks_before)


def decode_task(
    args: Any, spec: AttentionSpec, entry: Expr, number: Expr, *, several_kv_heads: bool = False
) -> DecodeTask:
    """Returns the task that `locate` has found. Only with `several_kv_heads` may it have more than one."""
    if spec.variant.is_sparse:
        return _sparse_task(args, spec, entry, number)
    if spec.variant.has(CU_SEQLENS_Q):
        own = Scheduled(*map(settled, scheduled(args, entry)))
    else:
        own = Scheduled(entry, 0, args.splits, entry * args.splits * args.q.shape[1], args.heads_per_task)
    scoring = Scoring.of(args, spec.variant, own.sequence)
    queries = scoring.queries.length
    kv_heads = own.heads if several_kv_heads else 1
    group = settled(quotient(args.q.shape[2], args.k.shape[2]))
    per_head = settled(queries * group)
    tiles = settled(tiles_in(per_head * kv_heads, spec.queries))
    head_sets = quotient(args.k.shape[2], kv_heads)

    rest = settled(quotient(number, tiles))
    kv_head = settled(remainder(rest, head_sets) * kv_heads)
    split = settled(quotient(rest, head_sets))
    first = settled((tiles - 1 - remainder(number, tiles)) * spec.queries)  # if causal, the longest first
    count = settled(minimum(per_head * kv_heads - first, spec.queries))
    positions = settled_span(Span(quotient(first, group), minimum(tiles_in(first + count, group), queries)))

    def position(i: Expr) -> Expr:  # settled, or TileLang spends minutes on these divisions
        row = remainder(first + i, per_head) if several_kv_heads else first + i
        return settled(quotient(row, group))

    def head(i: Expr) -> Expr:
        own_kv_head = kv_head + quotient(first + i, per_head) if several_kv_heads else kv_head
        return settled(own_kv_head * group + remainder(first + i, group))

    def part(i: Expr) -> tuple[Expr, ...]:  # only overlapping sequences would exceed the bound
        row = settled(minimum(own.first_part + split * queries + position(i), args.outs.shape[0] - 1))
        return row, head(i)

    keys = _keys_of_split(scoring, positions, split, own.splits, spec.keys)
    if not several_kv_heads:
        scoring = scoring.for_kv_head(kv_head)
    tile = QueryTile(scoring, kv_head, count, position, head, positions, keys, split=split, splits=own.splits)
    return DecodeTask(tile, kv_heads, own.splits > 1, RowSet(part, count))


def _sparse_task(args: Any, spec: AttentionSpec, slot: Expr, number: Expr) -> DecodeTask:
    """Neighbouring tasks have the same KV head, and the same query or the next, so they share the cache."""
    queries = args.q.shape[1]
    kv_heads = args.k.shape[2]
    tiles = settled(tiles_per_group(args, spec.queries))
    rest = settled(quotient(number, tiles))
    row = settled(remainder(rest, queries))
    rest = settled(quotient(rest, queries))
    kv_head = settled(remainder(rest, kv_heads))
    split = settled(quotient(rest, kv_heads))

    tile = sparse_tile(args, spec.variant, spec.queries, (slot, row), kv_head, remainder(number, tiles))
    keys = _keys_of_split(tile.scoring, tile.positions, split, args.splits, spec.keys)
    parts = RowSet(
        lambda i: (settled((slot * args.splits + split) * queries + row), tile.head(i)), tile.count
    )
    return DecodeTask(replace(tile, keys=keys, split=split, splits=args.splits), 1, args.splits > 1, parts)


def _keys_of_split(scoring: Scoring, positions: Span, split: Expr, splits: Expr, size: int) -> Span:
    """The splits divide what the whole sequence sees, so a query's bits do not depend on its tile."""
    tiles = settled_span(scoring.seen_keys().tiles(size))
    share = settled(tiles_in(tiles.stop - tiles.start, splits))
    start, stop = ((tiles.start + n * share) * size for n in (split, split + 1))
    visible = settled_span(scoring.keys_seen_by(positions))
    return settled_span(Span(maximum(start, visible.start), minimum(stop, visible.stop)))
