"""The cp.async pipeline that loads the tiles of K and V which a tile of queries visits."""

from collections.abc import Callable
from functools import partial

import tilelang.language as T

from attention.kernels.common.query_tiles import QueryTile
from attention.kernels.gpu.key_steps import KeySteps
from attention.kernels.sm80.operands import allocate
from attention.kernels.sm80.row_pointer import RowPointer
from attention.kernels.sm80.specs import StreamingSpec, TileShape
from fused_softmax.blocks import SharedTile, wait_loads
from fused_softmax.blocks.scalars import tiles_in
from fused_softmax.runtime.language.tracing import Expr, rolled, when

# One step, given its number and K. Once it has used K, it must call its last argument, which returns V.
Body = Callable[[Expr, SharedTile, Callable[[], SharedTile]], None]


class KeyStream(KeySteps):
    """Loads Q once, and K and V in every step."""

    def __init__(self, spec: StreamingSpec, tile: QueryTile) -> None:
        super().__init__(tile, spec.keys)
        self.spec = spec
        self.args = tile.scoring.args
        self.q = allocate(spec.tiles.q)
        self.k = allocate(spec.tiles.k)  # where loads arrive
        sequence = tile.scoring.keys
        slot = None if sequence.pages else sequence.slot
        self._k_rows = RowPointer(self.args.k, slot=slot, head=tile.kv_head)
        self._v_rows = RowPointer(self.args.v, slot=slot, head=tile.kv_head)

    def start(self) -> None:
        """Starts the loads of Q and of the first K. Call it only if `count` is not 0."""
        self.q.start_load(self.tile.rows.of(self.args.q))
        self._load_keys(0, self.k)

    def run(self, body: Body) -> None:
        """Calls `body` in a loop over the steps."""
        v = self.spec.tiles.v
        if v is None:
            self._run_latent(body)
        else:
            self._run_with_values(body, allocate(v))

    def _run_with_values(self, body: Body, v: SharedTile) -> None:
        """V loads during Q K^T, and the next K during the softmax and P V."""
        shapes = self.spec.tiles
        with rolled(self.count) as step:

            def values() -> SharedTile:
                wait_loads()
                self._load_keys(step + 1, self.k)
                return self._operand(v, shapes.widened_v)

            wait_loads()
            v.start_load(self._v_rows.tile(self.rows(step)))
            body(step, self._operand(self.k, shapes.widened_k), values)

    def _run_latent(self, body: Body) -> None:
        """V is part of K, so the next K loads into the other of two tiles, or once this one is widened."""
        shapes = self.spec.tiles
        tiles = [self.k] if shapes.next_k is None else [self.k, allocate(shapes.next_k)]
        with rolled(tiles_in(self.count, len(tiles))) as turn:
            for number, loaded in enumerate(tiles):
                step = turn * len(tiles) + number
                with when(step < self.count):
                    wait_loads()
                    keys = self._operand(loaded, shapes.widened_k)
                    self._load_keys(step + 1, tiles[number - 1])
                    body(step, keys, partial(keys.narrowed, self.spec.value_dim))

    def _load_keys(self, step: Expr, into: SharedTile) -> None:
        with when(isinstance(step, int) or step < self.count):
            into.start_load(self._k_rows.tile(self.rows(step)))

    def _operand(self, loaded: SharedTile, widened_shape: TileShape | None) -> SharedTile:
        """Returns a loaded tile in q's dtype, as a product needs it."""
        if widened_shape is None:
            return loaded
        widened = allocate(widened_shape)
        widened.widen(loaded, self.spec.variant.float8)
        T.evaluate(T.sync_threads())
        return widened
