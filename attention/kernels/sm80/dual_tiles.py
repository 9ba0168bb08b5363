"""Tiles with tangents on a GPU: their shared memory, loads and products."""

from collections.abc import Callable

from attention.kernels.common.sequences import RowSet
from attention.kernels.common.tangents import DualTile
from attention.kernels.sm80.operands import allocate
from attention.kernels.sm80.specs import TileShape
from fused_softmax.runtime.language.tracing import Buffer


def allocate_dual(shape: TileShape) -> DualTile:
    return DualTile(allocate(shape), allocate(shape))


def start_dual_load(into: DualTile, rows: RowSet, tensor: Buffer, tangent: Buffer) -> None:
    into.value.start_load(rows.of(tensor))
    into.tangent.start_load(rows.of(tangent))


def multiply_dual(
    gemm: Callable[..., None],
    result: DualTile,
    a: DualTile,
    b: DualTile,
    *,
    transpose_b: bool = False,
    clear: bool = False,
) -> None:
    """Adds `a b` to the result, and by the product rule `a' b + a b'` to its tangent."""
    gemm(result.value, a.value, b.value, transpose_b=transpose_b, clear=clear)
    gemm(result.tangent, a.tangent, b.value, transpose_b=transpose_b, clear=clear)
    gemm(result.tangent, a.value, b.tangent, transpose_b=transpose_b)
