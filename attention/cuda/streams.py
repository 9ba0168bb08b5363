"""Two ways to keep the next keys and values on their way while the current ones are multiplied."""

from typing import Any

import tilelang.language as T

from attention.cuda.transfers import Head, await_loads
from attention.specs import CudaSpec, tile_width
from fused_softmax.blocks import Span
from fused_softmax.runtime.tracing import Buffer, Expr, settled


class KeyStream:
    """In each of `steps()`, ask for `keys(step)` and then `values(step)`."""

    def __init__(self, spec: CudaSpec, k: Head, v: Head, visible: Span) -> None:
        self.spec, self.k, self.v = spec, k, v
        self.k_tile = T.alloc_shared((spec.keys, tile_width(spec.dim)), spec.variant.dtype)
        self.v_tile = T.alloc_shared((spec.keys, tile_width(spec.dim)), spec.variant.dtype)
        tiles = visible.tiles(spec.keys)
        self.first, self.count = settled(tiles.start), settled(tiles.stop - tiles.start)

    def span(self, step: Expr) -> Span:
        return Span((self.first + step) * self.spec.keys, (self.first + step + 1) * self.spec.keys)


class TmaStream(KeyStream):
    """TileLang moves these copies to a producer warpgroup, which runs two tiles ahead."""

    def load_queries(self, q: Head, first: Expr, tile: Buffer) -> None:
        T.evaluate(T.annotate_producer_reg_dealloc(24))  # the producer gives its registers to the consumers
        T.evaluate(T.annotate_consumer_reg_alloc(240))
        q.load_by_tma(first, tile)

    def steps(self) -> Any:
        # Only the first step waits for the queries, so there must be one, if wholly masked.
        return T.Pipelined(T.max(self.count, 1), num_stages=2)

    def keys(self, step: Expr) -> Buffer:
        self.k.load_by_tma(self.span(step).start, self.k_tile)
        return self.k_tile

    def values(self, step: Expr) -> Buffer:
        self.v.load_by_tma(self.span(step).start, self.v_tile)
        return self.v_tile


class AsyncStream(KeyStream):
    """Values load during the product with the keys, and the next keys during the softmax."""

    @T.inline
    def load_queries(self, q: Head, first: Expr, tile: Buffer) -> None:
        if self.count > 0:
            q.start_load(first, tile)
            self.k.start_load(self.span(0).start, self.k_tile)

    def steps(self) -> Any:
        return T.serial(self.count)

    def keys(self, step: Expr) -> Buffer:
        await_loads(self.spec.wgmma)
        self.v.start_load(self.span(step).start, self.v_tile)
        return self.k_tile

    @T.inline
    def values(self, step: Expr) -> Buffer:
        await_loads(self.spec.wgmma)
        if step + 1 < self.count:
            self.k.start_load(self.span(step + 1).start, self.k_tile)
        return self.v_tile
