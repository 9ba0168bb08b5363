"""Shows each warp the states of all that share its row, in one block or in a cluster, with one barrier.

In a cluster that is an mbarrier, which counts the bytes received. The cluster's own barrier would cost a
fence over the whole GPU.
"""

from collections.abc import Callable, Sequence

import tilelang.language as T

from fused_softmax.blocks.lanes import WARP
from fused_softmax.blocks.states import State, States
from fused_softmax.rows.specs import CudaRows
from fused_softmax.runtime.language.inline_ptx import asm
from fused_softmax.runtime.language.tracing import Expr, when


class Exchange:
    """An all-gather. Make it before the kernel's first global access. Use it once per merge, in no loop."""

    def __init__(self, spec: CudaRows) -> None:
        self._blocks = spec.cluster
        self._rows = spec.tile.rows
        self._warps = spec.tile.lanes // WARP  # per row of a block
        self.parts = self._blocks * self._warps  # of a row
        self._uses = 0
        if self._blocks > 1:
            one_state = spec.task.state_size * T.dtype(spec.task.accumulator).bytes
            merges = spec.task.operation.merges or (one_state,)
            self._barriers = T.alloc_shared((len(merges),), "uint64")
            with when(T.get_thread_binding() == 0):
                expect_bytes(
                    [self._barriers[i] for i in range(len(merges))], [self.parts * n for n in merges]
                )
            T.evaluate(T.cluster_arrive_relaxed())
            T.evaluate(T.pdl_sync())  # so the launch may overlap the end of the previous kernel

    def all_gather(self, own: State) -> Callable[[Expr], State]:
        """Publishes the warp's state, which all its lanes have. Returns a reader of each part's."""
        warp = T.get_thread_binding() // WARP
        lane = T.get_thread_binding() % WARP
        inbox = States(tuple(T.alloc_shared((self._rows * self.parts,), value.dtype) for value in own))
        if self._blocks == 1:
            with when(lane == 0):
                inbox[warp] = own
            T.evaluate(T.sync_threads())
        else:  # a block writes to its peers rather than reads from them, so that none must wait to exit
            if self._uses == 0:
                T.evaluate(T.cluster_wait())  # all peers have started, and made their mbarriers
                T.evaluate(T.sync_threads())  # that arrival was relaxed, so this shows the block its own
            barrier = self._barriers[self._uses]
            part = T.bind(T.block_rank_in_cluster() * self._warps + warp)
            with when(lane < self._blocks):
                for place, value in zip(inbox[part], own, strict=True):
                    send_to_peer(place, barrier, lane, value)
            await_bytes(barrier)
        self._uses += 1
        return lambda part: inbox[warp // self._warps * self.parts + part]


def expect_bytes(barriers: Sequence[Expr], counts: Sequence[int]) -> None:
    """Initialises shared mbarriers. The first phase of each ends when its count of bytes has arrived."""
    starts = []
    operands: list[Expr] = []
    for barrier, count in zip(barriers, counts, strict=True):
        address, size = f"${len(operands)}", f"${len(operands) + 1}"
        starts.append(f"mbarrier.init.shared::cta.b64 [{address}], 1;")
        starts.append(f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [{address}], {size};")
        operands += [_address(barrier, "w"), count]
    asm(" ".join([*starts, "fence.mbarrier_init.release.cluster;"]), *operands)


def send_to_peer(place: Expr, barrier: Expr, rank: Expr, value: Expr) -> None:
    """Stores `value` in block `rank`'s copy of the shared element `place`, and tells its `barrier`."""
    destination = _address_in_peer(place, rank)
    peers_barrier = _address_in_peer(barrier, rank)
    bits = value.dtype.bits
    store = f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b{bits} [$0], $1, [$2];"
    asm(store, destination, T.reinterpret(value, f"uint{bits}"), peers_barrier)


def await_bytes(barrier: Expr) -> None:
    """Waits for the bytes that `expect_bytes` announced."""
    attempt = "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [$0], 0;"
    asm(f"{{ .reg .pred done; again: {attempt} @!done bra again; }}", _address(barrier))


def _address_in_peer(element: Expr, rank: Expr) -> Expr:
    return asm("mapa.shared::cluster.u32 $r, $0, $1;", _address(element), rank, result="uint32", pure=True)


def _address(element: Expr, access: str = "r") -> Expr:
    """A shared element's address. Declared a write, each send would get a needless barrier."""
    return T.call_extern("uint32", "smem_ptr_to_uint", T.access_ptr(element, access))
