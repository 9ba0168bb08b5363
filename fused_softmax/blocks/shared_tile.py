"""A tile in shared memory, and its copies from and to global memory, on any GPU from sm_80 on.

ldmatrix reads 16 bytes from each of eight rows, and those must lie in different banks. A 16-bit tile is
swizzled for that: in a 128-byte line, row `r` keeps its vector `v` at place `v ^ r % 8`.

    row 0    0 1 2 3 4 5 6 7
    row 1    1 0 3 2 5 4 7 6
    row 2    2 3 0 1 6 7 4 5

A row that is no multiple of 128 bytes has shorter lines, and consecutive rows share a pattern. Other tiles
are read an element at a time, where a swizzle's addresses would cost more, so their rows are padded instead.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass

import tilelang.language as T

from fused_softmax.blocks.float8 import widen_vectors
from fused_softmax.blocks.lanes import WARP, opaque_thread
from fused_softmax.blocks.scalars import quotient, remainder
from fused_softmax.blocks.tile import Tile, require_matrix
from fused_softmax.runtime.language.inline_ptx import asm, shared_address
from fused_softmax.runtime.language.kernel import Trace, require_whole_block
from fused_softmax.runtime.language.tracing import Expr, settled, when
from fused_softmax.runtime.targets import VECTOR_BYTES

_BANK_VECTORS = 8  # the 16-byte vectors that the 32 banks hold side by side


class SharedTile(Tile):
    """A `Tile` in shared memory, swizzled or padded against bank conflicts: an operand of `gemm`.

    Fragments can load and store it like any tile. The whole block must call its copies. Barriers are yours
    to place: put `T.sync_threads()` between a store to the tile and a read of it, and between the last read
    and the next load.

    Args:
        rows, cols: The shape. A row must be a multiple of 32 bytes.
        dtype: The elements' dtype, by name.
        stages: How many such tiles to allocate, for a ring of buffers. With more than one, `rows` must be a
            multiple of 8.

    Raises:
        ValueError: The shape is not one of those, no GPU has that much shared memory, or the function is not
            decorated with `kernel`.

    Members:
        start_load, store, stage

    Example:
        operands = SharedTile(32, 32, "float16", stages=2)
        operands.stage(0).start_load(Tile(a))
        operands.stage(1).start_load(Tile(b))
        wait_loads()
        ...
        result.store(staging)
        T.sync_threads()
        staging.store(Tile(out))
    """

    def __init__(self, rows: int, cols: int, dtype: str, *, stages: int = 1) -> None:
        trace = Trace.required_by("SharedTile")
        element = T.dtype(dtype).bytes
        vector = VECTOR_BYTES // element
        if rows < 1 or cols < 1 or cols % (2 * vector):
            raise ValueError(f"rows={rows}, cols={cols}: cols must be a positive multiple of {2 * vector}")
        if stages > 1 and rows % _BANK_VECTORS:
            raise ValueError(f"rows={rows}: with several stages, make it a multiple of {_BANK_VECTORS}")
        is_swizzled = element == 2
        self.pitch = cols if is_swizzled else cols + vector  # the elements from one row to the next
        self.line = math.gcd(cols, _BANK_VECTORS * vector) if is_swizzled else vector  # in elements
        self.first_row: Expr = 0
        self.first_column = 0
        trace.take_shared(stages * rows * self.pitch * element, f"a SharedTile of {rows}x{cols}")
        buffer = T.alloc_shared((stages * rows, cols), dtype)
        super().__init__(buffer, shape=(rows, cols), vector=vector)
        T.annotate_layout({buffer: T.Layout(buffer.shape, self._layout)})

    def stage(self, number: Expr) -> "SharedTile":
        """Returns the tile of stage `number`, which may be a run-time value."""
        view = copy.copy(self)
        view.first_row = number * self.extent[0]
        return view

    def narrowed(self, cols: int, first: int = 0) -> "SharedTile":
        """`cols` columns from `first` on, which starts a swizzled line, as the right operand of a product."""
        view = copy.copy(self)
        view.first_column = self.first_column + first
        object.__setattr__(view, "shape", (self.extent[0], cols))
        return view

    def index(self, row: Expr, column: Expr) -> tuple[Expr, ...]:
        return self.first_row + row, self.first_column + column

    def address(self, row: Expr, column: Expr) -> Expr:
        """An element's byte address in shared memory."""
        return self.start + self.offset(row, column)

    @property
    def start(self) -> Expr:
        first = self.first_row * self.pitch + self.first_column
        return shared_address(self.buffer) + first * self.buffer.dtype.bytes

    def offset(self, row: Expr, column: Expr) -> Expr:
        """The bytes from `start` to an element."""
        if self.line > self.vector:
            column = column ^ (self._pattern(row) * self.vector)
        return (row * self.pitch + column) * self.buffer.dtype.bytes

    def cursor(self, row: Expr, column: Expr, strip: int) -> "Cursor":
        """Returns the addresses of a thread that starts at this element, early in a strip `strip` wide."""
        return Cursor(self, row, column, math.gcd(strip, self.line))

    def start_load(self, source: Tile) -> None:
        """Starts a copy from `source` by `cp.async`, which `wait_loads` completes.

        Beyond the edge of `source` come zeros.

        Raises:
            TypeError: `source` is no `Tile` in global memory.
            ValueError: `source` has another dtype, or cannot move in 16-byte vectors.
        """
        self._require_copyable(source, "source")
        element = self.buffer.dtype.bytes

        def copy_row(row: Expr, columns: list[Expr]) -> None:
            first = settled(source.row_address(row) + T.Cast("uint64", columns[0] * element))
            target = settled(self.address(row, columns[0]))
            step = self.extent[1] // len(columns) * element
            for number, column in enumerate(columns):
                places = f"[$0 + {number * step}], [$1 + {number * step}]"
                size = T.Select(source.contains(row, column), VECTOR_BYTES, 0)
                asm(f"cp.async.cg.shared.global {places}, {VECTOR_BYTES}, $2;", target, first, size)

        self._each_row(copy_row)

    def store(self, target: Tile) -> None:
        """Copies to the global `Tile` `target`, within its edges. It must qualify as for `start_load`."""
        self._require_copyable(target, "target")

        def store_row(row: Expr, columns: list[Expr]) -> None:
            for column in columns:
                with when(target.contains(row, column)), T.vectorized(self.vector) as i:
                    element = self.buffer[self.index(row, column + i)]
                    T.buffer_store(target.buffer, element, list(target.index(row, column + i)))

        self._each_row(store_row)

    def widen(self, stored: "SharedTile", float8: str) -> None:
        """Fills this tile from one whose bytes are 8-bit floats. Put a barrier before and after."""
        dtype = self.buffer.dtype

        def widen_row(row: Expr, columns: list[Expr]) -> None:
            for column in columns:
                source = stored.address(row, quotient(column, dtype.bytes))
                widen_vectors([(source, self.address(row, column))], float8, str(dtype))

        self._each_row(widen_row)

    def _pattern(self, row: Expr) -> Expr:
        """What the numbers of a row's vectors are XORed with."""
        vectors = self.line // self.vector
        return remainder(quotient(row, _BANK_VECTORS // vectors), vectors)

    def _layout(self, row: Expr, column: Expr) -> Expr:
        """`offset` in elements, for TileLang, which can reason about sums but not about XOR."""
        place = column // self.line * self.line + column % self.vector
        weight = self.vector
        pattern = row // (_BANK_VECTORS * self.vector // self.line) * self.vector
        while weight < self.line:
            place += (column // weight + pattern // weight) % 2 * weight
            weight *= 2
        return row * self.pitch + place

    def _each_row(self, visit: Callable[[Expr, list[Expr]], None]) -> None:
        """Calls `visit` with each of a thread's rows, and the first columns of its vectors in that row.

        A thread keeps its place in the line, which leaves few addresses to compute. `T.Parallel` would take
        minutes to lower with run-time strides.
        """
        rows = self.extent[0]
        vectors = self.extent[1] // self.vector
        across = math.gcd(vectors, _BANK_VECTORS)
        thread = opaque_thread()
        down = T.get_thread_extent() // across
        columns = [(first + remainder(thread, across)) * self.vector for first in range(0, vectors, across)]
        with T.unroll(-(-rows // down)) as group:
            row = group * down + quotient(thread, across)
            with when(rows % down == 0 or row < rows):
                visit(row, columns)

    def _require_copyable(self, tile: Tile, name: str) -> None:
        require_global(tile, name, str(self.buffer.dtype))
        require_whole_block("a SharedTile's copy")
        if T.get_thread_extent() % WARP or T.get_thread_extents()[1:] != [1, 1]:
            raise ValueError(f"for a SharedTile's copies, threads must be a multiple of {WARP}, along x")


@dataclass(frozen=True)
class Cursor:
    """A thread's addresses in a swizzled tile, each one XOR and a constant away from a common register."""

    tile: SharedTile
    row: Expr
    column: Expr
    aligned: int  # a power of two. The thread's strip starts at a multiple of so many columns

    def address(self, down: Expr, right: Expr) -> Expr:
        """Returns the address of the element `down` rows and `right` columns from the thread's first.

        Both are multiples of 8, and known at compile time.
        """
        tile = self.tile
        element = tile.buffer.dtype.bytes
        flipped = remainder(right, self.aligned)  # no bit of it is set in `column`, so XOR adds it
        in_line = remainder(right, tile.line)
        corner = tile.offset(self.row, self.column + in_line - flipped)
        return tile.start + (corner ^ (flipped * element)) + (down * tile.pitch + right - in_line) * element


def wait_loads() -> None:
    """Waits for every `SharedTile.start_load`, and ends in a barrier of the whole block.

    So after it, all threads have also finished their earlier reads of shared tiles.

    Raises:
        ValueError: Only some of the block's threads would reach the call.

    Example:
        k_tile.start_load(Tile(k, (step * TILE, 0)))
        v_tile.start_load(Tile(v, (step * TILE, 0)))
        wait_loads()
    """
    require_whole_block("wait_loads")
    T.evaluate(T.ptx_commit_group())
    T.evaluate(T.ptx_wait_group(0))
    T.evaluate(T.sync_threads())


def require_global(tile: Tile, name: str, dtype: str) -> None:
    """Checks the global side of a copy that moves 16 bytes at a time, and converts nothing."""
    if not isinstance(tile, Tile) or tile.buffer.scope() != "global":
        raise TypeError(f"{name} must be a Tile of one of the kernel's tensors: Tile(tensor, origin)")
    require_matrix(tile, name)
    if tile.buffer.dtype != dtype:
        raise ValueError(
            f"{name} must be {dtype}, not {tile.buffer.dtype}: to convert, load or store a Fragment"
        )
    tile.require_vectors(VECTOR_BYTES // tile.buffer.dtype.bytes)
