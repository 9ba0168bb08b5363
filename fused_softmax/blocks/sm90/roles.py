"""Warp specialisation: which warps produce and which consume, and how consumers share the tensor cores."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum
from itertools import groupby

import tilelang.language as T

from fused_softmax.blocks.lanes import WARP, WARPGROUP
from fused_softmax.blocks.sm90.shared import SharedMemory, fence_proxy_async
from fused_softmax.runtime.language.inline_ptx import asm
from fused_softmax.runtime.language.kernel import Trace, require_whole_block
from fused_softmax.runtime.language.tracing import Expr, settled, when

Job = Callable[[], object]  # traces one role's code

# Named barriers. Number 0 is the whole block's.
_ALL_CONSUMERS = 1
_FIRST_TURN = 2

_REGISTERS_PER_SM = 65536
_REGISTER_STEP = 8  # setmaxnreg takes multiples of it
_MIN_REGISTERS = 24  # per thread, which is setmaxnreg's lower limit
_MAX_REGISTERS = 248  # per thread: the last multiple of the step below the hardware's 255


class Role(Enum):
    CONSUMER = "consumer"
    PRODUCER = "producer"


def uniform(value: Expr) -> Expr:
    """Lane 0's value. The shuffle shows ptxas that it can go in a uniform register, as descriptors must."""
    return settled(T.shfl_sync(value, 0))


