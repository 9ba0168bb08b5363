"""wgmma's operands in shared memory."""

import copy

from fused_softmax.blocks.mma import HALF_TYPES
from fused_softmax.blocks.sm90.roles import WarpRoles
from fused_softmax.runtime.language.tracing import Expr, settled

HALF = 2  # bytes in an element of a swizzled tile


class SwizzledTile:
    """16-bit elements as TMA writes and wgmma reads them: panels of `line` columns, one after the other.

    A line is `swizzle` bytes. Its 16-byte chunks are permuted, so that a column of them covers all banks.
    There are `stages` copies of the tile, and `tile[stage]` is one of them.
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
        swizzle = (64 if cols % 64 else 128) if swizzle is None else swizzle
        if dtype not in HALF_TYPES:
            raise ValueError(f"dtype must be float16 or bfloat16, not {dtype}")
        if swizzle not in (64, 128):
            raise ValueError(f"swizzle must be 64 or 128 bytes, not {swizzle}")
        if min(rows, cols, stages) < 1 or rows % 16 or cols * HALF % swizzle:
            raise ValueError(
                f"rows={rows}, cols={cols}, stages={stages}: all must be positive, rows a multiple of 16 and "
                f"cols of {swizzle // HALF}. Loads pad a narrower tensor with zeros"
            )
        self.rows, self.cols, self.dtype, self.line = rows, cols, dtype, swizzle // HALF
        self.bytes, self.stage = rows * cols * HALF, 0
        self.first_stage = roles.memory.allocate(stages * self.bytes, f"a tile of {stages}x{rows}x{cols}")

    def __getitem__(self, stage: Expr) -> "SwizzledTile":
        return self._view(stage=stage)

    def narrowed(self, cols: int) -> "SwizzledTile":
        """The first `cols` columns, for a product with an operand that is padded less."""
        return self._view(cols=min(cols, self.cols))

    @property
    def address(self) -> Expr:
        return self.first_stage + self.stage * self.bytes

    def offset(self, row: Expr, column: Expr) -> Expr:
        """An element's offset in bytes before the swizzle, which TMA and wgmma apply themselves."""
        return ((column // self.line * self.rows + row) * self.line + column % self.line) * HALF

    def swizzled_offset(self, row: Expr, column: Expr) -> Expr:
        offset = settled(self.offset(row, column))
        return settled(offset ^ (offset >> 3 & self.line * HALF - 16))

    def _view(self, **changes: Expr) -> "SwizzledTile":
        view = copy.copy(self)
        vars(view).update(changes)
        return view
