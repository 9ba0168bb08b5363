"""Combines the states of the warps that share a row, in one block or in a cluster, with one barrier."""

from collections.abc import Callable

import tilelang.language as T

from fused_softmax.blocks.collectives import all_reduce
from fused_softmax.blocks.lanes import WARP
from fused_softmax.blocks.reducers import MaxAndSum, Reducer, Sum
from fused_softmax.blocks.states import State, States, choose
from fused_softmax.rows.kernels.cuda.arithmetic import combine_of
from fused_softmax.rows.specs import CudaRows
from fused_softmax.runtime.tracing import Expr, when

# An mbarrier counts the bytes received. The cluster's barrier would cost a fence over the whole GPU.
EXCHANGE_SOURCE = """
TL_DEVICE void expect_bytes(void* barrier, int bytes) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;"
               "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               "fence.mbarrier_init.release.cluster;"
               :: "r"(smem_ptr_to_uint(barrier)), "r"(bytes) : "memory");
}
TL_DEVICE void await_bytes(void* barrier) {
  for (int done = 0; !done;)
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], 0;"
                 "selp.b32 %0, 1, 0, p; }" : "=r"(done) : "r"(smem_ptr_to_uint(barrier)) : "memory");
}
TL_DEVICE unsigned in_peer(void* own, int rank) {
  unsigned address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(smem_ptr_to_uint(own)), "r"(rank));
  return address;
}
TL_DEVICE void send_to_peer(void* own, void* barrier, int rank, float value) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];"
               :: "r"(in_peer(own, rank)), "f"(value), "r"(in_peer(barrier, rank)) : "memory");
}
TL_DEVICE void send_to_peer(void* own, void* barrier, int rank, double value) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f64 [%0], %1, [%2];"
               :: "r"(in_peer(own, rank)), "d"(value), "r"(in_peer(barrier, rank)) : "memory");
}
"""


class Exchange:
    """Make it before the kernel's first global access, and use it once, outside any loop.

    The kernel must import `EXCHANGE_SOURCE`.
    """

    def __init__(self, spec: CudaRows) -> None:
        self._blocks, self._rows, self._warps = spec.cluster, spec.tile.rows, spec.tile.lanes // WARP
        self._parts = self._blocks * self._warps
        if self._blocks > 1:
            self._barrier = T.alloc_shared((1,), "uint64")
            state_bytes = spec.task.state_size * T.dtype(spec.task.accumulator).bytes
            with when(T.get_thread_binding() == 0):
                _call("expect_bytes", T.access_ptr(self._barrier[0], "w"), self._parts * state_bytes)
            T.evaluate(T.cluster_arrive_relaxed())
            T.evaluate(T.pdl_sync())  # TileLang lets every cluster start before the previous kernel has ended

    def all_reduce(self, reducer: Reducer, own: State) -> States:
        """`own` is the warp's state, in all its lanes."""
        thread = T.get_thread_binding()
        inbox = States(tuple(T.alloc_shared((self._rows * self._parts,), value.dtype) for value in own))
        self._publish(inbox, own)

        lanes = min(1 << (self._parts - 1).bit_length(), WARP)
        received = States.like(own, -(-self._parts // lanes))
        with T.unroll(received.slots) as i:
            part, first = i * lanes + thread % lanes, thread // (self._warps * WARP) * self._parts
            exists = self._parts % lanes == 0 or part < self._parts
            received[i] = choose(exists, inbox[first + T.min(part, self._parts - 1)], reducer.identity)

        def fold(reducer: Reducer, term: Callable[[State], State]) -> States:
            total, combine = States.like(reducer.identity, 1), combine_of(reducer)
            total[0] = term(received[0])
            for i in range(1, received.slots):
                total[0] = combine(total[0], term(received[i]))
            all_reduce(total, combine, lanes)
            return total

        if not isinstance(reducer, MaxAndSum):
            return fold(reducer, lambda state: state)
        # With the maximum first, a part costs one exponential, where each `combine` would cost two.
        maximum = fold(reducer.highest, lambda state: state[:1])
        shift = T.bind(reducer.shift(*maximum[0]))
        total = fold(Sum(reducer.dtype), lambda state: (state[1] * reducer.weight(state[0], shift),))
        return States(maximum.buffers + total.buffers)

    def _publish(self, inbox: States, own: State) -> None:
        """A block writes to its peers rather than reads from them, so that none must wait to exit."""
        warp, lane = T.get_thread_binding() // WARP, T.get_thread_binding() % WARP
        if self._blocks == 1:
            with when(lane == 0):
                inbox[warp] = own
            T.evaluate(T.sync_threads())
            return
        T.evaluate(T.cluster_wait())  # all peers have started, and made their mbarriers
        T.evaluate(T.sync_threads())  # that arrival was relaxed, so this shows the block its own mbarrier
        part, barrier = (
            T.bind(T.block_rank_in_cluster() * self._warps + warp),
            T.access_ptr(self._barrier[0], "r"),
        )
        with when(lane < self._blocks):
            for place, value in zip(inbox[part], own, strict=True):
                # Declared a write, each would get a needless barrier from TileLang.
                _call("send_to_peer", T.access_ptr(place, "r"), barrier, lane, value)
        _call("await_bytes", barrier)


def _call(function: str, *arguments: Expr) -> None:
    T.evaluate(T.call_extern("handle", function, *arguments))
