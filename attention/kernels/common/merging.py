"""Split-KV: how a decode kernel stores a split's statistics, and how a merge takes them in."""

from typing import Any

import tilelang.language as T

from fused_softmax.blocks import OnlineSoftmax
from fused_softmax.blocks.online_softmax import Totals
from fused_softmax.blocks.scalars import all_of
from fused_softmax.blocks.scores import MINUS_INFINITY, Scores
from fused_softmax.runtime.tracing import Buffer, Expr, settled


@T.macro
def store_split(
    args: Any, out: Scores, state: OnlineSoftmax, totals: Totals, entry: Expr, first: Expr
) -> None:
    """Stores the LSE, or for a merge the maximum and the sum: beside a large score, an LSE loses the sum."""
    for slot in out.each_slot():
        row = first + out.row(slot)
        if all_of(out.leads_its_rows, row < args.lses.shape[2]):
            is_empty, is_merged = T.meta_var((totals.normaliser[slot] == 0, args.lses.shape[0] > 1))
            highest = T.Select(is_empty, MINUS_INFINITY, state.shift[slot] * state.scale)
            args.lses[0, entry, row] = T.Select(is_merged, highest, totals.lse[slot])
            if is_merged:
                args.lses[1, entry, row] = T.Select(is_empty, 0.0, 1 / totals.normaliser[slot])


def load_split(lses: Buffer, *index: Expr) -> tuple[Expr, Expr]:
    """The maximum and the sum. A part that has only an LSE counts as one key with that score."""
    last = lses.shape[0] - 1
    return settled(lses[(0, *index)]), settled(T.Select(last > 0, lses[(last, *index)], 1.0))


class Merger(OnlineSoftmax):
    """The online softmax of one row, over parts of it."""

    @T.inline
    def take(self, highest: Expr, total: Expr) -> Buffer:
        """A step. Returns the weight of the part's normalised result, as row values."""
        weight = self._rows.row_values(highest)
        self._raise_max(weight)
        weight[0] = self._weight(highest, 0) * total
        self._sum[0] += weight[0]
        return weight
