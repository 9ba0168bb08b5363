"""A row kernel's parameters, and where its operands' elements are.

Tensors are flat, with a run-time stride for each of four axes. The option `causal` has strides too, without
a tensor: an element's offset is its key minus its query.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import tilelang.language as T

from fused_softmax.blocks.masks import Band, Mask, Predicate
from fused_softmax.blocks.scalars import clamp, quotient, remainder, tiles_in
from fused_softmax.rows.operations.softmax import CAUSAL
from fused_softmax.rows.specs import DIAGONAL, WORKSPACE, PerAxis, Phase, RowKernel, Sizes, stride_parameters
from fused_softmax.runtime.language.tracing import Buffer, Expr, settled

_MAX_DIAGONAL = 2**30  # further from the diagonal a tile is all kept or all masked, and int32 would overflow


def parameters(spec: RowKernel, declared_as: Callable[[str], str] = str) -> dict[str, Any]:
    """Returns the kernel's parameters. `declared_as` gives the back end's type for a tensor's dtype."""
    task = spec.task
    dtypes = dict(task.dtypes)
    if spec.phase is not Phase.WHOLE:
        dtypes[WORKSPACE] = "float64"
    integers = list(Sizes._fields)
    for name in task.dtypes:
        integers += stride_parameters(name)
    if task.has(CAUSAL):
        integers += [*stride_parameters(CAUSAL.name), DIAGONAL]

    declared = {}
    for name, dtype in dtypes.items():
        declared[name] = T.Tensor((T.dynamic(f"{name}_size", "int64"),), declared_as(dtype))
    for name in integers:
        declared[name] = T.int64()
    for option in task.scalars:
        declared[option.name] = T.int64() if isinstance(option.default, int) else T.dtype(task.accumulator)()
    return declared


class Grid(NamedTuple):
    """How a back end's blocks divide the rows. A block's index counts parts, then tiles, then matrices."""

    tile_rows: Expr
    cluster: int = 1  # the blocks that share a row in one launch
    flat: bool = False  # there is one matrix: the outer and inner axes have size 1

    def block_count(self, args: Any) -> Expr:
        return args.outers * args.inners * tiles_in(args.rows, self.tile_rows) * args.copies


class Operands:
    """The operands as one block sees them: `row_count` rows from `first_row`, and one part of each."""

    def __init__(self, spec: RowKernel, args: Any, grid: Grid, block: Expr) -> None:
        self.args = args
        self.part: Expr = 0
        self.first_column = T.int64(0)
        self.stop_column = args.cols
        if grid.cluster > 1:
            self._take_part(block % grid.cluster)
            block = block // grid.cluster
        elif spec.phase is not Phase.WHOLE:
            part, block = _unravel(block, args.copies)
            self._take_part(part)

        if grid.flat:
            tile = block
            self._matrix = self._inner = self._outer = 0
        else:
            tile, self._matrix = _unravel(block, tiles_in(args.rows, grid.tile_rows))
            self._inner, self._outer = _unravel(self._matrix, args.inners)
        self.first_row = settled(T.cast(tile, "int64") * grid.tile_rows)
        self.row_count = settled(T.cast(T.min(args.rows - self.first_row, grid.tile_rows), "int32"))

    def buffer(self, name: str) -> Buffer:
        return getattr(self.args, name)

    def strides(self, name: str) -> PerAxis:
        return PerAxis._make(getattr(self.args, parameter) for parameter in stride_parameters(name))

    def offset(self, name: str, row: Expr, column: Expr = 0) -> Expr:
        index = PerAxis(self._outer, self._inner, row, column)
        return sum(at * stride for at, stride in zip(index, self.strides(name), strict=True))

    def causal_mask(self, row: Expr, column: Expr) -> Mask:
        """Returns the mask of the tile with that corner. Queries and keys may lie along any axis."""
        corner = settled(getattr(self.args, DIAGONAL) - self.offset(CAUSAL.name, row, column))
        band = Band(right=0, offset=settled(T.cast(clamp(corner, -_MAX_DIAGONAL, _MAX_DIAGONAL), "int32")))
        strides = self.strides(CAUSAL.name)
        down = settled(T.cast(strides.row, "int32"))
        right = settled(T.cast(strides.column, "int32"))
        return Predicate(lambda row, column: band.keeps(row * -down, column * right))

    def workspace_offset(self, component: int, part: Expr, row: Expr) -> Expr:
        """Returns where one value of a part's state is. The workspace is (state, parts, matrices, rows)."""
        args = self.args
        return ((args.parts * component + part) * args.outers * args.inners + self._matrix) * args.rows + row

    def _take_part(self, part: Expr) -> None:
        self.part = part
        self.first_column = settled(part * T.cast(self.args.part_cols, "int64"))
        self.stop_column = settled(T.min(self.first_column + self.args.part_cols, self.args.cols))


def _unravel(index: Expr, size: Expr) -> tuple[Expr, Expr]:
    """Returns the remainder and the quotient in the index's own type: 64-bit division is slow on a GPU."""
    size = settled(T.cast(size, index.dtype))
    return settled(remainder(index, size)), settled(quotient(index, size))
