"""Tiles that fit a core's caches. No choice depends on the number of threads, so no result does."""

from fused_softmax.rows.plan.common import Forced, Tiling, tiles_in
from fused_softmax.rows.plan.geometry import Geometry
from fused_softmax.rows.specs import CpuRows, Task

_STRIP = CpuRows.vector
_IN_L1 = 2**12  # elements
_IN_L2 = 2**17  # holds a vocabulary
_NARROW = 128  # shorter rows are transposed, which costs less than a reduction across lanes for each
_WIDEST_HELD_ACROSS = 1024
_ENOUGH_TASKS = 64  # for as many cores
_SMALLEST_PART = 2**16  # elements
_SPLIT_TASKS = 256  # so many that unequal shares of them matter little


def choose(task: Task, geometry: Geometry, forced: Forced) -> Tiling:
    if forced.layout:
        raise ValueError(
            "layout applies to GPU kernels: leave it out, or plan for 'cuda' or inside emulate()"
        )
    if forced.strategy in ("warp", "block"):
        raise ValueError(f"strategy {forced.strategy!r} needs a GPU: on the CPU use 'thread' or 'split'")
    transposes = geometry.rows >= _STRIP // 2 and geometry.cols < _NARROW
    across = geometry.interleaved or transposes
    widest_held = _WIDEST_HELD_ACROSS if across else _IN_L2 // (1 + ("grad" in task.inputs))
    streams = not task.rereads or geometry.cols > widest_held or forced.strategy == "split"
    rows, cols = _tile_across(geometry, streams) if across else _tile_along(geometry, streams)
    in_place = geometry.interleaved and task.state_size == 1 and not task.writes_elements
    kernel = CpuRows(task, across, streams, "whole", _IN_L1 if streams else _IN_L2, in_place)
    tiling = Tiling("thread", kernel, rows, cols)

    tasks = tiling.blocks(geometry)
    parts = min(_SPLIT_TASKS // tasks, min(rows, geometry.rows) * geometry.cols // _SMALLEST_PART)
    # Alone, a part's product can overflow, and turn into NaN what is 0 in PyTorch's cumprod.
    pays = streams and tasks < _ENOUGH_TASKS and parts > 1 and task.op != "cumprod"
    return tiling.split(geometry, parts) if forced.splits(pays) else tiling


def _tile_along(geometry: Geometry, streams: bool) -> tuple[int, int]:
    return max(2 * _IN_L1 // geometry.cols, 1), _IN_L1 if streams else _IN_L2


def _tile_across(geometry: Geometry, streams: bool) -> tuple[int, int]:
    """A tile's rows and columns. Interleaved rows go many at a time: memory is fastest in long runs."""
    fewest = _STRIP if not geometry.interleaved else CpuRows.most_rows if streams else 4 * _STRIP
    wanted = min(max(_IN_L1 // geometry.cols // _STRIP * _STRIP, fewest), CpuRows.most_rows)
    rows = _STRIP * tiles_in(tiles_in(geometry.rows, tiles_in(geometry.rows, wanted)), _STRIP)  # even shares
    return rows, _IN_L1 // rows if streams else geometry.cols
