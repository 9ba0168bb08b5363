"""Combines states across the blocks of a cluster, through each other's shared memory."""

import tilelang.language as T

from fused_softmax.blocks.states import Combine, States
from fused_softmax.runtime.tracing import when

_STORE_IN_PEER = """
template <class Value>
TL_DEVICE void store_in_peer(Value* own, int rank, Value value) {
  *static_cast<Value*>(__cluster_map_shared_rank(own, rank)) = value;
}
"""


class Cluster:
    """Make it first in the kernel. Nothing here may run in a loop."""

    def __init__(self, blocks: int) -> None:
        self.blocks, self._all_started = blocks, False
        T.import_source(_STORE_IN_PEER)
        T.evaluate(T.cluster_arrive_relaxed())
        T.evaluate(T.pdl_sync())  # TileLang lets every cluster start before the previous kernel has finished

    def all_reduce(self, states: States, combine: Combine) -> None:
        """Each block has one state, in all its threads.

        It writes to its peers rather than reads from them, so that none has to wait before it exits.
        """
        if not self._all_started:
            T.evaluate(T.cluster_wait())
            self._all_started = True
        inbox = States(tuple(T.alloc_shared((self.blocks,), buffer.dtype) for buffer in states.buffers))
        peer, rank = T.get_thread_binding(), T.bind(T.block_rank_in_cluster())
        with when(peer < self.blocks):
            for own, value in zip(inbox[rank], states[0], strict=True):
                T.evaluate(T.call_extern("handle", "store_in_peer", T.access_ptr(own, "w"), peer, value))
        T.evaluate(T.cluster_sync())
        states[0] = inbox[0]
        with T.unroll(1, self.blocks) as block:
            states[0] = combine(states[0], inbox[block])
