"""A persistent thread block: its warp roles, its tile scheduler, and its producers' pipelines."""

from typing import Any, TypeVar

import tilelang.language as T

from attention.kernels.common.sequences import RowSet, Sequence
from attention.kernels.common.signature import Parameters, integers
from attention.kernels.gpu.signature import ON_GPU
from attention.kernels.sm90.specs import SWIZZLE_ROWS, HopperSpec, PersistentGrid, SwizzledShape
from fused_softmax.blocks import Span, Tile
from fused_softmax.blocks.lanes import WARPGROUP, lane
from fused_softmax.blocks.scalars import all_of, minimum
from fused_softmax.blocks.sm90 import TilePipeline, WarpRoles
from fused_softmax.blocks.sm90.copies import load_box
from fused_softmax.blocks.sm90.scheduler import TileScheduler
from fused_softmax.blocks.sm90.widening import WIDENING_WARPS, StoredPipeline, WideningRoles
from fused_softmax.runtime.language.tracing import Expr, assign, rolled, settled, variable

AnyPipeline = TypeVar("AnyPipeline", bound=TilePipeline)
_LOADERS = 3  # producer warps. The fourth runs the scheduler


def persistent_parameters() -> Parameters:
    """The parameters that all of Hopper's kernels begin with."""
    return ON_GPU.schedule() | integers(*PersistentGrid._fields)


class Block:
    """What all of Hopper's kernels have: warp roles, a tile scheduler, and a pipeline per loaded tile."""

    def __init__(self, spec: HopperSpec, args: Any, producer_registers: int | None = None) -> None:
        self.spec = spec
        self.args = args
        self.dtype = spec.variant.dtype
        widens = bool(spec.variant.float8)
        kind = WideningRoles if widens else WarpRoles
        self.roles = kind(spec.threads // WARPGROUP, producer_registers=producer_registers)
        readers = min(len(spec.loaded_tiles), _LOADERS)  # the producer warps that get each task
        if widens:
            readers += WIDENING_WARPS
        self.scheduler = TileScheduler(self.roles, readers)
        self.pipelines = {
            name: self._pipeline(shape, StoredPipeline if widens and name != "q" else TilePipeline)
            for name, shape in spec.loaded_tiles.items()
        }

    def _pipeline(self, shape: SwizzledShape, kind: type[AnyPipeline]) -> AnyPipeline:
        return kind(
            self.roles, shape.rows, shape.cols, self.dtype, stages=shape.stages, swizzle=shape.swizzle
        )


class Loader:
    """A producer warp's loads of the tensor `name`, from dense, packed, paged or gathered rows.

    TMA fills with zeros only past the tensor's end, so a tile with rows that may hold a NaN is gathered by
    cp.async. Those are the keys that no query sees and, if `is_ragged`, the rows after a sequence.
    """

    def __init__(self, block: Block, name: str, is_ragged: bool) -> None:
        self._args = block.args
        self._tensor = getattr(block.args, name)
        self._pipeline = block.pipelines[name]
        self._is_ragged = is_ragged
        # Only sparse attention gathers in every step, and its producers have the registers for a whole tile.
        self._gather = self._pipeline.gather_ahead if block.spec.variant.is_sparse else self._pipeline.load
        self.step = variable(0)

    @T.inline
    def load(
        self, sequence: Sequence, start: Expr, head: Expr, extra_bytes: int = 0, seen: Span | None = None
    ) -> None:
        """Loads the tile from position `start` on, with zeros outside the positions that are `seen`.

        The stage also waits for the caller's `extra_bytes`.
        """
        rows = sequence.rows(Span(start, start + self._pipeline.tile.rows), head, seen)
        if self._tma_may_load(sequence, rows, seen):
            if sequence.is_contiguous:
                self._pipeline.load(self.step, self._from(*rows.index(0)), extra_bytes)
            else:
                self._load_boxes(rows, head, extra_bytes)
            assign(self.step, self.step + 1)
        else:
            self.gather(rows, extra_bytes)

    def gather(self, rows: RowSet, extra_bytes: int = 0) -> None:
        self._gather(self.step, rows.of(self._tensor), extra_bytes)
        assign(self.step, self.step + 1)

    def _tma_may_load(self, sequence: Sequence, rows: RowSet, seen: Span | None) -> Expr:
        if sequence.chosen is not None and sequence.chosen.has_single_keys:
            return False
        has_boxes = sequence.is_contiguous or self._args.box_rows % SWIZZLE_ROWS == 0
        return all_of(self._is_whole(sequence, rows, seen), has_boxes)

    def _is_whole(self, sequence: Sequence, rows: RowSet, seen: Span | None) -> Expr:
        """Whether every row of the tile either is wanted or lies past the tensor's end."""
        is_full = rows.count == self._pipeline.tile.rows
        if seen is None:
            return is_full if self._is_ragged else True
        if self._is_ragged:
            return all_of(rows.first <= 0, is_full)
        return all_of(rows.first <= 0, T.Or(is_full, seen.stop == sequence.length))

    def _load_boxes(self, rows: RowSet, head: Expr, extra_bytes: int) -> None:
        """Each lane looks up where one box is, before the wait for the stage."""
        tile = self._pipeline[self.step]
        box = self._args.box_rows
        own = [settled(index) for index in rows.index(settled(minimum(lane() * box, tile.rows - 1)))[:2]]
        self._pipeline.expect(self.step, extra_bytes)
        with rolled(T.truncdiv(tile.rows, box)) as number:
            source = self._from(*(settled(T.shfl_sync(index, number)) for index in own), head)
            load_box(tile, number * box, box, source, self._pipeline.full(self.step))

    def _from(self, *first_row: Expr) -> Tile:
        return Tile(self._tensor, (*first_row, 0), axes=(1, 3))
