"""Finds a tile that fits a GPU's registers and shared memory.

Widths fall into a few classes, with one kernel for each, so that a new width seldom compiles anything.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from fused_softmax.rows.operations.descriptors import Holds, X
from fused_softmax.rows.operations.softmax import CAUSAL
from fused_softmax.rows.plan.geometry import Geometry
from fused_softmax.rows.plan.tiling import Strategy, Tiling, tiles_in
from fused_softmax.rows.specs import CudaRows, EndTest, Layout, Phase, Task, TileShape
from fused_softmax.runtime.targets import Gpu

ENOUGH_BLOCKS = 256  # two per SM of an H100

_WARP = 32
_REGISTER_BYTES = 4
_USUAL_THREADS = 128  # in a block of several rows
_SHARING_THREADS = 256  # two such blocks fit an SM, so that one loads while the other reduces
_MAX_THREADS = 512  # per block; so many fill an SM at 128 registers each
_MAX_ELEMENT_REGISTERS = 64  # per thread: half of those 128
_BLOCKS_PER_SM = 4  # which share its shared memory
_CROWDED_ELEMENTS = 48  # per thread; past this, ptxas takes so many registers that an SM holds a block fewer
_MAX_ELEMENTS_ACROSS = 32  # per thread, where vectors lie across the rows
_MAX_STREAMED_COLS = 4096  # per tile, where no pass reads the row again

# The threads that may share a row.
_LANES = {
    Strategy.THREAD: (1,),
    Strategy.WARP: (2, 4, 8, 16, _WARP),
    Strategy.BLOCK: (64, 96, 128, 160, 192, 256, 320, 384, _MAX_THREADS),
}
_ANY_LANES = sum(_LANES.values(), ())

# A row of one of the exact widths gets a tile of its own. Any other is rounded up to a class.
_EXACT_WIDTHS = sorted(factor * 2**power for factor in (2, 3, 5) for power in range(5, 15))
_WIDTH_CLASSES = sorted((4, 8, 16, 32, *(2**power for power in range(7, 16)), 6144, 10240, 12288, 14336))
_STREAMED_WIDTHS = [2**power for power in range(14, 2, -1)]


class Preference(NamedTuple):
    """A tuning candidate's departures from the usual tile."""

    elements_per_thread: int | None = None
    max_cols: int | None = None  # per block


class Vectors(NamedTuple):
    """How a kernel loads and stores."""

    width: int  # in elements
    aligned: tuple[str, ...]  # the operands that move in vectors
    unaligned_ends: bool  # rows begin or end inside a vector


