"""Keeps the next keys and values on their way while the current ones are multiplied."""

import tilelang.language as T

from attention.kernels.common.query_tiles import QueryTile
from attention.kernels.common.sequences import RowSet
from attention.kernels.sm80.transfers import await_loads, shared_tile, start_load
from attention.kernels.specs import CudaSpec
from fused_softmax.blocks import Span
from fused_softmax.runtime.tracing import Buffer, Expr, settled


class KeyTiles:
    """The `count` tiles of keys that a tile of queries visits, one in each step."""

    def __init__(self, tile: QueryTile, size: int) -> None:
        self.tile, self.size = tile, size
        tiles = tile.keys.tiles(size)
        self.first = settled(tiles.start)
        self.count = tile.block_list.count if tile.block_list else settled(tiles.stop - tiles.start)

    def span(self, step: Expr) -> Span:
        number = self.tile.block_list.tile(step) if self.tile.block_list else self.first + step
        return Span(number * self.size, (number + 1) * self.size)

    def rows(self, step: Expr) -> RowSet:
        return self.tile.key_rows(self.span(step))


class KeyStream(KeyTiles):
    """Values load during the product with the keys, and the next keys during the softmax.

    Call `start()`. Then, in each step, ask for `keys(step)` and after them for `values(step)`.
    """

    def __init__(self, spec: CudaSpec, tile: QueryTile) -> None:
        self.args = tile.scoring.args
        self.q = shared_tile(spec, spec.queries, spec.dim)
        self.k, self.v = shared_tile(spec, spec.keys, spec.dim), shared_tile(spec, spec.keys, spec.value_dim)
        super().__init__(tile, spec.keys)

    @T.inline
    def start(self) -> None:
        if self.count > 0:
            start_load(self.args.q, self.tile.rows, self.q)
            start_load(self.args.k, self.rows(0), self.k)

    def keys(self, step: Expr) -> Buffer:
        await_loads()
        start_load(self.args.v, self.rows(step), self.v)
        return self.k

    @T.inline
    def values(self, step: Expr) -> Buffer:
        await_loads()
        if step + 1 < self.count:
            start_load(self.args.k, self.rows(step + 1), self.k)
        return self.v
