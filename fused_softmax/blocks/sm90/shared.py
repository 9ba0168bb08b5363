"""Shared memory by byte address, so that a kernel decides every alignment, barrier and fence itself."""

from dataclasses import dataclass, replace

import tilelang.language as T

from fused_softmax.runtime.inline_ptx import Registers, asm
from fused_softmax.runtime.tracing import Expr, settled, when

HALF = 2  # bytes in an element of a swizzled tile
_SWIZZLE_PERIOD = 1024


class SharedMemory:
    """All that a block has, outside a cluster. Allocate everything, then call `initialise` on all threads."""

    def __init__(self, size: int) -> None:
        buffer = T.alloc_shared((size,), "uint8")
        self._base = settled(T.call_extern("int32", "smem_ptr_to_uint", buffer.access_ptr("r")))
        self._low, self._high = 0, size
        self._mbarriers: list[tuple[Expr, int]] = []

    def allocate(self, size: int) -> Expr:
        """Whole periods of the swizzle come from the bottom, to stay aligned, and the rest from the top."""
        if size % _SWIZZLE_PERIOD:
            offset = self._high = self._high - size - -size % 16
        else:
            offset, self._low = self._low, self._low + size
        if self._low > self._high:
            raise ValueError(f"size is {self._low - self._high} bytes short of what the kernel allocates")
        return self._base + offset

    def mbarriers(self, count: int, arrivals: int) -> Expr:
        first = self.allocate(8 * count)
        self._mbarriers += [(first + 8 * number, arrivals) for number in range(count)]
        return first

    def initialise(self) -> None:
        with when(T.get_thread_binding() == 0):
            for address, arrivals in self._mbarriers:
                asm("mbarrier.init.shared::cta.b64 [$0], $1;", address, arrivals)
            asm("fence.mbarrier_init.release.cluster;")
            fence_proxy_async()
        T.evaluate(T.sync_threads())


@dataclass(frozen=True)
class SwizzledTile:
    """16-bit elements as TMA writes and wgmma reads them: panels of `line` columns, one after the other.

    Within a panel, each row's 16-byte chunks are permuted, so that a column of them covers all banks.
    """

    first_stage: Expr  # its address
    rows: int
    width: int
    line: int  # 32 or 64
    dtype: str
    stage: Expr = 0

    @classmethod
    def allocate(
        cls, memory: SharedMemory, stages: int, shape: tuple[int, int, int], dtype: str
    ) -> "SwizzledTile":
        """`shape` is the rows, the width and the line."""
        return cls(memory.allocate(stages * shape[0] * shape[1] * HALF), *shape, dtype)

    def at(self, stage: Expr) -> "SwizzledTile":
        return replace(self, stage=stage)

    @property
    def address(self) -> Expr:
        return self.first_stage + self.stage * self.bytes

    @property
    def bytes(self) -> int:
        return self.rows * self.width * HALF

    def offset(self, row: Expr, column: Expr) -> Expr:
        """In bytes, before the swizzle, which TMA and wgmma apply themselves."""
        return ((column // self.line * self.rows + row) * self.line + column % self.line) * HALF

    def swizzled_offset(self, row: Expr, column: Expr) -> Expr:
        offset = settled(self.offset(row, column))
        return settled(offset ^ (offset >> 3 & self.line * HALF - 16))


def fence_proxy_async() -> None:
    """Between this thread's writes to shared memory and their use by wgmma or TMA."""
    asm("fence.proxy.async.shared::cta;")


def load_shared(address: Expr, target: Registers) -> None:
    asm(f"ld.shared.v{target.count}.b32 {{$0}}, [$1];", target, address)


def store_shared(address: Expr, source: Registers) -> None:
    asm(f"st.shared.v{source.count}.b32 [$0], {{$1}};", address, source)
