"""The CPU's back end: tiles that fit a core's caches.

No choice of tile depends on the number of threads, so no result does.
"""

from dataclasses import dataclass

from fused_softmax.rows.operations.descriptors import Holds
from fused_softmax.rows.plan.backend import TileReport, kernel_arguments
from fused_softmax.rows.plan.geometry import Geometry
from fused_softmax.rows.plan.problem import Problem
from fused_softmax.rows.plan.tiling import Forced, Strategy, Tiling, tiles_in
from fused_softmax.rows.specs import CpuRows, EndTest, Phase, Task
from fused_softmax.runtime.launching import binding
from fused_softmax.runtime.spec import Launch
from fused_softmax.runtime.targets import Cpu, threads_for

_STRIP = CpuRows.vector  # rows, in a tile whose vectors lie across them
_L1_ELEMENTS = 2**12
_L2_ELEMENTS = 2**17  # holds a vocabulary
_MIN_COLS_ALONG = 64  # shorter rows are transposed, which costs less than a partial vector in each
_MIN_COLS_SCANNED_ALONG = 128  # along a row, a scan has no use for vectors
_MAX_COLS_STACKED = 512  # in a longer row, the wait for a reduction across lanes is small beside the rest
_MAX_COLS_HELD_ACROSS = 1024
_ENOUGH_TASKS = 64  # for as many cores
_MIN_PART_ELEMENTS = 2**16
_SPLIT_TASKS = 256  # so many that unequal shares of them matter little
_MIN_THREAD_ELEMENTS = 2**15  # waking another thread for less is a loss


@dataclass(frozen=True)
class CpuBackend:
    cpu: Cpu

    def tiling(self, problem: Problem) -> Tiling[CpuRows]:
        forced = problem.call.forced
        _refuse_gpu_choices(forced)
        geometry = problem.geometry
        tiling = _whole_rows(self.cpu, problem.task, geometry, forced)

        tasks = tiling.blocks(geometry)
        elements_per_task = min(tiling.rows, geometry.rows) * geometry.cols
        parts = min(_SPLIT_TASKS // tasks, elements_per_task // _MIN_PART_ELEMENTS)
        operation = problem.task.operation
        can_split = tiling.kernel.streams and operation.splits_safely and operation.can_split
        if forced.splits(pays=can_split and tasks < _ENOUGH_TASKS and parts > 1):
            return tiling.split(geometry, parts)
        return tiling

    def bind(self, problem: Problem, tiling: Tiling[CpuRows]) -> Launch:
        arguments = kernel_arguments(problem, tiling)
        arguments["threads"] = _threads(problem.geometry, tiling)
        return binding.bind_all(self.cpu, tiling.kernel, arguments)

    def report(self, tiling: Tiling[CpuRows]) -> TileReport:
        has_many_rows = tiling.kernel.across or tiling.kernel.stacks
        rows = tiling.rows if has_many_rows else 1  # otherwise a task takes its rows one by one
        return TileReport(rows, tiling.cols, layout=None, bounds=EndTest.LAST_TILE)


def _refuse_gpu_choices(forced: Forced) -> None:
    if forced.layout is not None:
        raise ValueError(
            "layout applies to GPU kernels: leave it out, or plan for 'cuda' or inside emulate()"
        )
    if forced.strategy is Strategy.WARP or forced.strategy is Strategy.BLOCK:
        raise ValueError(
            f"strategy {forced.strategy.value!r} needs a GPU: on the CPU use 'thread' or 'split'"
        )


def _whole_rows(cpu: Cpu, task: Task, geometry: Geometry, forced: Forced) -> Tiling[CpuRows]:
    """Returns the tiling in which one thread takes all of a row."""
    has_many_rows = geometry.rows >= _STRIP // 2
    min_cols_along = _MIN_COLS_SCANNED_ALONG if task.operation.scans else _MIN_COLS_ALONG
    across = geometry.interleaved or (has_many_rows and geometry.cols < min_cols_along)
    is_short = has_many_rows and geometry.cols <= _MAX_COLS_STACKED
    stacks = is_short and not (across or task.operation.scans)
    fits_a_tile = geometry.cols <= _max_cols_held(task, across)
    streams = not (task.rereads and fits_a_tile) or forced.strategy is Strategy.SPLIT
    capacity = _L1_ELEMENTS if streams else _L2_ELEMENTS
    if across:
        rows = _rows_in_tile(geometry, streams)
        cols = capacity // rows if streams else geometry.cols
    elif stacks:
        rows = _rows_in_tile(geometry, streams)
        cols = geometry.cols
    else:
        rows = max(2 * _L1_ELEMENTS // geometry.cols, 1)  # short rows share a task's overhead
        cols = capacity
    in_place = geometry.interleaved and task.state_size == 1 and not task.writes_elements
    kernel = CpuRows(task, across, streams, Phase.WHOLE, capacity, cpu.lanes, in_place, stacks)
    return Tiling(Strategy.THREAD, kernel, rows, cols)


def _max_cols_held(task: Task, across: bool) -> int:
    """Returns the widest row that stays in the cache between two passes."""
    if across:
        return _MAX_COLS_HELD_ACROSS
    if task.operation.holds is Holds.SCORES and task.operation.merges:
        return _L1_ELEMENTS  # it keeps nothing, and in tiles a pass's folds share their loads
    if task.operation.holds is Holds.INPUTS:
        return _L2_ELEMENTS // len(task.inputs)
    return _L2_ELEMENTS


def _rows_in_tile(geometry: Geometry, streams: bool) -> int:
    """Returns the rows of a tile that has many: whole strips, in even shares."""
    if not geometry.interleaved:
        min_rows = _STRIP
    elif streams:
        min_rows = CpuRows.max_rows  # memory is fastest in long runs
    else:
        min_rows = 4 * _STRIP  # the longest runs that leave room for whole rows
    rows_in_l1 = _L1_ELEMENTS // geometry.cols // _STRIP * _STRIP
    wanted = min(max(rows_in_l1, min_rows), CpuRows.max_rows)
    even_share = tiles_in(geometry.rows, tiles_in(geometry.rows, wanted))
    return _STRIP * tiles_in(even_share, _STRIP)


def _threads(geometry: Geometry, tiling: Tiling[CpuRows]) -> int:
    if tiling.only_merges:
        return 1
    worth_waking = max(geometry.all_rows * geometry.cols // _MIN_THREAD_ELEMENTS, 1)
    return threads_for(min(worth_waking, tiling.blocks(geometry) * tiling.parts))
