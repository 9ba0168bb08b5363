"""A two-dimensional window onto a buffer in global or shared memory."""

from dataclasses import dataclass

import tilelang.language as T

from fused_softmax.blocks.scalars import all_of, minimum
from fused_softmax.runtime.tracing import Buffer, Expr


@dataclass(frozen=True)
class Tile:
    """The elements of `buffer` from the index `origin` on, with rows and columns along `axes`.

    The buffer may have any rank and strides. The tile ends where the buffer does, or after `shape`.
    `vector` promises that addresses and the number of columns are multiples of that many elements,
    which then move in one instruction.
    """

    buffer: Buffer
    origin: tuple[Expr, ...] | None = None
    axes: tuple[int, int] = (-2, -1)
    shape: tuple[Expr, Expr] | None = None
    vector: int = 1

    def __post_init__(self) -> None:
        if self.origin is not None and len(self.origin) != len(self.buffer.shape):
            raise ValueError(
                f"origin must have one index for each of the buffer's {len(self.buffer.shape)} dimensions"
            )

    def index(self, row: Expr, column: Expr) -> tuple[Expr, ...]:
        index = list(self.origin or [0] * len(self.buffer.shape))
        index[self.axes[0]] += row
        index[self.axes[1]] += column
        return tuple(index)

    def contains(self, row: Expr, column: Expr) -> Expr:
        corner = self.index(0, 0)
        # 32-bit comparisons are half the work, also where the buffer is longer than that.
        to_edge = [
            T.cast(minimum(self.buffer.shape[axis] - corner[axis], 2**31 - 1), "int32") for axis in self.axes
        ]
        rows, cols = self.shape or to_edge
        return all_of(row < rows, column < cols)
