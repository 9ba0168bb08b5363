"""What a producer warp does: fills a pipeline's stage from dense, packed or paged rows."""

from typing import Any

import tilelang.language as T

from attention.kernels.common.sequences import RowSet, Sequence
from attention.kernels.specs import SWIZZLE_ROWS
from fused_softmax.blocks import Span
from fused_softmax.blocks.scalars import all_of, minimum
from fused_softmax.blocks.sm90.copies import RowAddress, gather_rows, load_box
from fused_softmax.blocks.sm90.pipelines import TilePipeline
from fused_softmax.blocks.sm90.roles import lane
from fused_softmax.runtime.inline_ptx import global_address
from fused_softmax.runtime.tracing import Buffer, Expr, assign, rolled, settled, variable


def row_address(tensor: Buffer, rows: RowSet) -> RowAddress:
    return lambda row: global_address(tensor, *rows.index(row), 0)


class Loader:
    """Loads by TMA where it can. `is_ragged` says that the rows after a sequence must not be loaded.

    They may hold a NaN, and TMA fills with zeros only past the tensor's end. So a last tile is gathered.
    """

    def __init__(self, args: Any, name: str, pipeline: TilePipeline, is_ragged: bool) -> None:
        self._args, self._tensor = args, getattr(args, name)
        self._pipeline, self._is_ragged = pipeline, is_ragged
        self.step = variable(0)

    @T.inline
    def load(self, sequence: Sequence, start: Expr, head: Expr, more_bytes: int = 0) -> None:
        """The tile from position `start` on. The stage also awaits the caller's `more_bytes`."""
        pipeline, size = self._pipeline, self._pipeline.tile.rows
        rows = sequence.rows(Span(start, start + size), head)
        is_whole = T.meta_var(not self._is_ragged or rows.count == size)
        if all_of(is_whole, sequence.pages is None or self._args.box_rows % SWIZZLE_ROWS == 0):
            if sequence.pages is None:
                corner = T.meta_var(rows.index(0))
                self._expect(more_bytes)
                load_box(pipeline[self.step], 0, size, self._tensor, corner, pipeline.full(self.step))
            else:
                self._load_pages(rows, head, more_bytes)
            self._advance()
        else:
            self.gather(rows, more_bytes)

    def gather(self, rows: RowSet, more_bytes: int = 0) -> None:
        pipeline, columns = self._pipeline, int(self._tensor.shape[-1])
        pipeline.acquire(self.step)
        gather_rows(pipeline[self.step], row_address(self._tensor, rows), settled(rows.count), columns)
        pipeline.commit(self.step, more_bytes)
        self._advance()

    def _load_pages(self, rows: RowSet, head: Expr, more_bytes: int) -> None:
        """Each lane looks up one box's page, before the wait for the stage."""
        tile, box = self._pipeline[self.step], self._args.box_rows
        own = [settled(index) for index in rows.index(settled(minimum(lane() * box, tile.rows - 1)))[:2]]
        self._expect(more_bytes)
        with rolled(T.truncdiv(tile.rows, box)) as number:
            corner = (*(settled(T.shfl_sync(index, number)) for index in own), head)
            load_box(tile, number * box, box, self._tensor, corner, self._pipeline.full(self.step))

    def _expect(self, more_bytes: int) -> None:
        self._pipeline.acquire(self.step)
        self._pipeline.commit(self.step, self._pipeline.tile.bytes + more_bytes)
        T.evaluate(T.sync_warp())

    def _advance(self) -> None:
        assign(self.step, self.step + 1)
