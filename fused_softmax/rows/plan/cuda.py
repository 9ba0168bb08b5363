"""Tiles that fit a GPU's registers and shared memory. Widths fall into a few classes, one kernel for each."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fused_softmax.rows.plan.common import Forced, Tiling, tiles_in
from fused_softmax.rows.plan.geometry import Geometry, Placement
from fused_softmax.rows.specs import CudaRows, Task, TileShape
from fused_softmax.runtime.targets import VECTOR_BYTES, Gpu

_WARP = 32
_SECTOR_BYTES = 32
_REGISTERS = 64  # for a thread's elements: half of what it has in a block of 512
_BLOCKS_PER_PROCESSOR = 4  # which share its shared memory
_ENOUGH_BLOCKS = 256  # two for each processor of an H100
_NARROWEST_UNALIGNED = 129  # its tile has a lane for each element of two vectors
_SHARING_THREADS = 256  # two such blocks fit a processor, so that one loads while the other reduces
_LANES = {"thread": (1,), "warp": (2, 4, 8, 16, 32), "block": (64, 96, 128, 160, 192, 256, 320, 384, 512)}
_WIDTH_CLASSES = sorted((4, 8, 16, 32, *(2**power for power in range(7, 16)), 6144, 10240, 12288, 14336))
_EXACT_WIDTHS = sorted(factor * 2**power for factor in (2, 3, 5) for power in range(5, 15))


class _Preference(NamedTuple):
    elements: int = 0  # for a thread; 0 follows the width
    widest: int = 0  # of a block's tiles; 0 follows the budgets


# The tuner's candidates. Tables store these names.
PREFERENCES = {
    "usual": _Preference(),
    **{f"{count} to a thread": _Preference(elements=count) for count in (16, 32, 64)},
    **{f"{cols} to a block": _Preference(widest=cols) for cols in (8192, 16384, 32768)},
}


def case_name(op: str, dtype: str, cols: int) -> str:
    return f"{op}, {dtype}, up to {2 ** (cols - 1).bit_length()} columns"


def choose(
    task: Task, geometry: Geometry, forced: Forced, gpu: Gpu, placements: Sequence[Placement]
) -> Tiling:
    if task.scans and forced.layout == "coalesced":
        raise ValueError(
            "layout 'coalesced' gives lanes alternate columns, which a scan cannot use: leave it out"
        )
    across = geometry.interleaved and not forced.layout
    layout = forced.layout or ("coalesced" if across else _layout_along(task, geometry, placements[0]))
    allows_ends = layout == "coalesced" and not across and forced.strategy != "thread"
    vectors = _vectors(task, geometry, across, placements, unaligned_ends=False)
    if not vectors.aligned and allows_ends and geometry.cols >= _NARROWEST_UNALIGNED:
        vectors = _vectors(task, geometry, across, placements, unaligned_ends=True)
    is_plain = set(task.dtypes) <= {"x", "grad", "out"} and not across and forced == Forced()
    case = case_name(task.op, task.dtypes["x"], geometry.cols) if is_plain else ""
    search = _Search(task, geometry, gpu, gpu.choose(case, PREFERENCES), across, layout, *vectors)

    whole = search.best(forced.strategy)
    may_cluster = task.rereads and layout == "coalesced" and not across and forced.strategy in (None, "block")
    if may_cluster and not search.suits_a_block(whole) and (clustered := search.clustered()):
        return clustered
    parts = 2 * _ENOUGH_BLOCKS // whole.blocks(geometry)
    pays = parts > 2 and geometry.cols > 3 * whole.cols
    return search.best("split").split(geometry, parts) if forced.splits(pays) else whole


def _layout_along(task: Task, geometry: Geometry, x: Placement) -> str:
    """The layout for vectors along the rows. Lanes take turns only on a row longer than a sector."""
    row_bytes = geometry.cols * x.dtype.itemsize
    if row_bytes <= VECTOR_BYTES:  # a second row is the only way to a second load in flight
        return "split_rows"
    return "contiguous" if row_bytes <= _SECTOR_BYTES or task.scans else "coalesced"


class _Vectors(NamedTuple):
    width: int
    aligned: tuple[str, ...]  # the operands that move in vectors
    unaligned_ends: bool


def _vectors(
    task: Task, geometry: Geometry, across: bool, placements: Sequence[Placement], unaligned_ends: bool
) -> _Vectors:
    """The operands that move in vectors: none unless `x` does. Unaligned ends must match `x`'s."""
    axis, length = (2, geometry.rows) if across else (3, geometry.cols)
    vector = min(VECTOR_BYTES // placements[0].dtype.itemsize, 4 if across else 8)  # across, each is a slot

    def is_aligned(operand: Placement) -> bool:
        size, strides = operand.dtype.itemsize, geometry.strides[operand.name]
        drifts = [own - unaligned_ends * x for own, x in zip(strides, geometry.strides["x"], strict=True)]
        starts = math.gcd(operand.misalignment // size, *drifts[:axis], *drifts[axis + 1 :])
        ends = unaligned_ends or length % vector == 0
        return strides[axis] == 1 and ends and starts % min(vector, VECTOR_BYTES // size) == 0

    aligned = tuple(p.name for p in placements if p.name in (*task.inputs, "out") and is_aligned(p))
    return _Vectors(vector, aligned, unaligned_ends) if "x" in aligned else _Vectors(1, (), False)


@dataclass(frozen=True)
class _Search:
    """Goes through the tiles of a strategy, best first, until one fits the budgets."""

    task: Task
    geometry: Geometry
    gpu: Gpu
    prefers: _Preference
    across: bool
    layout: str
    vector: int
    aligned: tuple[str, ...]
    unaligned_ends: bool

    def best(self, strategy: str | None) -> Tiling:
        tile = next(filter(self._fits, self._across(strategy) if self.across else self._along(strategy)))
        streams = self.geometry.cols > tile.cols
        bounds = "none" if self.geometry.cols % tile.cols == 0 else "branched" if streams else "masked"
        bounds = "masked" if self.unaligned_ends else bounds
        access = (self.layout, self.vector, self.aligned, bounds, self.unaligned_ends)
        kernel = CudaRows(self.task, self.across, streams, "whole", tile, *access)
        kernel = replace(kernel, flat=self._is_flat, resident=1 if streams else self._resident(tile))
        span = tile.threads if self.across else tile.lanes
        scope = "thread" if tile.lanes == 1 else "warp" if span <= _WARP else "block"
        return Tiling(scope, kernel, tile.rows, tile.cols)

    def clustered(self) -> Tiling | None:
        """Equal parts of the row, one for each of the fewest blocks that hold it."""
        cols, clusters = self.geometry.cols, []
        for blocks in (2**power for power in range(1, self.gpu.cluster.bit_length())):
            share = tiles_in(cols, blocks * self.vector) * self.vector
            part = replace(self, geometry=replace(self.geometry, cols=share)).best("block")
            assert isinstance(part.kernel, CudaRows)
            if share <= part.cols and part.rows == 1:
                bounds = part.kernel.bounds if share * blocks == cols else "masked"
                kernel = replace(part.kernel, cluster=blocks, bounds=bounds)
                clusters.append(replace(part, kernel=kernel, part_cols=share))
        return max(clusters, key=self.suits_a_block, default=None)

    def suits_a_block(self, tiling: Tiling) -> bool:
        """Whether a tile holds its row and, unless a width is preferred, two blocks fit a processor."""
        assert isinstance(tiling.kernel, CudaRows)
        leaves_room = tiling.kernel.tile.threads <= _SHARING_THREADS
        return not tiling.kernel.streams and (leaves_room or self.prefers.widest > 0)

    def _resident(self, tile: TileShape) -> int:
        """The blocks to keep registers for. Left alone, ptxas fits one fewer of the fullest tiles."""
        elements = tile.rows * tile.cols // tile.threads
        if not (self._is_plain and elements > 48 and self.task.dtypes["x"].endswith("float16")):
            return 1
        if "grad" in self.task.inputs:
            return 512 // tile.threads  # 128 registers each
        # 80 registers each, with which any other kernel would spill.
        is_simplest = self.task.op == "softmax" and self._is_flat and not self.unaligned_ends
        fills_a_block = (tile.threads, elements) == (_SHARING_THREADS, 64)
        return 3 if is_simplest and fills_a_block and self.gpu.arch == "sm_90a" else 1

    @property
    def _is_plain(self) -> bool:
        """Whether the task is a softmax or its gradient with no options, in one dtype and in vectors."""
        task = self.task
        has_options = task.scalars or task.causal or len(set(task.dtypes.values())) > 1
        return (
            task.rereads and not has_options and set(task.dtypes) == set(self.aligned) <= {"x", "grad", "out"}
        )

    @property
    def _is_flat(self) -> bool:
        """Whether rows have one axis. Never where the batch size would decide it, and so recompile."""
        broadcasts = self.task.causal or bool({"mask", "bias"} & set(self.task.dtypes))
        return self.geometry.all_rows == self.geometry.rows and not (self.across or broadcasts)

    def _fits(self, tile: TileShape) -> bool:
        task = self.task
        words = 2 if task.accumulator == "float64" else 1
        registers = tile.rows * tile.cols // tile.threads * words * (len(task.inputs) + task.scans)
        in_pairs = all(task.dtypes[name] == "bfloat16" and name in self.aligned for name in task.inputs)
        if in_pairs and "grad" in task.inputs:  # a gradient's inputs stay as they were loaded
            registers //= 2
        partials = tile.rows * (tile.lanes - 1 if self.across else tile.lanes // _WARP)
        shared = partials * task.state_size * 4 * words
        return registers <= _REGISTERS and shared <= self.gpu.shared_bytes // _BLOCKS_PER_PROCESSOR

    def _along(self, strategy: str | None) -> Iterator[TileShape]:
        choices = _LANES.get(strategy or "") or sum(_LANES.values(), ())
        slots = 2 if self.layout == "split_rows" else 1
        for cols in self._widths(strategy):
            usual = self.prefers.elements or self._usual_elements(cols)
            for lanes in sorted(choices, key=lambda lanes: abs(math.log(cols / lanes / usual))):
                if cols % (lanes * self.vector) == 0 and lanes >= 2 * self.vector * self.unaligned_ends:
                    threads = lanes if 128 % lanes else 128
                    yield TileShape(threads // lanes * slots, cols, threads, lanes)

    def _usual_elements(self, cols: int) -> int:
        """A thread's elements. Where a row is held whole, they are all its loads in flight."""
        fewest = max(2 * self.vector, 8)
        if not self._is_plain or self.geometry.cols > cols:
            return fewest if cols <= 64 else 16 if cols <= 512 or not self.task.rereads else 32
        return fewest if cols <= 32 else 16 if cols <= 128 else 32 if cols <= 1024 else 64

    def _widths(self, strategy: str | None) -> Iterator[int]:
        """Tile widths: the row's own, then the class that holds it, then narrower ones that stream it."""
        width = self.geometry.cols
        holds = self.task.rereads and strategy != "split"
        widest = (self.prefers.widest or _WIDTH_CLASSES[-1]) if holds else 4096
        if width <= widest and strategy != "split":
            yield from [width] * (width in _EXACT_WIDTHS)
            yield next(cols for cols in _WIDTH_CLASSES if cols >= width)
        for cols in (2**power for power in range(14, 2, -1)):
            if cols < width and cols <= widest:
                yield from (
                    near for near in _EXACT_WIDTHS[::-1] if cols / 2 < near <= cols and not width % near
                )
                yield cols
        yield from _WIDTH_CLASSES  # a forced strategy may have more lanes than the row has use for

    def _across(self, strategy: str | None) -> Iterator[TileShape]:
        """Tiles where neighbouring threads hold neighbouring rows, and each a few adjacent columns."""
        geometry, vector = self.geometry, self.vector
        groups = next((count for count in (2, 8) if count * vector >= geometry.rows), _WARP)
        if strategy is None:
            fills_the_gpu = geometry.all_rows >= _ENOUGH_BLOCKS * 512 * vector
            alone = geometry.rows >= 128 and (fills_the_gpu or geometry.cols <= 8)
            strategy = "thread" if alone else "warp" if geometry.cols <= 32 else "block"
        blocks = {"thread": [(128, 128)], "warp": [(_WARP, min(groups, 8))]}
        for threads, side in blocks.get(strategy, [(threads, groups) for threads in (256, 128, 64)]):
            for depth in (16, 8, 4, 2):
                if depth * vector <= 32:
                    yield TileShape(side * vector, threads // side * depth, threads, threads // side)
