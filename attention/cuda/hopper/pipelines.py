"""Shared memory that some warps fill and others read, with mbarriers in place of block-wide barriers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tilelang.language as T

from attention.cuda.hopper.roles import Roles
from attention.operands.sequences import RowSet
from fused_softmax.blocks.lanes import WARP
from fused_softmax.runtime.tracing import Buffer, Expr, when
from fused_softmax.runtime.wgmma import operand_tile


class Pipeline:
    """A ring of `stages`. Step `n` is filled, read and released in stage `n % stages`.

    `fillers` and `readers` count warps, each of which makes the calls as a whole.
    """

    def __init__(self, stages: int, fillers: int, readers: int) -> None:
        self.stages = stages
        self.full, self._empty = T.alloc_barrier([fillers] * stages), T.alloc_barrier([readers] * stages)

    def stage(self, step: Expr) -> Expr:
        return step % self.stages

    @contextmanager
    def filling(self, step: Expr) -> Iterator[Expr]:
        T.evaluate(T.mbarrier_wait_parity(self._empty[self.stage(step)], self._lap(step) ^ 1))
        yield self.stage(step)
        self._arrive(self.full, step)

    def wait(self, step: Expr) -> Expr:
        T.evaluate(T.mbarrier_wait_parity(self.full[self.stage(step)], self._lap(step)))
        return self.stage(step)

    def release(self, step: Expr) -> None:
        self._arrive(self._empty, step)

    def _lap(self, step: Expr) -> Expr:
        return step // self.stages % 2

    def _arrive(self, barriers: Buffer, step: Expr) -> None:
        T.evaluate(T.sync_warp())
        with when(T.shuffle_elect(WARP)):
            T.evaluate(T.mbarrier_arrive(barriers[self.stage(step)]))


class TileRing(Pipeline):
    """A pipeline of tiles that one warp loads by TMA, and that all the consumers read."""

    def __init__(self, roles: Roles, stages: int, rows: int, width: int, dtype: str) -> None:
        super().__init__(stages, 1, roles.consumer_warps)
        self.roles, self.rows, self.width = roles, rows, width
        allocate = T.alloc_shared if dtype == "float32" else operand_tile
        self.buffer = allocate((stages, rows, width) if stages > 1 else (rows, width), dtype)

    def load(self, step: Expr, tensor: Buffer, rows: RowSet) -> None:
        """The rows must be consecutive. What lies beyond the tensor becomes zero."""
        slot, first, head = rows.index(0)
        source = tensor[slot, first : first + self.rows, head, 0 : self.width]
        with self.filling(step) as stage:
            T.evaluate(T.tma_copy(source, self[step], barrier=self.full[stage]))

    def __getitem__(self, step: Expr) -> Buffer:
        return self.buffer[self.index(step, slice(None), slice(None))]

    def index(self, step: Expr, row: Any, column: Any) -> tuple[Any, ...]:
        return (self.stage(step), row, column) if self.stages > 1 else (row, column)

    def arrived(self, step: Expr) -> Buffer:
        self.wait(step)
        return self[step]

    @T.inline
    def clear_from(self, step: Expr, first_row: Expr) -> None:
        """TMA loads past a sequence's end, where a NaN would survive a weight of 0. All consumers call it."""
        if first_row < self.rows:
            self.wait(step)
            for turn in T.serial(T.ceildiv(self.rows * self.width, self.roles.consumers)):
                place = turn * self.roles.consumers + T.get_thread_binding()
                if place // self.width >= first_row and place // self.width < self.rows:
                    self.buffer[self.index(step, place // self.width, place % self.width)] = 0
            T.fence_proxy_async()
            self.roles.sync_consumers()
