"""The tiles of K and V that a tile of queries visits, and the cp.async pipeline that loads them."""

from collections.abc import Callable
from functools import partial

import tilelang.language as T

from attention.kernels.common.query_tiles import QueryTile
from attention.kernels.common.sequences import RowSet
from attention.kernels.sm80.operands import head_tile
from attention.kernels.sm80.row_pointer import RowPointer
from attention.kernels.specs import CudaSpec
from fused_softmax.blocks import SharedTile, Span, wait_loads
from fused_softmax.blocks.scalars import tiles_in
from fused_softmax.runtime.language.tracing import Expr, rolled, settled, when

Body = Callable[[Expr, SharedTile, Callable[[], SharedTile]], None]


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
    """V loads during Q K^T, and the next K during the softmax and P V."""

    def __init__(self, spec: CudaSpec, tile: QueryTile) -> None:
        super().__init__(tile, spec.keys)
        self.spec, self.args, self.q = spec, tile.scoring.args, head_tile(spec, spec.queries, spec.dim)
        self.k = head_tile(spec, spec.keys, spec.stored_width(spec.dim))  # where loads arrive
        sequence = tile.scoring.keys
        slot = None if sequence.pages else sequence.slot
        self._k_rows, self._v_rows = (
            RowPointer(x, slot=slot, head=tile.kv_head) for x in (self.args.k, self.args.v)
        )

    def start(self) -> None:
        """Starts the loads of Q and of the first K. Call it only if `count` is not 0."""
        self.q.start_load(self.tile.rows.of(self.args.q))
        self._load_keys(0, self.k)

    def run(self, body: Body) -> None:
        """Calls `body(step, keys, values)` in a loop. It must call `values()` after it has used the keys."""
        spec, v = self.spec, head_tile(self.spec, self.size, self.spec.stored_width(self.spec.value_dim))
        with rolled(self.count) as step:

            def values() -> SharedTile:
                wait_loads()
                self._load_keys(step + 1, self.k)
                return self._operand(v, spec.value_dim)

            wait_loads()
            v.start_load(self._v_rows.tile(self.rows(step)))
            body(step, self._operand(self.k, spec.dim), values)

    def _load_keys(self, step: Expr, into: SharedTile) -> None:
        with when(isinstance(step, int) or step < self.count):
            into.start_load(self._k_rows.tile(self.rows(step)))

    def _operand(self, loaded: SharedTile, dim: int) -> SharedTile:
        if not self.spec.variant.float8:
            return loaded
        widened = head_tile(self.spec, self.size, dim)
        widened.widen(loaded, self.spec.variant.float8)
        T.evaluate(T.sync_threads())
        return widened


class LatentStream(KeyStream):
    """V is part of K, so the next K loads into the other of two tiles."""

    def run(self, body: Body) -> None:
        spec = self.spec
        tiles = [self.k] if spec.variant.float8 else [self.k, head_tile(spec, self.size, spec.dim)]
        with rolled(tiles_in(self.count, len(tiles))) as turn:
            for number, loaded in enumerate(tiles):
                with when((step := turn * len(tiles) + number) < self.count):
                    wait_loads()
                    keys = self._operand(loaded, spec.dim)
                    self._load_keys(step + 1, tiles[number - 1])
                    body(step, keys, partial(keys.narrowed, spec.value_dim))


def key_stream(spec: CudaSpec, tile: QueryTile) -> KeyStream:
    return (LatentStream if spec.variant.latent else KeyStream)(spec, tile)
