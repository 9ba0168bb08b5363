"""Warp specialisation: which warps produce and which consume, and how consumers share the tensor cores."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import groupby

import tilelang.language as T

from fused_softmax.blocks.lanes import WARP, WARPGROUP
from fused_softmax.blocks.sm90.shared import SharedMemory, fence_proxy_async
from fused_softmax.runtime.language.inline_ptx import asm
from fused_softmax.runtime.language.kernel import Trace, require_whole_block
from fused_softmax.runtime.language.tracing import Expr, settled, when

Role = Callable[[], object]
_ALL_CONSUMERS, _FIRST_TURN = 1, 2  # named barriers; 0 is the whole block's
_REGISTERS, _FEWEST_REGISTERS = 65536, 24  # of an SM; of a thread, after setmaxnreg


def uniform(value: Expr) -> Expr:
    """Lane 0's value. The shuffle shows ptxas that it can go in a uniform register, as descriptors must."""
    return settled(T.shfl_sync(value, 0))


class WarpRoles:
    """`consumers` warpgroups that multiply, and after them a warpgroup of producer warps that move data.

    A producer keeps `producer_registers`, and the consumers share the rest.
    """

    _producers = 1  # warpgroups

    def __init__(self, consumers: int, *, producer_registers: int | None = None) -> None:
        Trace.required_by("WarpRoles").hopper, threads = True, (consumers + self._producers) * WARPGROUP
        if consumers not in (1, 2, 3):
            raise ValueError(f"consumers counts warpgroups, and must be 1, 2 or 3, not {consumers}")
        if list(T.get_thread_extents()) != [threads, 1, 1]:
            raise ValueError(
                f"consumers={consumers} and the producers are {threads} threads: give T.Kernel "
                f"threads={threads}, not {T.get_thread_extent()}"
            )
        at_launch = min(_REGISTERS // threads // 8 * 8, 248)
        if producer_registers is None:
            producer_registers = 32 if consumers == 3 else _FEWEST_REGISTERS
        if producer_registers not in range(_FEWEST_REGISTERS, at_launch + 1, 8):
            raise ValueError(
                f"producer_registers must be a multiple of 8 from {_FEWEST_REGISTERS} to {at_launch}, "
                f"not {producer_registers}"
            )
        self._producer_registers = producer_registers
        given_up = (at_launch - producer_registers) * self._producers
        self._consumer_registers = min(at_launch + given_up // consumers // 8 * 8, 248)
        self.consumers, self.consumer_warps = consumers, consumers * WARPGROUP // WARP
        self.warp = uniform(T.get_thread_binding() // WARP)
        self.warpgroup = self.warp >> 2
        self.memory, self._tracing = SharedMemory(), ""

    def run(self, consumer: Role, *producers: Role) -> None:
        """Runs `consumer` on all consumer warps, and each of up to four `producers` on a warp of its own."""
        if not all(map(callable, (consumer, *producers))):
            raise TypeError("consumer and producers must be functions: pass lambda: consume(...)")
        if len(producers) > self._producers * WARPGROUP // WARP:
            raise ValueError(f"producers are {len(producers)}, for four warps: give one warp several jobs")
        require_whole_block("roles.run")
        self.memory.initialise()
        with T.If(self.warp < self.consumer_warps):
            with T.Then(), self._role("consumer", "inc", self._consumer_registers):
                consumer()
            with T.Else(), self._role("producer", "dec", self._producer_registers):
                first = self.consumer_warps
                for producer, warps in groupby(producers):  # neighbours with one job share its code
                    stop = first + len(list(warps))
                    with when(
                        self.warp == first if stop == first + 1 else (self.warp >= first) & (self.warp < stop)
                    ):
                        producer()
                    first = stop

    def sync_consumers(self) -> None:
        """A barrier of the consumers. Afterwards, their products see what any of them has stored."""
        self.require("consumer", "sync_consumers")
        fence_proxy_async()
        asm(f"bar.sync {_ALL_CONSUMERS}, {self.consumers * WARPGROUP};")

    def require(self, role: str, subject: str) -> None:
        if self._tracing != role:
            raise ValueError(f"{subject} is a {role}'s work: move it into a {role} that roles.run is given")

    @contextmanager
    def _role(self, name: str, change: str, registers: int) -> Iterator[None]:
        if self.consumers + self._producers > 2:  # otherwise every thread already has all that it can address
            asm(f"setmaxnreg.{change}.sync.aligned.u32 {registers};")
        self._tracing = name
        yield
        self._tracing = ""


class PingPong:
    """Consumers start their products in turn, so that one's softmax runs under the next one's products.

    Each has a named barrier, where it meets the one before it. Use `turn` inside `with PingPong(roles)`,
    equally often in every warpgroup.
    """

    def __init__(self, roles: WarpRoles) -> None:
        roles.require("consumer", "PingPong")
        self._roles, self._last, self._is_open = roles, roles.consumers - 1, False
        self._own = settled(_FIRST_TURN + roles.warpgroup)
        self._next = settled(T.Select(roles.warpgroup == self._last, _FIRST_TURN, self._own + 1))

    def __enter__(self) -> "PingPong":
        self._is_open = True
        with when(self._roles.warpgroup == self._last):
            self._meet("arrive", self._next)
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self._is_open = False
        if error is None:
            with when(self._roles.warpgroup == 0):  # leaves no barrier half full
                self._meet("sync", self._own)

    @contextmanager
    def turn(self) -> Iterator[None]:
        if not self._is_open:
            raise ValueError("nobody would get the first turn: use turn() inside `with PingPong(roles)`")
        self._meet("sync", self._own)
        yield
        self._meet("arrive", self._next)

    def _meet(self, how: str, barrier: Expr) -> None:
        if self._last:
            asm(f"bar.{how} $0, {2 * WARPGROUP};", barrier)
