"""A row kernel's parameters, and where its operands' elements are.

Tensors are flat, with a run-time stride for each of `AXES`. `causal` is an operand without a tensor: the
offset of an element is its key minus its query.
"""

from typing import Any

import tilelang.language as T

from fused_softmax.blocks.masks import Band, Mask, Predicate
from fused_softmax.blocks.scalars import clamp, quotient, remainder, tiles_in
from fused_softmax.rows.specs import AXES, CpuRows, CudaRows, RowKernel
from fused_softmax.runtime.language.storage import stored_as
from fused_softmax.runtime.language.tracing import Buffer, Expr, settled

_SIZES = ("outers", "inners", "rows", "cols", "tile_rows", "tile_cols", "parts", "part_cols", "copies")


def parameters(spec: RowKernel) -> dict[str, Any]:
    task, declare = spec.task, stored_as if isinstance(spec, CpuRows) else str
    dtypes = task.dtypes | ({} if spec.phase == "whole" else {"workspace": "float64"})
    strided = [*task.dtypes, *["causal"] * task.causal]
    integers = [
        *_SIZES,
        *(f"{name}_{axis}" for name in strided for axis in AXES),
        *["diagonal"] * task.causal,
    ]
    return {
        **{name: T.Tensor((T.dynamic(f"{name}_size", "int64"),), declare(dtypes[name])) for name in dtypes},
        **{name: T.int64() for name in integers},
        **{
            name: T.int64() if name == "ignore_index" else T.dtype(task.accumulator)()
            for name in task.scalars
        },
    }


def block_count(spec: RowKernel, args: Any) -> Expr:
    return args.outers * args.inners * tiles_in(args.rows, _tile_rows(spec, args)) * args.copies


class Operands:
    """The operands as one block sees them: `row_count` rows from `first_row`, and one part of each."""

    def __init__(self, spec: RowKernel, args: Any, block: Expr) -> None:
        self.args = args
        self.part, self.first_column, self.stop_column = 0, T.int64(0), args.cols
        cluster, flat = (spec.cluster, spec.flat) if isinstance(spec, CudaRows) else (1, False)
        if spec.phase != "whole" or cluster > 1:
            self.part, block = (
                (block % cluster, block // cluster) if cluster > 1 else _unravel(block, args.copies)
            )
            self.first_column = settled(self.part * T.cast(args.part_cols, "int64"))
            self.stop_column = settled(T.min(self.first_column + args.part_cols, args.cols))
        tile, self._matrix, self._inner, self._outer = block, 0, 0, 0
        if not flat:
            tile, self._matrix = _unravel(block, tiles_in(args.rows, _tile_rows(spec, args)))
            self._inner, self._outer = _unravel(self._matrix, args.inners)
        self.first_row = settled(T.cast(tile, "int64") * _tile_rows(spec, args))
        self.row_count = settled(T.cast(T.min(args.rows - self.first_row, _tile_rows(spec, args)), "int32"))

    def buffer(self, name: str) -> Buffer:
        return getattr(self.args, name)

    def stride(self, name: str, axis: str) -> Expr:
        return getattr(self.args, f"{name}_{axis}")

    def offset(self, name: str, row: Expr, column: Expr = 0) -> Expr:
        index = (self._outer, self._inner, row, column)
        return sum(at * self.stride(name, axis) for at, axis in zip(index, AXES, strict=True))

    def causal_mask(self, row: Expr, column: Expr) -> Mask:
        """The mask of the tile with that corner. Queries and keys may lie along either axis or neither."""
        corner = settled(self.args.diagonal - self.offset("causal", row, column))
        band = Band(right=0, offset=settled(T.cast(clamp(corner, -(2**30), 2**30), "int32")))
        down, right = (settled(T.cast(self.stride("causal", axis), "int32")) for axis in AXES[2:])
        return Predicate(lambda row, column: band.keeps(row * -down, column * right))

    def workspace_offset(self, component: int, part: Expr, row: Expr) -> Expr:
        args = self.args
        return ((args.parts * component + part) * args.outers * args.inners + self._matrix) * args.rows + row


def _tile_rows(spec: RowKernel, args: Any) -> Expr:
    return spec.tile.rows if isinstance(spec, CudaRows) else args.tile_rows


def _unravel(index: Expr, size: Expr) -> tuple[Expr, Expr]:
    """The remainder and the quotient, in the index's own type, because 64-bit division is slow on a GPU."""
    size = settled(T.cast(size, index.dtype))
    return settled(remainder(index, size)), settled(quotient(index, size))
