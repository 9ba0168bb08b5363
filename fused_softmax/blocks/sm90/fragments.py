"""The fragments that wgmma gives and takes, and their stores to shared and global memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import tilelang.language as T

from fused_softmax.blocks.fragment import Fragment
from fused_softmax.blocks.lanes import WARP, WARPGROUP, lane
from fused_softmax.blocks.layout import MMA_ROWS, FragmentLayout
from fused_softmax.blocks.packed_fragment import GROUP, PackedFragment
from fused_softmax.blocks.register_tile import RegisterTile
from fused_softmax.blocks.sm90.copies import VECTOR
from fused_softmax.blocks.sm90.roles import Role, WarpRoles
from fused_softmax.blocks.sm90.swizzle import HALF, SwizzledTile
from fused_softmax.blocks.tile import Tile
from fused_softmax.runtime.language.inline_ptx import Registers, asm, opaque
from fused_softmax.runtime.language.tracing import Expr, rolled

ROWS = 64  # wgmma's m
DEPTH = 16  # its k
_MAX_COLS = 256  # its largest n


class Accumulator(Fragment):
    """A float32 `Fragment` on all consumer warpgroups: the result of `start_gemm`. Make it in a consumer.

    Args:
        roles: The kernel's `WarpRoles`.
        rows: 64 per consumer warpgroup. Or 64 in all: each warpgroup then has a strip of the columns, and row
            reductions are refused.
        cols: A multiple of 8 per warpgroup, up to 256.
        unroll: If False, `apply` is a loop over chunks of columns, and a warpgroup's columns must be a
            multiple of 16. That is slower, but a costly function does not spill.

    Raises:
        ValueError: `wgmma` has no such shape, or the caller is no consumer.

    Example:
        result = Accumulator(roles, 128, 128)  # 64 rows per warpgroup
        result.zero()
        ...
        result.store(Tile(out, vector=2))
    """

    def __init__(self, roles: WarpRoles, rows: int, cols: int, *, unroll: bool = True) -> None:
        roles.require(Role.CONSUMER, "an Accumulator")
        if rows not in (ROWS, ROWS * roles.consumers):
            raise ValueError(
                f"rows={rows}: wgmma takes {ROWS} rows on a warpgroup, so make rows "
                f"{ROWS * roles.consumers}, or change the number of consumers"
            )
        strips = roles.consumers * ROWS // rows
        step = GROUP if unroll else DEPTH
        if cols % (step * strips) or not 0 < cols <= _MAX_COLS * strips:
            raise ValueError(
                f"cols={cols}: wgmma needs a multiple of {step * strips} up to {_MAX_COLS * strips} here, so "
                "pad the tile, or split it between two accumulators"
            )
        self.roles = roles
        self._unroll = unroll
        self.parts = (rows // ROWS, strips)
        super().__init__(FragmentLayout.tensor_core(ROWS, cols // strips, WARPGROUP))
        self.origin = (0, roles.warpgroup * self.layout.cols) if strips > 1 else (roles.warpgroup * ROWS, 0)

    @contextmanager
    def each_chunk(self, *alike: RegisterTile) -> Iterator[tuple[int, Expr]]:
        """A loop that gives how many registers to work on, from register 0, and their chunk's first column.

        A loop cannot index registers, so each chunk is rotated to the front, here and in the `alike`.
        """
        count = self.layout.registers
        cols = self.layout.cols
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

    @property
    def _lanes_summing_columns(self) -> int:
        return WARP  # more would need the whole block's barrier, which the producers never reach

    def registers(self, access: str) -> Registers:
        return Registers(self.buffer, self.layout.registers, access=access)


class ReplicatedAccumulator(Accumulator):
    """A tile of 64 rows, all of which every consumer holds: the scores of a result that is in strips."""

    def __init__(self, roles: WarpRoles, rows: int, cols: int, *, unroll: bool = True) -> None:
        super().__init__(roles, rows * roles.consumers, cols, unroll=unroll)
        self.parts, self.origin = (1, 1), (0, 0)


class HalfFragment(PackedFragment):
    """An accumulator's current values, rounded to 16 bits: the left operand of `start_gemm`, or an output.

    Args:
        source: An `Accumulator`.
        dtype: "float16" or "bfloat16".

    Raises:
        TypeError: `source` does not have the tensor cores' layout.
        ValueError: `dtype` is another.

    Members:
        update, store

    Example:
        half = HalfFragment(values, "float16")
        half.store(a_tile)
        values.load(Tile(b))
        half.update()
        half.store(b_tile)
    """

    def store(self, target: Tile | SwizzledTile) -> None:
        """Writes the values to shared or global memory.

        Args:
            target: A `SwizzledTile` of the same shape and dtype. Or a global `Tile` of the same dtype, which
                is written within its edges in 16-byte vectors; a warpgroup's columns must then be a multiple
                of 32.
        """
        if isinstance(target, SwizzledTile):
            self._store_matrices(target)
        else:
            super().store(target)

    def _store_matrices(self, tile: SwizzledTile) -> None:
        """Stores by stmatrix, 16 columns at a time."""
        source = self.source
        cols = source.layout.cols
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
            address = tile.address + (corner ^ (in_line * HALF)) + tile.offset(0, first - in_line)
            matrices = Registers(self.buffer, 4, first // 4)
            asm("stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {$1};", address, matrices)