@dataclass(frozen=True)
class TileSearch:
    """Goes through the tiles of a strategy, best first, until one fits the budgets."""

    task: Task
    geometry: Geometry
    gpu: Gpu
    prefers: Preference
    across: bool
    layout: Layout
    vectors: Vectors

    @property
    def lanes_take_turns(self) -> bool:
        """Whether neighbouring lanes hold neighbouring vectors of one row."""
        return self.layout is Layout.COALESCED and not self.across

    def best(self, strategy: Strategy | None) -> Tiling[CudaRows]:
        """Returns the best tiling in which one block takes all of a row, or of a split's part."""
        tile = next(filter(self._fits_registers, self._tiles(strategy)), None)
        if tile is None:  # a fused function can have so many inputs that every tile spills
            tile = min(self._tiles(strategy), key=lambda tile: tile.elements_per_thread)
        streams = self.geometry.cols > tile.cols
        kernel = CudaRows(
            task=self.task,
            across=self.across,
            streams=streams,
            phase=Phase.WHOLE,
            tile=tile,
            layout=self.layout,
            vector=self.vectors.width,
            aligned=self.vectors.aligned,
            bounds=self._end_test(tile),
            unaligned_ends=self.vectors.unaligned_ends,
            flat=self._is_flat,
            resident=1 if streams else self._resident_blocks(tile),
        )
        return Tiling(self._strategy_of(tile), kernel, tile.rows, tile.cols)

    def clustered(self) -> Tiling[CudaRows] | None:
        """Returns equal shares of the row for the fewest blocks that suit them, or else that hold them."""
        cols = self.geometry.cols
        tilings = []
        for blocks in (2**power for power in range(1, self.gpu.cluster.bit_length())):
            share = tiles_in(cols, blocks * self.vectors.width) * self.vectors.width
            one_block = replace(self, geometry=replace(self.geometry, cols=share)).best(Strategy.BLOCK)
            if share <= one_block.cols and one_block.rows == 1:
                bounds = one_block.kernel.bounds if share * blocks == cols else EndTest.EVERY_TILE
                kernel = replace(one_block.kernel, cluster=blocks, bounds=bounds)
                tilings.append(replace(one_block, kernel=kernel, cluster=blocks, part_cols=share))
        return max(tilings, key=self.suits_a_block, default=None)

    def suits_a_block(self, tiling: Tiling[CudaRows]) -> bool:
        """Returns whether a tile holds its row and, unless a width is preferred, two blocks fit an SM."""
        leaves_room = tiling.kernel.tile.threads <= _SHARING_THREADS
        return not tiling.kernel.streams and (leaves_room or self.prefers.max_cols is not None)

    def _end_test(self, tile: TileShape) -> EndTest:
        if self.vectors.unaligned_ends:
            return EndTest.EVERY_TILE
        if self.geometry.cols % tile.cols == 0:
            return EndTest.NONE
        return EndTest.LAST_TILE if self.geometry.cols > tile.cols else EndTest.EVERY_TILE

    def _strategy_of(self, tile: TileShape) -> Strategy:
        if tile.lanes == 1:
            return Strategy.THREAD
        span = tile.threads if self.across else tile.lanes  # across, a row's lanes are spread over the block
        return Strategy.WARP if span <= _WARP else Strategy.BLOCK

    def _resident_blocks(self, tile: TileShape) -> int:
        """Returns the blocks per SM to keep registers for, or 1 to leave that to ptxas."""
        is_16_bit = self.task.dtypes[X.name].endswith("float16")
        if not (self._is_lean and is_16_bit and tile.elements_per_thread > _CROWDED_ELEMENTS):
            return 1
        holds = self.task.operation.holds
        if holds is Holds.INPUTS:
            return _MAX_THREADS // tile.threads
        # Three blocks leave 80 registers per thread, with which any other kernel would spill.
        is_simplest = holds is Holds.EXPONENTIALS and self._is_flat and not self.vectors.unaligned_ends
        is_full = tile.threads == _SHARING_THREADS and tile.elements_per_thread == _MAX_ELEMENT_REGISTERS
        return 3 if is_simplest and is_full and self.gpu.arch == "sm_90a" else 1

    @functools.cached_property
    def _is_lean(self) -> bool:
        """Whether a held row is nearly all that needs registers: no options, one dtype, and only vectors."""
        task = self.task
        if not task.rereads or task.options or task.has_optional_operands:
            return False
        return len(set(task.operand_dtypes)) == 1 and len(self.vectors.aligned) == len(task.operands)

    @property
    def _is_flat(self) -> bool:
        """Whether rows have one axis. Never where the batch size would decide it, and so recompile."""
        broadcasts = self.task.has(CAUSAL) or any(operand.broadcasts for operand in self.task.operands)
        return self.geometry.all_rows == self.geometry.rows and not (self.across or broadcasts)

    def _tiles(self, strategy: Strategy | None) -> Iterator[TileShape]:
        tiles = self._tiles_across(strategy) if self.across else self._tiles_along(strategy)
        return filter(self._fits_shared_memory, tiles)

    def _fits_registers(self, tile: TileShape) -> bool:
        registers = tile.elements_per_thread * self._values_per_element * self._registers_per_value
        if self._holds_pairs:
            registers //= 2
        return registers <= _MAX_ELEMENT_REGISTERS

    def _fits_shared_memory(self, tile: TileShape) -> bool:
        states = tile.rows * (tile.lanes - 1 if self.across else tile.lanes // _WARP)
        size = states * self.task.state_size * self._registers_per_value * _REGISTER_BYTES
        return size <= self.gpu.shared_bytes // _BLOCKS_PER_SM

    @property
    def _registers_per_value(self) -> int:
        return 2 if self.task.accumulator == "float64" else 1

    @property
    def _values_per_element(self) -> int:
        """The inputs, any temporaries, and a scan's running result."""
        inputs = len(self.task.inputs) + self.task.operation.temporaries
        return inputs + 1 if self.task.operation.scans else inputs

    @property
    def _holds_pairs(self) -> bool:
        """Whether the inputs stay as they were loaded, with two bfloat16 values per register."""
        task = self.task
        if task.operation.holds is not Holds.INPUTS:
            return False
        return all(task.dtypes[name] == "bfloat16" and name in self.vectors.aligned for name in task.inputs)

    def _tiles_along(self, strategy: Strategy | None) -> Iterator[TileShape]:
        """Yields tiles whose vectors lie along the rows. Of one width, the nearest to `wanted` leads."""
        lane_counts = _LANES[strategy] if strategy in _LANES else _ANY_LANES
        rows_per_thread = 2 if self.layout is Layout.SPLIT_ROWS else 1
        min_lanes = (
            2 * self.vectors.width if self.vectors.unaligned_ends else 1
        )  # one per element of the ends
        for cols in self._widths(strategy):
            wanted = self.prefers.elements_per_thread or self._usual_elements(cols)
            for lanes in sorted(lane_counts, key=lambda lanes: abs(math.log(cols / lanes / wanted))):
                if cols % (lanes * self.vectors.width) == 0 and lanes >= min_lanes:
                    threads = _USUAL_THREADS if _USUAL_THREADS % lanes == 0 else lanes
                    yield TileShape(threads // lanes * rows_per_thread, cols, threads, lanes)

    def _usual_elements(self, cols: int) -> int:
        """Returns the elements per thread for a tile. Where it holds its row, they are all loads in flight.

        The count grows with the width, so that few lanes share a row. It never falls below two vectors.
        """
        two_vectors = max(2 * self.vectors.width, 8)
        if self._is_lean and self.geometry.cols <= cols:
            if cols <= 32:
                return two_vectors
            if cols <= 128:
                return 16
            return 32 if cols <= 1024 else _MAX_ELEMENT_REGISTERS
        if cols <= 64:
            return two_vectors
        return 32 if cols > 512 and self.task.rereads else 16

    def _widths(self, strategy: Strategy | None) -> Iterator[int]:
        """Yields tile widths: the row's own, then the class that holds it, then narrower, streaming ones."""
        width = self.geometry.cols
        splits = strategy is Strategy.SPLIT
        if self.task.rereads and not splits:
            max_cols = self.prefers.max_cols or _WIDTH_CLASSES[-1]
        else:
            max_cols = _MAX_STREAMED_COLS
        if width <= max_cols and not splits:
            if width in _EXACT_WIDTHS:
                yield width
            yield next(cols for cols in _WIDTH_CLASSES if cols >= width)
        for cols in _STREAMED_WIDTHS:
            if cols < width and cols <= max_cols:
                nearby = (exact for exact in reversed(_EXACT_WIDTHS) if cols / 2 < exact <= cols)
                yield from (exact for exact in nearby if width % exact == 0)
                yield cols
        yield from _WIDTH_CLASSES  # a forced strategy may have more lanes than the row has use for

    def _tiles_across(self, strategy: Strategy | None) -> Iterator[TileShape]:
        """Yields tiles where neighbouring threads hold neighbouring rows, and each a few adjacent columns."""
        width = self.vectors.width
        for threads, side_by_side in self._blocks_across(strategy or self._strategy_across()):
            lanes = threads // side_by_side
            for cols_per_thread in (16, 8, 4, 2):
                if cols_per_thread * width <= _MAX_ELEMENTS_ACROSS:
                    yield TileShape(side_by_side * width, lanes * cols_per_thread, threads, lanes)

    def _strategy_across(self) -> Strategy:
        """Returns THREAD where there are rows enough, or so few columns that sharing them gains nothing."""
        geometry = self.geometry
        fills_the_gpu = geometry.all_rows >= ENOUGH_BLOCKS * _MAX_THREADS * self.vectors.width
        if geometry.rows >= _USUAL_THREADS and (fills_the_gpu or geometry.cols <= 8):
            return Strategy.THREAD
        return Strategy.WARP if geometry.cols <= _WARP else Strategy.BLOCK

    def _blocks_across(self, strategy: Strategy) -> list[tuple[int, int]]:
        """Returns pairs of a block's threads and how many of them hold different rows, best first."""
        if strategy is Strategy.THREAD:
            return [(_USUAL_THREADS, _USUAL_THREADS)]
        vectors = tiles_in(self.geometry.rows, self.vectors.width)
        side_by_side = next((count for count in (2, 8) if count >= vectors), _WARP)
        if strategy is Strategy.WARP:
            return [(_WARP, min(side_by_side, 8))]  # so that at least four lanes share a row
        return [(threads, side_by_side) for threads in (_SHARING_THREADS, _USUAL_THREADS, 2 * _WARP)]
