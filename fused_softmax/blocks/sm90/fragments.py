"""The fragments that wgmma gives and takes, and their stores to shared and global memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import tilelang.language as T

from fused_softmax.blocks.fragment import Fragment
from fused_softmax.blocks.lanes import WARP, WARPGROUP
from fused_softmax.blocks.layout import MMA_ROWS, FragmentLayout
from fused_softmax.blocks.mma import HALF_TYPES
from fused_softmax.blocks.scores import Elementwise
from fused_softmax.blocks.shared_tile import require_global
from fused_softmax.blocks.sm90.copies import VECTOR, row_address
from fused_softmax.blocks.sm90.roles import WarpRoles, lane
from fused_softmax.blocks.sm90.swizzle import HALF, SwizzledTile
from fused_softmax.blocks.tile import Tile
from fused_softmax.runtime.inline_ptx import Registers, asm, opaque
from fused_softmax.runtime.tracing import Buffer, Expr, rolled, settled

ROWS, DEPTH, WIDEST = 64, 16, 256  # wgmma's m, k and largest n
PTX_TYPES = {"float16": "f16", "bfloat16": "bf16"}


class Accumulator(Fragment):
    """A float32 tile on all the consumers. Warpgroups take 64 rows each, or else strips of the columns.

    Without `unroll`, `apply` is a loop over chunks of columns: slower, but a costly function does not spill.
    """

    def __init__(self, roles: WarpRoles, rows: int, cols: int, *, unroll: bool = True) -> None:
        roles.require("consumer", "an Accumulator")
        if rows not in (ROWS, ROWS * roles.consumers):
            raise ValueError(
                f"rows={rows}: wgmma takes {ROWS} rows on a warpgroup, so make rows "
                f"{ROWS * roles.consumers}, or change the number of consumers"
            )
        strips, step = roles.consumers * ROWS // rows, 8 if unroll else DEPTH
        if cols % (step * strips) or not 0 < cols <= WIDEST * strips:
            raise ValueError(
                f"cols={cols}: wgmma needs a multiple of {step * strips} up to {WIDEST * strips} here, so "
                "pad the tile, or split it between two accumulators"
            )
        self.roles, self._unroll, self.parts = roles, unroll, (rows // ROWS, strips)
        super().__init__(FragmentLayout.tensor_core(ROWS, cols // strips, WARPGROUP))
        self.origin = (0, roles.warpgroup * self.layout.cols) if strips > 1 else (roles.warpgroup * ROWS, 0)

    def apply(self, function: Elementwise) -> None:
        with self.each_chunk() as (count, first_column), T.unroll(count) as register:
            row, column = self.position(register)
            self[register] = function(self[register], row, column + first_column)

    @contextmanager
    def each_chunk(self, *alike: "Accumulator") -> Iterator[tuple[int, Expr]]:
        """A loop that gives how many registers to work on, from register 0, and their chunk's first column.

        A loop cannot index registers, so each chunk is rotated to the front, here and in the `alike`.
        """
        count, cols = self.layout.registers, self.layout.cols
        if self._unroll:
            yield count, 0
            return
        width = 32 if cols >= 128 and cols % 32 == 0 else 16
        with rolled(cols // width) as chunk:
            yield width // 2, chunk * width
            for fragment in (self, *alike):
                before = T.alloc_local((count,), "float32")
                with T.unroll(count) as register:
                    T.buffer_store(before, fragment[register], [register])
                with T.unroll(count) as register:
                    fragment[register] = before[(register + width // 2) % count]

    def registers(self, access: str) -> Registers:
        return Registers(self.buffer, self.layout.registers, access=access)


class ReplicatedAccumulator(Accumulator):
    """A tile of 64 rows, all of which every consumer computes: the scores of a result that is in strips."""

    def __init__(self, roles: WarpRoles, rows: int, cols: int, *, unroll: bool = True) -> None:
        super().__init__(roles, rows * roles.consumers, cols, unroll=unroll)
        self.parts, self.origin = (1, 1), (0, 0)


class HalfFragment:
    """An accumulator's values rounded to 16 bits, two in a register: wgmma's left operand, or a result."""

    def __init__(self, source: Fragment, dtype: str) -> None:
        layout = source.layout if isinstance(source, Fragment) and source.dtype == "float32" else None
        if not layout or (layout.rows_per_lane, layout.row_jump, layout.run, layout.lanes_per_row) != (
            2,
            8,
            2,
            4,
        ):
            raise TypeError("source must be an Accumulator")
        if dtype not in HALF_TYPES:
            raise ValueError(f"dtype must be float16 or bfloat16, not {dtype}")
        self.source, self.dtype, self.count = source, dtype, layout.registers // 2
        self.buffer = T.alloc_local((self.count,), "uint32")
        self.update()

    def update(self) -> None:
        """Takes the accumulator's current values."""
        with T.unroll(self.count) as pair:
            low, high = self.source[2 * pair], self.source[2 * pair + 1]
            convert = f"cvt.rn.{PTX_TYPES[self.dtype]}x2.f32 $r, $0, $1;"
            T.buffer_store(self.buffer, asm(convert, high, low, result="uint32", pure=True), [pair])

    def store(self, target: Tile | SwizzledTile) -> None:
        """Stores to global memory, within the tile's edges, or to a whole tile in shared memory."""
        if isinstance(target, SwizzledTile):
            self._store_shared(target)
        else:
            self._store_global(target)

    def _store_shared(self, tile: SwizzledTile) -> None:
        """Stores by stmatrix, 16 columns at a time."""
        source, cols = self.source, self.source.layout.cols
        if (tile.rows, tile.cols, tile.dtype) != (*source.shape, self.dtype):
            raise ValueError(
                f"target must be {source.shape[0]}x{source.shape[1]} of {self.dtype}, like the fragment, "
                f"not {tile.rows}x{tile.cols} of {tile.dtype}"
            )
        if cols % DEPTH or (cols % tile.line and tile.line % cols):
            raise ValueError(
                f"strips of {cols} columns would start inside target's lines of {tile.line}: make them "
                "16 columns or a multiple of 32, and give target swizzle=64"
            )
        top, left = source.origin
        row = top + source.lane // WARP * MMA_ROWS + lane() % MMA_ROWS
        corner = opaque(tile.swizzled_offset(row, left + lane() // MMA_ROWS * VECTOR))
        for first in range(0, cols, DEPTH):
            in_line = first % tile.line
            address = tile.address + (corner ^ in_line * HALF) + tile.offset(0, first - in_line)
            matrices = Registers(self.buffer, 4, first // 4)
            asm("stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {$1};", address, matrices)

    def _store_global(self, tile: Tile) -> None:
        """Stores 16 bytes from each lane. Shuffles gather them, so no shared memory is held up."""
        require_global(tile, "target", self.dtype)
        source, words, width = self.source, T.alloc_local((4,), "uint32"), 4 * VECTOR
        if source.layout.cols % width:
            raise ValueError(
                f"a warpgroup has {source.layout.cols} columns, and this store needs a multiple of {width}: "
                "use the Accumulator's own store"
            )
        column = opaque(source.origin[1] + lane() % 4 * VECTOR)
        store = "{ .reg .pred exists; setp.ne.s32 exists, $2, 0; @exists st.global.v4.b32 [$0], {$1}; }"
        with source.each_slot() as slot:
            row = opaque(source.row(slot))
            start = settled(row_address(tile, row) + T.Cast("uint64", column * HALF))
            with T.unroll(source.layout.cols // width) as group:
                with T.unroll(4) as word:
                    T.buffer_store(words, self.buffer[(4 * group + word) * 2 + slot], [word])
                _transpose_in_quad(words)
                exists = tile.contains(row, column + group * width)
                asm(store, start + T.Cast("uint64", group * width * HALF), Registers(words, 4), exists)


def _transpose_in_quad(words: Buffer) -> None:
    """Word `i` of lane `j` becomes word `j` of lane `i`, among four lanes."""
    for distance, pairs in ((1, ((0, 1), (2, 3))), (2, ((0, 2), (1, 3)))):
        is_upper = lane() & distance != 0
        for low, high in pairs:
            other = settled(T.shfl_xor(T.Select(is_upper, words[low], words[high]), distance))
            T.buffer_store(words, T.Select(is_upper, other, words[low]), [low])
            T.buffer_store(words, T.Select(is_upper, words[high], other), [high])
