"""Accumulators for the backward pass, whose tiles can have fewer than 16 rows for each warp."""

import tilelang.language as T

from fused_softmax.blocks import Fragment, FragmentLayout, Tile
from fused_softmax.blocks.lanes import WARP
from fused_softmax.blocks.layout import MMA_ROWS
from fused_softmax.runtime.tracing import Buffer, Expr, threads_here


class Accumulator(Fragment):
    """Like `MmaFragment`, but warps that find no rows take strips of the columns, as under `FullRow`."""

    def __init__(self, rows: int, cols: int) -> None:
        threads = threads_here()
        lanes = min(threads, int(rows) // MMA_ROWS * WARP)
        self.shape, width = (int(rows), int(cols)), int(cols) * lanes // threads
        self.origin = 0, T.get_thread_binding() // lanes * width
        super().__init__(FragmentLayout.tensor_core(self.shape[0], width, lanes))

    def store_shared(self, tile: Buffer) -> None:
        self.store(Tile(tile, self.origin, vector=2))

    def _allocate(self) -> Buffer:
        strip = self.layout
        pinned = T.Fragment(
            self.shape,
            forward_thread_fn=lambda i, j: j // strip.cols * strip.lanes + strip.owner(i, j % strip.cols)[0],
            forward_index_fn=lambda i, j: strip.owner(i, j % strip.cols)[1],
        )
        buffer = T.alloc_fragment(self.shape, self.dtype)
        T.annotate_layout({buffer: pinned})
        return buffer

    def _index(self, register: Expr) -> tuple[Expr, ...]:
        return self.position(register)
