"""The GPUs' back end: chooses a layout and vectors, and whether a block, a cluster or a split takes a row."""

import math
from dataclasses import dataclass, field, replace

from fused_softmax.rows.operations.descriptors import RowOperation, X
from fused_softmax.rows.plan.backend import TileReport, kernel_arguments, launcher
from fused_softmax.rows.plan.cuda_tiles import ENOUGH_BLOCKS, Preference, TileSearch, Vectors
from fused_softmax.rows.plan.problem import Problem
from fused_softmax.rows.plan.tiling import UNFORCED, Strategy, Tiling
from fused_softmax.rows.specs import CudaRows, Layout
from fused_softmax.runtime.launching import binding
from fused_softmax.runtime.launching.cuda.loader import ClusterTooLarge
from fused_softmax.runtime.spec import Launch, Tensors
from fused_softmax.runtime.targets import VECTOR_BYTES, Gpu

_SECTOR_BYTES = 32
_MAX_VECTOR_ACROSS = 4  # each element is another row, whose state takes registers
_MIN_COLS_WITH_UNALIGNED_ENDS = 129  # such a row's tile has a lane for each element of two vectors
# A split costs a second launch, which fewer parts, or a row of fewer tiles, do not repay.
_MIN_SPLIT_PARTS = 3
_MAX_UNSPLIT_TILES = 3

# The tuner's candidates. Tuning tables store these names.
PREFERENCES = {
    "usual": Preference(),
    **{f"{count} to a thread": Preference(elements_per_thread=count) for count in (16, 32, 64)},
    **{f"{cols} to a block": Preference(max_cols=cols) for cols in (8192, 16384, 32768)},
}


def case_name(operation: RowOperation, dtype: str, cols: int) -> str:
    """Returns the key of a call in a tuning table."""
    return f"{operation.name}, {dtype}, up to {2 ** (cols - 1).bit_length()} columns"


@dataclass(frozen=True)
class CudaBackend:
    gpu: Gpu

    def tiling(self, problem: Problem) -> Tiling[CudaRows]:
        forced = problem.call.forced
        geometry = problem.geometry
        search = self._search(problem)
        whole = search.best(forced.strategy)

        may_cluster = problem.task.rereads and search.lanes_take_turns
        if may_cluster and forced.strategy in (None, Strategy.BLOCK) and not search.suits_a_block(whole):
            clustered = search.clustered()
            if clustered is not None:
                return clustered

        parts = 2 * ENOUGH_BLOCKS // whole.blocks(geometry)
        pays = parts >= _MIN_SPLIT_PARTS and geometry.cols > _MAX_UNSPLIT_TILES * whole.cols
        if forced.splits(pays=pays and problem.task.operation.can_split):
            return search.best(Strategy.SPLIT).split(geometry, parts)
        return whole

    def bind(self, problem: Problem, tiling: Tiling[CudaRows]) -> Launch:
        launch = binding.bind_all(self.gpu, tiling.kernel, kernel_arguments(problem, tiling))
        return launch if tiling.cluster == 1 else _ClusterLaunch(launch, self.gpu, problem)

    def report(self, tiling: Tiling[CudaRows]) -> TileReport:
        return TileReport(
            tiling.rows, tiling.cols * tiling.cluster, tiling.kernel.layout, tiling.kernel.bounds
        )

    def _search(self, problem: Problem) -> TileSearch:
        task = problem.task
        forced = problem.call.forced
        if task.operation.scans and forced.layout is Layout.COALESCED:
            raise ValueError(
                "layout 'coalesced' gives lanes alternate columns, which a scan cannot use: leave it out"
            )
        across = problem.geometry.interleaved and forced.layout is None
        layout = Layout.COALESCED if across else forced.layout or _layout_along(problem)

        vectors = _vectors(problem, across, unaligned_ends=False)
        allows_ends = layout is Layout.COALESCED and not across and forced.strategy is not Strategy.THREAD
        if not vectors.aligned and allows_ends and problem.geometry.cols >= _MIN_COLS_WITH_UNALIGNED_ENDS:
            vectors = _vectors(problem, across, unaligned_ends=True)

        if task.has_optional_operands or across or forced != UNFORCED:  # the tuner times no such call
            prefers = Preference()
        else:
            case = case_name(task.operation, task.dtypes[X.name], problem.geometry.cols)
            prefers = self.gpu.choose(case, PREFERENCES)
        return TileSearch(task, problem.geometry, self.gpu, prefers, across, layout, vectors)


@dataclass(frozen=True)
class _ClusterLaunch:
    """A launch of clusters. In a context that has no room for them, it plans again for the room there is."""

    launch: Launch
    gpu: Gpu
    problem: Problem
    replanned: dict[int, Launch] = field(default_factory=dict)  # by the max cluster size

    def __call__(self, tensors: Tensors) -> None:
        try:
            self.launch(tensors)
        except ClusterTooLarge as error:
            max_cluster = max(error.largest, 1)
            if max_cluster not in self.replanned:
                backend = CudaBackend(replace(self.gpu, cluster=max_cluster))
                self.replanned[max_cluster] = launcher(backend, self.problem)
            self.replanned[max_cluster](tensors)


def _layout_along(problem: Problem) -> Layout:
    """Returns the layout for vectors along the rows. Lanes take turns only on a row longer than a sector."""
    row_bytes = problem.geometry.cols * problem.x.dtype.itemsize
    if row_bytes <= VECTOR_BYTES:  # a second row is the only way to a second load in flight
        return Layout.SPLIT_ROWS
    if row_bytes <= _SECTOR_BYTES or problem.task.operation.scans:
        return Layout.CONTIGUOUS
    return Layout.COALESCED


def _vectors(problem: Problem, across: bool, unaligned_ends: bool) -> Vectors:
    """Returns which operands move in vectors: none unless `x` does."""
    width = VECTOR_BYTES // problem.x.dtype.itemsize
    if across:
        width = min(width, _MAX_VECTOR_ACROSS)
    tiled = (*problem.task.inputs, *problem.task.outputs)
    aligned = tuple(
        name
        for name in problem.task.dtypes
        if name in tiled and _is_aligned(problem, name, width, across, unaligned_ends)
    )
    if X.name not in aligned:
        return Vectors(width=1, aligned=(), unaligned_ends=False)
    return Vectors(width, aligned, unaligned_ends)


def _is_aligned(problem: Problem, name: str, width: int, across: bool, unaligned_ends: bool) -> bool:
    """Returns whether each of an operand's vectors is adjacent elements, at an aligned address."""
    geometry = problem.geometry
    placement = problem.placements[name]
    strides = geometry.strides[name]
    if across:
        length = geometry.rows
        step = strides.row
        other_steps = (strides.outer, strides.inner, strides.column)
    else:
        length = geometry.cols
        step = strides.column
        other_steps = (strides.outer, strides.inner, strides.row)
    if unaligned_ends:  # vectors begin where those of `x` do, so only the drift from `x` counts
        of_x = geometry.strides[X.name]
        other_steps = (strides.outer - of_x.outer, strides.inner - of_x.inner, strides.row - of_x.row)
    elif length % width != 0:
        return False
    itemsize = placement.dtype.itemsize
    alignment = math.gcd(placement.misalignment // itemsize, *other_steps)
    return step == 1 and alignment % min(width, VECTOR_BYTES // itemsize) == 0
