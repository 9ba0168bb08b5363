"""A tile in shared memory, and its copies from and to global memory, on any GPU from sm_80 on."""

import copy
import math
from collections.abc import Callable
from typing import Any

import tilelang.language as T

from fused_softmax.blocks.float8 import widen_vectors
from fused_softmax.blocks.lanes import WARP
from fused_softmax.blocks.tile import Tile
from fused_softmax.runtime.kernel import Trace, require_whole_block
from fused_softmax.runtime.targets import VECTOR_BYTES
from fused_softmax.runtime.tracing import Expr


class SharedTile(Tile):
    """An operand of `gemm`, and a `Tile` that fragments load and store. The whole block calls its copies."""

    def __init__(self, rows: int, cols: int, dtype: str) -> None:
        trace, vector = Trace.required_by("SharedTile"), VECTOR_BYTES // T.dtype(dtype).bytes
        if rows < 1 or cols < 1 or cols % (2 * vector):
            raise ValueError(f"rows={rows}, cols={cols}: cols must be a positive multiple of {2 * vector}")
        # Padding avoids bank conflicts. The addresses of a swizzle take so many registers that gemm spills.
        pitch = cols + vector
        trace.take_shared(rows * pitch // vector * VECTOR_BYTES, f"a SharedTile of {rows}x{cols}")
        buffer = T.alloc_shared((rows, cols), dtype)
        T.annotate_layout({buffer: T.Layout(buffer.shape, lambda row, column: row * pitch + column)})
        super().__init__(buffer, shape=(rows, cols), vector=vector)

    @property
    def region(self) -> Any:
        rows, cols = self.extent
        return self.buffer if cols == self.buffer.shape[1] else self.buffer[0:rows, 0:cols]

    def narrowed(self, cols: int) -> "SharedTile":
        """The first `cols` columns, as the right operand of a product."""
        view = copy.copy(self)
        object.__setattr__(view, "shape", (self.extent[0], cols))
        return view

    def start_load(self, source: Tile) -> None:
        """Starts a copy by cp.async, which `wait_loads` completes. Past the edge of `source` come zeros."""

        def copy(row: Expr, column: Expr) -> None:
            address = T.access_ptr(source.buffer[source.index(row, column)], "r", self.vector)
            target = T.access_ptr(self.buffer[row, column], "w", self.vector)
            T.evaluate(T.ptx_cp_async(target, address, self.vector, source.contains(row, column)))

        self._require_copyable(source, "source")
        self._each_vector(copy)

    def store(self, target: Tile) -> None:
        """Copies to global memory, within the edges of `target`. Put a barrier between writes and this."""
        self._require_copyable(target, "target")
        self._each_vector(lambda row, column: self._store_vector(target, row, column))

    def widen(self, stored: "SharedTile", float8: str) -> None:
        """Fills this tile from one whose bytes are 8-bit floats. Put a barrier before and after."""
        dtype = self.buffer.dtype

        def address(tile: SharedTile, row: Expr, column: Expr) -> Expr:
            return T.call_extern("int32", "smem_ptr_to_uint", T.access_ptr(tile.buffer[row, column], "rw", 1))

        def move(row: Expr, column: Expr) -> None:
            addresses = address(stored, row, column // dtype.bytes), address(self, row, column)
            widen_vectors([addresses], float8, str(dtype))

        self._each_vector(move)

    @T.inline
    def _store_vector(self, target: Tile, row: Expr, column: Expr) -> None:
        if target.contains(row, column):
            for i in T.vectorized(self.vector):
                target.buffer[target.index(row, column + i)] = self.buffer[row, column + i]

    @T.inline
    def _each_vector(self, visit: Callable[[Expr, Expr], None]) -> None:
        """A thread keeps its place in the row for as long as it can, which leaves few addresses to compute.

        `T.Parallel` would take minutes to lower with run-time strides.
        """
        rows, vectors = self.extent[0], self.extent[1] // self.vector
        across = math.gcd(vectors, 8)
        down = T.get_thread_extent() // across
        for group in T.unroll(T.ceildiv(rows, down)):
            row = group * down + T.get_thread_binding() // across
            if row < rows:
                for step in T.unroll(vectors // across):
                    visit(row, (step * across + T.get_thread_binding() % across) * self.vector)

    def _require_copyable(self, tile: Tile, name: str) -> None:
        require_global(tile, name, str(self.buffer.dtype))
        require_whole_block("a SharedTile's copy")
        if T.get_thread_extent() % WARP or T.get_thread_extents()[1:] != [1, 1]:
            raise ValueError(f"for a SharedTile's copies, threads must be a multiple of {WARP}, along x")


def wait_loads() -> None:
    """Completes every `start_load`. It ends in a block barrier, so earlier reads of tiles are done too."""
    require_whole_block("wait_loads")
    T.evaluate(T.ptx_commit_group())
    T.evaluate(T.ptx_wait_group(0))
    T.evaluate(T.sync_threads())


def require_global(tile: Tile, name: str, dtype: str) -> None:
    """For the global side of a copy that moves 16 bytes at a time, and converts nothing."""
    if not isinstance(tile, Tile) or tile.buffer.scope() != "global":
        raise TypeError(f"{name} must be a Tile of one of the kernel's tensors: Tile(tensor, origin)")
    if tile.buffer.dtype != dtype:
        raise ValueError(
            f"{name} must be {dtype}, not {tile.buffer.dtype}: to convert, load or store a Fragment"
        )
    tile.require_vectors(VECTOR_BYTES // tile.buffer.dtype.bytes)