def _registers_within(budget: int) -> int:
    """Returns the largest register count per thread that setmaxnreg takes and that fits `budget`."""
    return min(budget // _REGISTER_STEP * _REGISTER_STEP, _MAX_REGISTERS)


class WarpRoles:
    """Divides a block into consumer warpgroups, which multiply, and a producer warpgroup, which loads.

    The kernel must have `128 * (consumers + 1)` threads, and no shared memory but that of `SwizzledTile`s
    and `TilePipeline`s.

    Args:
        consumers: The number of consumer warpgroups: 1, 2 or 3.
        producer_registers: The registers that each producer thread keeps, a multiple of 8. The consumers get
            the rest. None means 24, or 32 beside three consumers.

    Raises:
        ValueError: An argument or the kernel's thread count is not one of those, or the function is not
            decorated with `kernel`.

    Members:
        run, sync_consumers

    Example:
        with T.Kernel(1, threads=3 * 128):
            roles = WarpRoles(consumers=2)
            a_tiles, b_tiles = [TilePipeline(roles, 128, 64, "float16", stages=3) for _ in range(2)]
            roles.run(
                lambda: consume(roles, a_tiles, b_tiles, out),
                lambda: produce(a_tiles, a),
                lambda: produce(b_tiles, b),
            )
    """

    _producers = 1  # warpgroups

    def __init__(self, consumers: int, *, producer_registers: int | None = None) -> None:
        Trace.required_by("WarpRoles").hopper = True
        threads = (consumers + self._producers) * WARPGROUP
        if consumers not in (1, 2, 3):
            raise ValueError(f"consumers counts warpgroups, and must be 1, 2 or 3, not {consumers}")
        if list(T.get_thread_extents()) != [threads, 1, 1]:
            raise ValueError(
                f"consumers={consumers} and the producers are {threads} threads: give T.Kernel "
                f"threads={threads}, not {T.get_thread_extent()}"
            )
        at_launch = _registers_within(_REGISTERS_PER_SM // threads)
        if producer_registers is None:
            # Beside three consumers, the 8 more that a producer could give up make no whole step for them.
            producer_registers = _MIN_REGISTERS + _REGISTER_STEP if consumers == 3 else _MIN_REGISTERS
        if producer_registers not in range(_MIN_REGISTERS, at_launch + 1, _REGISTER_STEP):
            raise ValueError(
                f"producer_registers must be a multiple of {_REGISTER_STEP} from {_MIN_REGISTERS} to "
                f"{at_launch}, not {producer_registers}"
            )
        self._producer_registers = producer_registers
        given_up = (at_launch - producer_registers) * self._producers
        self._consumer_registers = _registers_within(at_launch + given_up // consumers)
        self.consumers = consumers
        self.consumer_warps = consumers * WARPGROUP // WARP
        self.warp = uniform(T.get_thread_binding() // WARP)
        self.warpgroup = self.warp >> 2
        self.memory = SharedMemory()
        self._tracing: Role | None = None
        self.job_warps = range(0)  # those that run the code that is being traced
        self.final_checks: list[Callable[[], None]] = []  # of what spans the jobs, run once all are traced

    def run(self, consumer: Job, *producers: Job) -> None:
        """Runs each role on its warps. The whole block calls it once, after making every tile and pipeline.

        Args:
            consumer: A function without arguments, which all consumer warps run.
            *producers: Up to four such functions. Each gets a producer warp of its own.
        """
        if not all(map(callable, (consumer, *producers))):
            raise TypeError("consumer and producers must be functions: pass lambda: consume(...)")
        if len(producers) > self._producers * WARPGROUP // WARP:
            raise ValueError(f"producers are {len(producers)}, for four warps: give one warp several jobs")
        require_whole_block("roles.run")
        self.memory.initialise()
        with T.If(self.warp < self.consumer_warps):
            with T.Then(), self._role(Role.CONSUMER, "inc", self._consumer_registers):
                self.job_warps = range(self.consumer_warps)
                consumer()
            with T.Else(), self._role(Role.PRODUCER, "dec", self._producer_registers):
                first = self.consumer_warps
                for producer, warps in groupby(producers):  # neighbours with one job share its code
                    stop = first + len(list(warps))
                    with when(
                        self.warp == first if stop == first + 1 else (self.warp >= first) & (self.warp < stop)
                    ):
                        self.job_warps = range(first, stop)
                        producer()
                    first = stop
        self.job_warps = range(0)
        for check in self.final_checks:
            check()

    def sync_consumers(self) -> None:
        """Waits for all consumers. Afterwards, their products see what any of them has stored.

        Example:
            half.store(b_tile)
            roles.sync_consumers()
            start_gemm(values, a_tile, b_tile, clear=True)
        """
        self.require(Role.CONSUMER, "sync_consumers")
        fence_proxy_async()
        asm(f"bar.sync {_ALL_CONSUMERS}, {self.consumers * WARPGROUP};")

    def require(self, role: Role, subject: str) -> None:
        """Refuses `subject` unless the code that is being traced is that of `role`."""
        if self._tracing is not role:
            raise ValueError(
                f"{subject} is a {role.value}'s work: move it into a {role.value} that roles.run is given"
            )

    @contextmanager
    def _role(self, role: Role, change: str, registers: int) -> Iterator[None]:
        if self.consumers + self._producers > 2:  # otherwise every thread already has all that it can address
            asm(f"setmaxnreg.{change}.sync.aligned.u32 {registers};")
        self._tracing = role
        yield
        self._tracing = None


class PingPong:
    """Makes consumer warpgroups start their products in turn, so that one's softmax hides under another's.

    It is a context manager, inside which every warpgroup must take the same number of turns.

    Args:
        roles: The kernel's `WarpRoles`.

    Raises:
        ValueError: The caller is no consumer.

    Members:
        turn

    Example:
        with PingPong(roles) as ping_pong, scheduler.each_task() as (block, h, b):
            ...
            for step in rolled(steps_of(top)):
                ...
                with ping_pong.turn():
                    start_gemm(s, q[task], k.arrived(n), transpose_b=True, clear=True)
                wait_gemm(s)
    """

    def __init__(self, roles: WarpRoles) -> None:
        roles.require(Role.CONSUMER, "PingPong")
        self._roles = roles
        self._last = roles.consumers - 1  # warpgroup
        self._is_open = False
        # Each warpgroup has a named barrier, where it meets the one before it.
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
        """Returns a context that waits for this warpgroup's turn, and on exit passes the turn on."""
        if not self._is_open:
            raise ValueError("nobody would get the first turn: use turn() inside `with PingPong(roles)`")
        self._meet("sync", self._own)
        yield
        self._meet("arrive", self._next)

    def _meet(self, how: str, barrier: Expr) -> None:
        if self._roles.consumers > 1:
            asm(f"bar.{how} $0, {2 * WARPGROUP};", barrier)
