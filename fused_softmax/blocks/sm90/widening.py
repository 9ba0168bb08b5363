"""Operands that are stored as 8-bit floats. A second producer warpgroup widens them in shared memory."""

import math

import tilelang.language as T

from fused_softmax.blocks.float8 import widen_vectors
from fused_softmax.blocks.lanes import WARP, WARPGROUP
from fused_softmax.blocks.sm90.copies import VECTOR
from fused_softmax.blocks.sm90.pipelines import Pipeline, TilePipeline
from fused_softmax.blocks.sm90.roles import WarpRoles
from fused_softmax.blocks.sm90.shared import fence_proxy_async
from fused_softmax.blocks.sm90.swizzle import HALF
from fused_softmax.runtime.language.tracing import Expr, settled

WIDENING_WARPS = WARPGROUP // WARP


class WideningRoles(WarpRoles):
    """`WarpRoles` with a second producer warpgroup, which widens."""

    _producers = 2


class StoredPipeline(TilePipeline):
    """The tiles as they are loaded, with two 8-bit floats in each element."""

    def _readers_and_writers(self) -> tuple[int, int]:
        return WIDENING_WARPS, 1


class WidenedPipeline(TilePipeline):
    """The tiles in 16 bits, which the widening warps fill from a `StoredPipeline`."""

    def fill(self, step: Expr, stored: TilePipeline, float8: str) -> None:
        """Widens a step's tile. A whole producer warpgroup calls it."""
        source = stored[step]
        target = self[step]
        thread = T.get_thread_binding() % WARPGROUP
        across = math.gcd(target.cols // VECTOR, 16)  # lanes
        down = WARPGROUP // across
        at_once = 8 if self._roles.consumers == 1 else 4  # loads in flight, each in registers of its own
        Pipeline.wait(stored, step)
        self.acquire(step)
        with T.unroll(target.cols // VECTOR // across) as strip:
            row = thread // across
            column = (strip * across + thread % across) * VECTOR
            read = settled(source.address + source.swizzled_offset(row, column // HALF))
            written = settled(target.address + target.swizzled_offset(row, column))
            # The swizzle repeats after `down` rows.
            moves = [
                (read + source.offset(r, 0), written + target.offset(r, 0))
                for r in range(0, target.rows, down)
            ]
            for first in range(0, len(moves), at_once):
                widen_vectors(moves[first : first + at_once], float8, target.dtype, has_cvt=True)
        fence_proxy_async()
        T.evaluate(T.sync_warp())
        self.commit(step)
        Pipeline.release(stored, step)

    def _readers_and_writers(self) -> tuple[int, int]:
        return self._roles.consumer_warps, WIDENING_WARPS
