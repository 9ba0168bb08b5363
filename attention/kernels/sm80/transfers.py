"""Moves rows of a tensor to and from shared memory, 16 bytes at a time."""

from collections.abc import Callable

import tilelang.language as T

from attention.kernels.common.sequences import RowSet
from attention.kernels.specs import GPU_VECTOR, CudaSpec, tile_pitch, tile_width
from fused_softmax.blocks.scalars import all_of
from fused_softmax.runtime.targets import VECTOR_BYTES
from fused_softmax.runtime.tracing import Buffer, Expr, threads_here

PASS_OPTIONS = {
    "tl.disable_safe_memory_legalize": True,  # transfers check their own bounds
    "tl.disable_thread_storage_sync": True,  # kernels place their own barriers
    "tl.disable_warp_specialized": True,
    "tl.disable_wgmma": True,  # in T.gemm
}


def assume_aligned(*tensors: Buffer) -> None:
    """Without this, run-time strides make every access scalar. The launcher makes it true."""
    for tensor in tensors:
        for stride in tensor.strides[:-1]:
            T.evaluate(T.assume(stride % (VECTOR_BYTES // tensor.dtype.bytes) == 0))


def shared_tile(spec: CudaSpec, rows: int, dim: int) -> Buffer:
    tile = T.alloc_shared((rows, tile_width(dim)), spec.variant.dtype)
    # The addresses of TileLang's swizzle take so many registers that mma.sync spills.
    T.annotate_layout({tile: T.Layout(tile.shape, lambda row, column: row * tile_pitch(dim) + column)})
    return tile


def start_load(tensor: Buffer, rows: RowSet, tile: Buffer) -> None:
    """By cp.async; `await_loads` completes it. The rest of the tile becomes zero."""

    def copy(row: Expr, column: Expr) -> None:
        source = T.access_ptr(tensor[(*rows.index(row), column)], "r", GPU_VECTOR)
        target = T.access_ptr(tile[row, column], "w", GPU_VECTOR)
        exists = all_of(row < rows.count, column < tensor.shape[-1])
        T.evaluate(T.ptx_cp_async(target, source, GPU_VECTOR, exists))

    _each_vector(tile, copy)


@T.macro
def await_loads() -> None:
    """Afterwards every thread's loads can be read, and every thread is done with what it read before."""
    T.ptx_commit_group()
    T.ptx_wait_group(0)
    T.sync_threads()


def store(tile: Buffer, tensor: Buffer, rows: RowSet) -> None:
    _each_vector(tile, lambda row, column: _store_vector(tile, tensor, rows, row, column))


@T.macro
def _store_vector(tile: Buffer, tensor: Buffer, rows: RowSet, row: Expr, column: Expr) -> None:
    if all_of(row < rows.count, column < tensor.shape[-1]):
        for i in T.vectorized(GPU_VECTOR):
            tensor[(*rows.index(row), column + i)] = tile[row, column + i]


@T.macro
def _each_vector(tile: Buffer, visit: Callable[[Expr, Expr], None]) -> None:
    """A thread keeps its place in the row for as long as it can, which leaves few addresses to compute."""
    rows, vectors = T.meta_var((int(tile.shape[0]), int(tile.shape[1]) // GPU_VECTOR))
    across = 4 if vectors % 8 else 8
    down = threads_here() // across
    for band in T.unroll(T.ceildiv(rows, down)):
        row = band * down + T.get_thread_binding() // across
        if row < rows:
            for turn in T.unroll(vectors // across):
                visit(row, (turn * across + T.get_thread_binding() % across) * GPU_VECTOR)
