"""Adds accumulators to float32 sums in global memory."""

import tilelang.language as T

from fused_softmax.blocks.atomics import GROUP_FLOATS, PER_LANE, add_slab, groups_before
from fused_softmax.blocks.lanes import lane
from fused_softmax.blocks.packed_fragment import GROUP
from fused_softmax.blocks.sm90.copies import one_lane
from fused_softmax.blocks.sm90.fragments import Accumulator
from fused_softmax.blocks.sm90.roles import WarpRoles
from fused_softmax.blocks.sm90.shared import fence_proxy_async
from fused_softmax.runtime.language.inline_ptx import Registers, asm, store_shared
from fused_softmax.runtime.language.tracing import Expr, when

_GROUP_BYTES = 4 * GROUP_FLOATS


class ReduceAdd:
    """A reduce-add to global memory. Each warp adds its registers to one run, and waits for no other warp.

    With `staged_bytes` of shared memory for the whole accumulator, TMA does it. With 0, atomics do.
    """

    def __init__(self, roles: WarpRoles, staged_bytes: int) -> None:
        self._is_staged = staged_bytes > 0
        bytes_per_warp = staged_bytes // roles.consumer_warps
        self._staging = roles.memory.allocate(staged_bytes) + roles.warp * bytes_per_warp

    def add(self, source: Accumulator, target: Expr, columns: int) -> None:
        """Adds the tile's first `columns`. `target` is the global address of this warp's run."""
        if not self._is_staged:
            add_slab(source, 0, target, columns, vector=PER_LANE)
            return
        groups = groups_before(source, columns)
        asm("cp.async.bulk.wait_group.read 0;")
        T.evaluate(T.sync_warp())
        with T.unroll(source.layout.cols // GROUP) as group:
            store_shared(
                self._staging + lane() * 16 + group * _GROUP_BYTES, Registers(source.buffer, 4, 4 * group)
            )
        fence_proxy_async()
        T.evaluate(T.sync_warp())
        with when(groups > 0), one_lane():
            add = "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [$0], [$1], $2;"
            asm(f"{add} cp.async.bulk.commit_group;", target, self._staging, groups * _GROUP_BYTES)

    def finish(self) -> None:
        """Waits for this warp's additions, so that later ones follow them. Call it before the block ends."""
        if self._is_staged:
            asm("cp.async.bulk.wait_group 0;")
