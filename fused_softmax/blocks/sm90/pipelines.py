"""Shared memory that one warp fills and others read, with mbarriers in place of block-wide barriers."""

import tilelang.language as T

from fused_softmax.blocks.sm90.roles import lane
from fused_softmax.blocks.sm90.shared import SharedMemory, SwizzledTile
from fused_softmax.runtime.inline_ptx import asm
from fused_softmax.runtime.tracing import Expr


class Pipeline:
    """A ring of `stages`. Step `n` is filled, read and released in stage `n % stages`.

    The producer warp calls `acquire`, then `commit`. Each of `readers` warps calls `wait`, then `release`.
    Lane 0 arrives for its warp, whose other lanes must be done by then.
    """

    def __init__(self, memory: SharedMemory, stages: int, readers: int) -> None:
        self.stages = stages
        self._full, self._empty = memory.mbarriers(stages, 1), memory.mbarriers(stages, readers)

    def stage(self, step: Expr) -> Expr:
        return T.Cast("int32", T.Cast("uint32", step) % self.stages)

    def full(self, step: Expr) -> Expr:
        """The mbarrier that a copy into the stage reports to."""
        return self._full + 8 * self.stage(step)

    def acquire(self, step: Expr) -> None:
        _wait(self._empty + 8 * self.stage(step), self._phase(step) ^ 1)

    def commit(self, step: Expr, coming_bytes: int = 0) -> None:
        """The stage is full once that many bytes have arrived by TMA. Commit before starting those copies."""
        _arrive(self.full(step), coming_bytes)

    def wait(self, step: Expr) -> None:
        _wait(self.full(step), self._phase(step))

    def release(self, step: Expr) -> None:
        _arrive(self._empty + 8 * self.stage(step))

    def _phase(self, step: Expr) -> Expr:
        return T.Cast("uint32", step) // self.stages & 1


class TilePipeline(Pipeline):
    """A pipeline of wgmma operands. `pipeline[step]` is a step's tile."""

    def __init__(
        self, memory: SharedMemory, stages: int, readers: int, shape: tuple[int, int, int], dtype: str
    ) -> None:
        super().__init__(memory, stages, readers)
        self.tile = SwizzledTile.allocate(memory, stages, shape, dtype)

    def __getitem__(self, step: Expr) -> SwizzledTile:
        return self.tile.at(self.stage(step))

    def arrived(self, step: Expr) -> SwizzledTile:
        self.wait(step)
        return self[step]


def _wait(mbarrier: Expr, phase: Expr) -> None:
    attempt = "mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;"
    asm(f"{{ .reg .pred done; again: {attempt} @!done bra again; }}", mbarrier, phase)


def _arrive(mbarrier: Expr, coming_bytes: int = 0) -> None:
    form, count = (".expect_tx", f", {coming_bytes}") if coming_bytes else ("", "")
    arrive = f"mbarrier.arrive{form}.shared::cta.b64 _, [$0]{count};"
    asm(f"{{ .reg .pred leads; setp.eq.s32 leads, $1, 0; @leads {arrive} }}", mbarrier, lane())
