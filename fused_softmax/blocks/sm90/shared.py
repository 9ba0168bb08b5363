"""Shared memory by byte address, so that a kernel decides every alignment, barrier and fence itself."""

import tilelang.language as T

from fused_softmax.runtime.language.inline_ptx import asm, shared_address
from fused_softmax.runtime.language.kernel import Trace
from fused_softmax.runtime.language.tracing import Expr, assign, variable, when
from fused_softmax.runtime.targets import VECTOR_BYTES

MBARRIER_BYTES = 8
_SWIZZLE_PERIOD = 1024  # bytes: eight lines of 128


class SharedMemory:
    """All the shared memory of a block outside a cluster. Allocate, then call `initialise` on all threads."""

    def __init__(self) -> None:
        self._trace = Trace.required_by("blocks.sm90")
        self._is_final = False
        # Two addresses, which are known once the size is.
        self._start = variable(0)
        self._end = variable(0)
        # The bytes that have been allocated from each of them.
        self._at_start = 0
        self._at_end = 0
        self._mbarriers: list[tuple[Expr, int]] = []

    def allocate(self, size: int, subject: str = "a buffer") -> Expr:
        """Returns the address of `size` new bytes. `subject` names them in an error.

        Whole periods of the swizzle come from the start, to stay aligned, and other sizes from the end.
        """
        if self._is_final:
            raise ValueError(
                "shared memory is laid out by now: make every tile and pipeline before roles.run"
            )
        size += -size % VECTOR_BYTES
        self._trace.take_shared(size, subject)
        if size % _SWIZZLE_PERIOD:
            self._at_end += size
            return self._end - self._at_end
        self._at_start += size
        return self._start + (self._at_start - size)

    def mbarriers(self, count: int, arrivals: int) -> Expr:
        first = self.allocate(MBARRIER_BYTES * count, "a pipeline")
        self._mbarriers += [(first + MBARRIER_BYTES * number, arrivals) for number in range(count)]
        return first

    def initialise(self) -> None:
        if self._is_final:
            raise ValueError("roles.run was called before: give one call all the work of each role")
        self._is_final = True
        size = self._at_start + self._at_end
        buffer = T.alloc_shared((max(size, 1),), "uint8")
        assign(self._start, shared_address(buffer))
        assign(self._end, self._start + size)
        with when(T.get_thread_binding() == 0):
            for address, arrivals in self._mbarriers:
                asm("mbarrier.init.shared::cta.b64 [$0], $1;", address, arrivals)
            asm("fence.mbarrier_init.release.cluster;")
            fence_proxy_async()
        T.evaluate(T.sync_threads())


def fence_proxy_async() -> None:
    """Orders this thread's writes to shared memory before their use by wgmma or TMA."""
    asm("fence.proxy.async.shared::cta;")
