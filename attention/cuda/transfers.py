"""Moves rows of a (batch, seq, heads, dim) tensor to and from shared memory, 16 bytes at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import tilelang.language as T

from attention.specs import GPU_VECTOR, CudaSpec
from fused_softmax.blocks.scalars import all_of
from fused_softmax.runtime.tracing import Buffer, Expr


def pass_options(spec: CudaSpec) -> dict[str, bool]:
    return {
        "tl.disable_safe_memory_legalize": True,  # a Head checks its own bounds
        "tl.disable_thread_storage_sync": not spec.tma,  # with cp.async, kernels place their own barriers
        "tl.disable_warp_specialized": not spec.tma,
        "tl.disable_wgmma": not spec.wgmma,
    }


def assume_aligned(*tensors: Buffer) -> None:
    """Without this, run-time strides make every access scalar. launch.py makes it true."""
    for tensor in tensors:
        for stride in tensor.strides[:-1]:
            T.evaluate(T.assume(stride % GPU_VECTOR == 0))


@dataclass(frozen=True)
class Head:
    """One head of one sequence. A tile may reach past its `length` and be wider than its rows."""

    tensor: Buffer
    batch: Expr
    head: Expr
    length: Expr

    def load_by_tma(self, first: Expr, tile: Buffer) -> None:
        rows, width = tile.shape
        T.evaluate(T.copy(self.tensor[self.batch, first : first + rows, self.head, 0:width], tile))

    def start_load(self, first: Expr, tile: Buffer) -> None:
        """By cp.async; `await_loads` completes it. What lies beyond the head becomes zero."""

        def copy(row: Expr, column: Expr) -> None:
            source = T.access_ptr(self.tensor[self.batch, first + row, self.head, column], "r", GPU_VECTOR)
            target = T.access_ptr(tile[row, column], "w", GPU_VECTOR)
            T.evaluate(T.ptx_cp_async(target, source, GPU_VECTOR, self._holds(first + row, column)))

        _each_vector(tile, copy)

    def store(self, first: Expr, tile: Buffer) -> None:
        _each_vector(tile, lambda row, column: self._store_vector(first, tile, row, column))

    @T.inline
    def _store_vector(self, first: Expr, tile: Buffer, row: Expr, column: Expr) -> None:
        if self._holds(first + row, column):
            for i in T.vectorized(GPU_VECTOR):
                self.tensor[self.batch, first + row, self.head, column + i] = tile[row, column + i]

    def _holds(self, row: Expr, column: Expr) -> Expr:
        return all_of(row < self.length, column < self.tensor.shape[-1])


@T.macro
def await_loads(for_wgmma: bool) -> None:
    """Afterwards every thread's loads have landed, and every thread is done with what it read before."""
    T.ptx_commit_group()
    T.ptx_wait_group(0)
    if for_wgmma:
        T.fence_proxy_async()
    T.sync_threads()


@T.macro
def _each_vector(tile: Buffer, visit: Callable[[Expr, Expr], None]) -> None:
    """A thread keeps its place in the row for as long as it can, which leaves few addresses to compute."""
    rows, vectors = T.meta_var((int(tile.shape[0]), int(tile.shape[1]) // GPU_VECTOR))
    across = 4 if vectors % 8 else 8
    down = T.get_thread_extent() // across
    for band in T.unroll(T.ceildiv(rows, down)):
        row = band * down + T.get_thread_binding() // across
        if row < rows:
            for turn in T.unroll(vectors // across):
                visit(row, (turn * across + T.get_thread_binding() % across) * GPU_VECTOR)
