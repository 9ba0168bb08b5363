"""wgmma's operands in shared memory."""

import copy

from fused_softmax.blocks.mma import HALF_TYPES
from fused_softmax.blocks.sm90.roles import WarpRoles
from fused_softmax.runtime.language.tracing import Expr, settled

HALF = 2  # bytes in an element of a swizzled tile


class SwizzledTile:
    """A 16-bit operand of `start_gemm` in shared memory, laid out as TMA writes and `wgmma` reads it.

    The columns are cut into panels, one after the other, whose lines have `swizzle` bytes. A line's 16-byte
    chunks are permuted, so that a column of chunks covers all banks. Make the tile before `roles.run`.

    Args:
        roles: The kernel's `WarpRoles`.
        rows: A multiple of 16.
        cols: A multiple of 32.
        dtype: "float16" or "bfloat16".
        stages: How many copies of the tile to allocate. `tile[stage]` is one of them.
        swizzle: 64 or 128 bytes. None takes the wider one that divides a row.

    Raises:
        ValueError: An argument is not one of those, no GPU has that much shared memory, or `roles.run` has
            been called.

    Example:
        a_tile = SwizzledTile(roles, 64, 64, "float16")
    """

    def __init__(
        self,
        roles: WarpRoles,
        rows: int,
        cols: int,
        dtype: str,
        *,
        stages: int = 1,
        swizzle: int | None = None,
    ) -> None:
        if swizzle is None:
            swizzle = 64 if cols * HALF % 128 else 128
        if dtype not in HALF_TYPES:
            raise ValueError(f"dtype must be float16 or bfloat16, not {dtype}")
        if swizzle not in (64, 128):
            raise ValueError(f"swizzle must be 64 or 128 bytes, not {swizzle}")
        if min(rows, cols, stages) < 1 or rows % 16 or cols * HALF % swizzle:
            raise ValueError(
                f"rows={rows}, cols={cols}, stages={stages}: all must be positive, rows a multiple of 16 and "
                f"cols of {swizzle // HALF}. Loads pad a narrower tensor with zeros"
            )
        self.rows = rows
        self.cols = cols
        self.dtype = dtype
        self.line = swizzle // HALF  # the columns of a panel
        self.bytes = rows * cols * HALF  # of one stage
        self.stage: Expr = 0
        self.first_stage = roles.memory.allocate(stages * self.bytes, f"a tile of {stages}x{rows}x{cols}")

    def __getitem__(self, stage: Expr) -> "SwizzledTile":
        view = copy.copy(self)
        view.stage = stage
        return view

    def narrowed(self, cols: int) -> "SwizzledTile":
        """The first `cols` columns, for a product with an operand that is padded less."""
        view = copy.copy(self)
        view.cols = min(cols, self.cols)
        return view

    @property
    def address(self) -> Expr:
        return self.first_stage + self.stage * self.bytes

    def offset(self, row: Expr, column: Expr) -> Expr:
        """An element's offset in bytes before the swizzle, which TMA and wgmma apply themselves."""
        return ((column // self.line * self.rows + row) * self.line + column % self.line) * HALF

    def swizzled_offset(self, row: Expr, column: Expr) -> Expr:
        """An element's true offset in bytes. Bits 7 and up of `offset` are XORed into its chunk's number."""
        offset = settled(self.offset(row, column))
        return settled(offset ^ ((offset >> 3) & (self.line * HALF - 16)))
