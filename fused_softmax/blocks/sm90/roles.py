"""Which warps of a block do what, and how its consumers share the tensor cores."""

from collections.abc import Iterator
from contextlib import contextmanager

import tilelang.language as T

from fused_softmax.blocks.lanes import WARP, WARPGROUP
from fused_softmax.runtime.inline_ptx import asm
from fused_softmax.runtime.tracing import Expr, settled, when

_ALL_CONSUMERS, _FIRST_TURN = 1, 2  # named barriers; 0 is the whole block's


def uniform(value: Expr) -> Expr:
    """Lane 0's value. The shuffle shows ptxas that it can go in a uniform register, as descriptors must."""
    return settled(T.shfl_sync(value, 0))


def lane() -> Expr:
    return T.get_thread_binding() % WARP


class Roles:
    """`consumers` threads that multiply, and after them a warpgroup of producer warps that move data."""

    def __init__(self, consumers: int, spare: bool = False) -> None:
        """With `spare`, two consumer warpgroups leave the producers more registers."""
        self.consumers, self.warps, self.warpgroups = consumers, consumers // WARP, consumers // WARPGROUP
        self.warp = uniform(T.get_thread_binding() // WARP)
        self.warpgroup = self.warp >> 2
        self.is_consumer = self.warp < self.warps
        self._registers = (160, 32) if self.warpgroups == 3 else (232, 40) if spare else (240, 24)

    def is_producer(self, number: int) -> Expr:
        return self.warp == self.warps + number

    def take_registers(self) -> None:
        if self.warpgroups > 1:  # otherwise every thread already has all that it can address
            asm(f"setmaxnreg.inc.sync.aligned.u32 {self._registers[0]};")

    def give_registers(self) -> None:
        if self.warpgroups > 1:
            asm(f"setmaxnreg.dec.sync.aligned.u32 {self._registers[1]};")

    def sync_consumers(self) -> None:
        asm(f"bar.sync {_ALL_CONSUMERS}, {self.consumers};")


class PingPong:
    """Warpgroups start their products in turn, so that one's softmax runs under the next one's products.

    Each has a named barrier, where it meets the one before it. Use `turn` inside `with PingPong(roles)`.
    """

    def __init__(self, roles: Roles) -> None:
        self._roles, self._last = roles, roles.warpgroups - 1
        self._own = settled(_FIRST_TURN + roles.warpgroup)
        self._next = settled(T.Select(roles.warpgroup == self._last, _FIRST_TURN, self._own + 1))

    def __enter__(self) -> "PingPong":
        with when(self._roles.warpgroup == self._last):
            self._meet("arrive", self._next)
        return self

    def __exit__(self, *_: object) -> None:
        with when(self._roles.warpgroup == 0):  # leaves no barrier half full
            self._meet("sync", self._own)

    @contextmanager
    def turn(self) -> Iterator[None]:
        self._meet("sync", self._own)
        yield
        self._meet("arrive", self._next)

    def _meet(self, how: str, barrier: Expr) -> None:
        if self._last:
            asm(f"bar.{how} $0, {2 * WARPGROUP};", barrier)
