"""Split-KV: how a decode kernel stores a split's statistics, and how a merge finds and takes in the parts.

A sequence's parts are a run of rows in `outs`: split by split, and in a split query by query.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from attention.kernels.common.ordering import scheduled
from attention.kernels.common.sequences import Index, RowSet
from attention.kernels.specs import MergeSpec, Scheduled
from fused_softmax.blocks import OnlineSoftmax
from fused_softmax.blocks.online_softmax import Totals
from fused_softmax.blocks.scalars import all_of, minimum, quotient, remainder, tiles_in
from fused_softmax.blocks.scores import MINUS_INFINITY, Scores
from fused_softmax.runtime.language.tracing import Buffer, Expr, settled


@T.macro
def store_statistics(lses: Buffer, parts: RowSet, out: Scores, state: OnlineSoftmax, totals: Totals) -> None:
    """Stores the maximum and the sum: beside a large score, an LSE would lose the sum."""
    for slot in out.each_slot():
        if all_of(out.leads_its_rows, out.row(slot) < parts.count):
            row, head = T.meta_var(parts.index(out.row(slot)))
            is_empty = T.meta_var(totals.normaliser[slot] == 0)
            lses[0, row, head] = T.Select(is_empty, MINUS_INFINITY, state.shift[slot] * state.scale)
            lses[1, row, head] = T.Select(is_empty, 0.0, 1 / totals.normaliser[slot])


@dataclass(frozen=True)
class MergedQuery:
    """One query of a merge: where its `parts` are, and where its result goes."""

    parts: Expr
    source: Callable[[Expr], Index]  # from a part's number to its (part, batch, query) in `outs`
    target: Index  # the (slot, row) in `out`


@contextmanager
def each_merged_query(args: Any, spec: MergeSpec, task: Expr) -> Iterator[MergedQuery]:
    """A loop over the queries of one of `batch * query_workers` tasks."""
    entry = settled(quotient(task, args.query_workers))
    worker = settled(remainder(task, args.query_workers))
    if not spec.packed:
        yield MergedQuery(args.outs.shape[0], lambda part: (part, entry, worker), (entry, worker))
        return
    own = Scheduled(*map(settled, scheduled(args, entry)))
    count = settled(T.Select(own.splits > 1, tiles_in(own.queries - worker, args.query_workers), 0))
    with T.serial(count) as step:
        query = settled(worker + step * args.query_workers)
        last = args.outs.shape[2] - 1

        def source(part: Expr) -> Index:
            return 0, 0, settled(minimum(own.first_part + part * own.queries + query, last))

        yield MergedQuery(own.splits, source, (0, own.first_query + query))


def load_split(lses: Buffer, source: Index, head: Expr) -> tuple[Expr, Expr]:
    """Returns a part's max and sum. A part that has only an LSE counts as one key with that score."""
    last = lses.shape[0] - 1
    index = (*source[:2], head, source[2])
    return settled(lses[(0, *index)]), settled(T.Select(last > 0, lses[(last, *index)], 1.0))


class Merger(OnlineSoftmax):
    """The online softmax of one row, over parts of it."""

    @T.inline
    def take(self, highest: Expr, total: Expr) -> Buffer:
        """Takes in a part with that max and sum. Returns the weight of its result, as row values."""
        weight = self._rows.row_values(highest)
        self._raise_max(weight)
        weight[0] = self._weight(highest, 0) * total
        self._sum[0] += weight[0]
        return weight
