"""Reads the block-sparse lists that plan/block_sparse.py makes from a block mask."""

from dataclasses import dataclass
from typing import Any

from fused_softmax.blocks.scalars import minimum
from fused_softmax.runtime.language.tracing import Buffer, Expr, settled


@dataclass(frozen=True)
class BlockList:
    """The block-sparse list of tiles that one tile must visit: a count, then each 2 * tile + is_partial."""

    lists: Buffer
    row: tuple[Expr, ...]

    @classmethod
    def of(cls, args: Any, batch: Expr, head: Expr, tile: Expr) -> "BlockList | None":
        """The list of one head's `tile`, or None if the kernel has no block mask."""
        if not hasattr(args, "block_lists"):
            return None
        index = zip((batch, head, tile), args.block_lists.shape, strict=False)
        return cls(args.block_lists, tuple(settled(minimum(i, size - 1)) for i, size in index))

    @property
    def count(self) -> Expr:
        return settled(self.lists[(*self.row, 0)])

    def tile(self, step: Expr) -> Expr:
        return settled(self.lists[(*self.row, step + 1)] >> 1)

    def is_partial(self, step: Expr) -> Expr:
        return self.lists[(*self.row, step + 1)] & 1 != 0
