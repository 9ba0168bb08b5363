"""Reads the table that common/survey.py writes. The CPU's loops skip by it directly, and need no lists."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import tilelang.language as T

from attention.kernels.common.scoring import Scoring, settled_span
from attention.kernels.common.survey import first_row
from attention.options import TILE_KINDS
from attention.problem import CELL_KEYS, CELL_QUERIES, EMPTY, FULL, PARTIAL
from fused_softmax.blocks import Span
from fused_softmax.blocks.scalars import maximum, minimum
from fused_softmax.runtime.language.tracing import Buffer, Expr, assign, settled, variable, when


@dataclass(frozen=True)
class TileKinds:
    """The rows of `tile_kinds` that some queries of one head have."""

    table: Buffer
    plane: tuple[Expr, Expr]
    rows: Span

    @classmethod
    def of(cls, scoring: Scoring, head: Expr, queries: Span) -> "TileKinds | None":
        """Returns None if the kernel has no survey."""
        if not scoring.variant.has(TILE_KINDS):
            return None
        table = scoring.args.tile_kinds
        plane = minimum(scoring.batch, table.shape[0] - 1), minimum(head, table.shape[1] - 1)
        first = first_row(scoring.args, scoring.variant, scoring.batch)
        cells = queries.tiles(CELL_QUERIES)
        rows = settled_span(Span(first + cells.start, first + cells.stop))
        return cls(table, (settled(plane[0]), settled(plane[1])), rows)

    def trimmed(self, keys: Span) -> Span:
        """Returns `keys` without the empty cells at either end. If all are empty, so is the result."""
        start, stop = variable(keys.stop), variable(keys.start)
        with self._each_cell(keys) as (first_key, kind), when(kind != EMPTY):
            assign(start, minimum(start, first_key))
            assign(stop, maximum(stop, first_key + CELL_KEYS))
        stop = settled(maximum(minimum(stop, keys.stop), keys.start))
        return Span(settled(minimum(maximum(start, keys.start), stop)), stop)

    def may_mask(self, keys: Span) -> Expr:
        """Whether any cell of `keys` is not full."""
        least = variable(FULL)
        with self._each_cell(keys) as (_, kind):
            assign(least, minimum(least, kind))
        return least != FULL

    @contextmanager
    def _each_cell(self, keys: Span) -> Iterator[tuple[Expr, Expr]]:
        """A loop that gives each cell's first key and kind. A cell beyond the table counts as partial."""
        columns = settled_span(keys.tiles(CELL_KEYS))
        with (
            T.serial(self.rows.start, self.rows.stop) as row,
            T.serial(columns.start, columns.stop) as column,
        ):
            entry = T.cast(self.table[(*self.plane, row, column)], "int32")
            yield column * CELL_KEYS, settled(T.if_then_else(column < self.table.shape[3], entry, PARTIAL))
