"""The tiles of K and V that a tile of queries visits, and the cp.async pipeline that loads them."""

from collections.abc import Callable
from functools import partial

import tilelang.language as T

from attention.kernels.common.query_tiles import QueryTile
from attention.kernels.common.sequences import RowSet
from attention.kernels.specs import CudaSpec, tile_width
from fused_softmax.blocks import SharedTile, Span, float32_mma, gemm, wait_loads
from fused_softmax.runtime.tracing import Expr, settled


def head_tile(spec: CudaSpec, rows: int, dim: int) -> SharedTile:
    return SharedTile(rows, tile_width(dim), spec.variant.dtype)


def gemm_for(spec: CudaSpec, mirrored: bool = False) -> Callable[..., None]:
    """`mirrored` gives K Q^T the bits of Q K^T. In 16 bits it has them anyway."""
    return partial(float32_mma.gemm, mirrored=mirrored) if spec.variant.dtype == "float32" else gemm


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
    """V loads during Q K^T, and the next K during the softmax and P V.

    Call `start()`. Then, in each step, ask for `keys(step)` and after them for `values(step)`.
    """

    def __init__(self, spec: CudaSpec, tile: QueryTile) -> None:
        self.args = tile.scoring.args
        self.q = head_tile(spec, spec.queries, spec.dim)
        self.k, self.v = head_tile(spec, spec.keys, spec.dim), head_tile(spec, spec.keys, spec.value_dim)
        super().__init__(tile, spec.keys)

    @T.inline
    def start(self) -> None:
        if self.count > 0:
            self.q.start_load(self.tile.rows.of(self.args.q))
            self.k.start_load(self.rows(0).of(self.args.k))

    def keys(self, step: Expr) -> SharedTile:
        wait_loads()
        self.v.start_load(self.rows(step).of(self.args.v))
        return self.k

    @T.inline
    def values(self, step: Expr) -> SharedTile:
        wait_loads()
        if step + 1 < self.count:
            self.k.start_load(self.rows(step + 1).of(self.args.k))
        return self.v
