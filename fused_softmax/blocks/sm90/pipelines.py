"""Shared memory that one warp fills and others read, with mbarriers in place of block-wide barriers."""

import tilelang.language as T

from fused_softmax.blocks.lanes import WARP, lane
from fused_softmax.blocks.scalars import tiles_in
from fused_softmax.blocks.shared_tile import require_global
from fused_softmax.blocks.sm90.copies import gather_rows, load_box
from fused_softmax.blocks.sm90.roles import Role, WarpRoles
from fused_softmax.blocks.sm90.shared import MBARRIER_BYTES, SharedMemory
from fused_softmax.blocks.sm90.swizzle import SwizzledTile
from fused_softmax.blocks.tile import Tile
from fused_softmax.runtime.language.inline_ptx import asm
from fused_softmax.runtime.language.tracing import Expr

_MAX_TMA_ROWS = 256  # of a box
_MAX_TMA_RANK = 5


class Pipeline:
    """A ring of `stages`. Step `n` is filled, read and released in stage `n % stages`.

    Each of `writers` warps calls `acquire` and `commit`. Each of `readers` warps calls `wait` and `release`.
    Lane 0 arrives for its warp, whose other lanes must be done by then.
    """

    def __init__(self, memory: SharedMemory, stages: int, readers: int, writers: int = 1) -> None:
        self.stages = stages
        self._full = memory.mbarriers(stages, writers)
        self._empty = memory.mbarriers(stages, readers)

    def stage(self, step: Expr) -> Expr:
        return T.Cast("int32", T.Cast("uint32", step) % self.stages)

    def full(self, step: Expr) -> Expr:
        """The mbarrier that a copy into the stage reports to."""
        return self._full + MBARRIER_BYTES * self.stage(step)

    def acquire(self, step: Expr) -> None:
        _wait(self._empty + MBARRIER_BYTES * self.stage(step), self._phase(step) ^ 1)

    def commit(self, step: Expr, tma_bytes: int = 0) -> None:
        """Marks the stage full once `tma_bytes` have arrived. Commit before starting those copies."""
        _arrive(self.full(step), tma_bytes)

    def wait(self, step: Expr) -> None:
        _wait(self.full(step), self._phase(step))

    def release(self, step: Expr) -> None:
        _arrive(self._empty + MBARRIER_BYTES * self.stage(step))

    def _phase(self, step: Expr) -> Expr:
        return (T.Cast("uint32", step) // self.stages) & 1


class TilePipeline(Pipeline):
    """A ring of `SwizzledTile`s with their mbarriers, which one producer warp loads and all consumers read.

    Steps count from 0 without a gap, and each side takes them in order. `pipeline[step]` is a step's tile,
    which is valid between `wait` and `release`. Make the pipeline before `roles.run`.

    Args:
        roles, rows, cols, dtype, swizzle: As in `SwizzledTile`.
        stages: How many steps the producer can be ahead of the consumers.

    Raises:
        ValueError: As in `SwizzledTile`.

    Members:
        load, wait, arrived, release

    Example:
        @T.macro
        def produce(pipeline, tensor):
            for step in rolled(T.ceildiv(depth, 64)):
                pipeline.load(step, Tile(tensor, (0, step * 64)))

        @T.macro
        def consume(roles, a_tiles, b_tiles, out):
            ...
            for step in rolled(T.ceildiv(depth, 64)):
                start_gemm(result, a_tiles.arrived(step), b_tiles.arrived(step), transpose_b=True)
                wait_gemm(result)
                a_tiles.release(step)
                b_tiles.release(step)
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
        self._roles = roles
        self.tile = SwizzledTile(roles, rows, cols, dtype, stages=stages, swizzle=swizzle)
        super().__init__(roles.memory, stages, *self._readers_and_writers())

    def __getitem__(self, step: Expr) -> SwizzledTile:
        return self.tile[self.stage(step)]

    def load(self, step: Expr, source: Tile, extra_bytes: int = 0) -> None:
        """In a producer, waits for a free stage and fills it, with zeros beyond the edge of `source`.

        Args:
            step: The number of this load.
            source: A global `Tile` of the pipeline's dtype. TMA loads it, for up to 256 rows of a tensor of
                up to 5 dimensions. TMA knows only a tensor's own edges, so a tile that has a `shape` or is
                gathered is loaded by `cp.async`, which is slower.
            extra_bytes: Internal: bytes that the caller loads itself, and that the stage also waits for.
        """
        self._roles.require(Role.PRODUCER, "a pipeline's load")
        require_global(source, "source", self.tile.dtype)
        if source.shape:
            self.acquire(step)
            gather_rows(self[step], source)
            self.commit(step, extra_bytes)
            return
        rank = len(source.buffer.shape)
        if self.tile.rows > _MAX_TMA_ROWS or rank > _MAX_TMA_RANK or source.axes[1] % rank != rank - 1:
            raise ValueError(
                f"TMA loads up to {_MAX_TMA_ROWS} rows of a tensor of up to {_MAX_TMA_RANK} dimensions, "
                "whose last holds the columns: change source or the rows, or give source a shape, to use "
                "cp.async"
            )
        self.expect(step, extra_bytes)
        load_box(self[step], 0, self.tile.rows, source, self.full(step))

    def gather_ahead(self, step: Expr, source: Tile, extra_bytes: int = 0) -> None:
        """Like `load` of gathered rows, but looks all of them up while the stage is still in use.

        That takes two registers for every 32 rows, which a producer with only 24 does not have.
        """
        gather_rows(self[step], source, tiles_in(self.tile.rows, WARP), lambda: self.acquire(step))
        self.commit(step, extra_bytes)

    def expect(self, step: Expr, extra_bytes: int = 0) -> None:
        """Waits for a free stage, and announces a whole tile by TMA."""
        self.acquire(step)
        self.commit(step, self.tile.bytes + extra_bytes)
        T.evaluate(T.sync_warp())

    def wait(self, step: Expr) -> None:
        """In a consumer, waits until the tile of `step` has arrived.

        Example:
            q.wait(task)
            ...
            start_gemm(s, q[task], k.arrived(n), transpose_b=True, clear=True)
        """
        self._roles.require(Role.CONSUMER, "a pipeline's wait")
        super().wait(step)

    def arrived(self, step: Expr) -> SwizzledTile:
        """In a consumer, waits for the tile of `step`, and returns it as a `SwizzledTile`."""
        self.wait(step)
        return self[step]

    def release(self, step: Expr) -> None:
        """In a consumer, frees the stage of `step`. `wait_gemm` must have completed the products on it."""
        self._roles.require(Role.CONSUMER, "a pipeline's release")
        super().release(step)

    def _readers_and_writers(self) -> tuple[int, int]:
        return self._roles.consumer_warps, 1


def _wait(mbarrier: Expr, phase: Expr) -> None:
    attempt = "mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;"
    asm(f"{{ .reg .pred done; again: {attempt} @!done bra again; }}", mbarrier, phase)


def _arrive(mbarrier: Expr, tma_bytes: int = 0) -> None:
    if tma_bytes:
        arrive = f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {tma_bytes};"
    else:
        arrive = "mbarrier.arrive.shared::cta.b64 _, [$0];"
    asm(f"{{ .reg .pred leads; setp.eq.s32 leads, $1, 0; @leads {arrive} }}", mbarrier, lane())
