"""Which warps of a block do what, and how its consumers share the tensor cores."""

import tilelang.language as T

from fused_softmax.blocks import Fragment
from fused_softmax.blocks.lanes import WARP, WARPGROUP
from fused_softmax.runtime.tracing import Buffer, Expr, settled, when
from fused_softmax.runtime.wgmma import start_wgmma

# Consumer threads -> registers of (a consumer, a helper). Together they are what the block is launched with.
_REGISTERS = {256: (240, 24), 384: (160, 32)}
_ALL_CONSUMERS, _FIRST_TURN = 1, 2  # named barriers; 0 is the whole block's


class Roles:
    """`consumers` threads, and after them a warpgroup of helper warps that move data."""

    def __init__(self, consumers: int) -> None:
        self.consumers, self.consumer_warps = consumers, consumers // WARP
        self.is_consumer = T.get_thread_binding() < consumers
        # The shuffle shows ptxas that the whole warp has one value, which can go in a uniform register.
        self._warpgroup = settled(T.shfl_sync(T.get_thread_binding() // WARPGROUP, 0))

    def is_helper(self, number: int) -> Expr:
        first, thread = self.consumers + number * WARP, T.get_thread_binding()
        return T.And(thread >= first, thread < first + WARP)

    def take_registers(self) -> None:
        T.evaluate(T.inc_max_nreg(_REGISTERS[self.consumers][0]))

    def give_registers(self) -> None:
        T.evaluate(T.dec_max_nreg(_REGISTERS[self.consumers][1]))

    def sync_consumers(self) -> None:
        T.evaluate(T.sync_threads(_ALL_CONSUMERS, self.consumers))

    def start_product(self, result: Fragment, a: Buffer, b: Buffer, **options: bool) -> None:
        start_wgmma(a, b, result.buffer, self.consumers // WARPGROUP, self._warpgroup, **options)

    # Warpgroups start their products in turn, so that one's softmax falls under the next one's products.
    # Each has a barrier, where it meets the one before it.

    def start_turns(self) -> None:
        with when(self._warpgroup == self.consumers // WARPGROUP - 1):
            self.pass_turn()

    def await_turn(self) -> None:
        barrier = _FIRST_TURN + self._warpgroup  # T.sync_threads takes only a constant
        T.evaluate(T.call_extern("handle", "tl::__sync_thread_partial", barrier, 2 * WARPGROUP))

    def pass_turn(self) -> None:
        following = (self._warpgroup + 1) % (self.consumers // WARPGROUP)
        T.evaluate(T.named_barrier_arrive(_FIRST_TURN + following, 2 * WARPGROUP))


def await_product(result: Fragment, later: int = 0) -> None:
    """Products end in order, and the `later` ones stay in flight."""
    T.evaluate(T.wait_wgmma(later))
    pin(result)


def pin(accumulator: Fragment) -> None:
    """nvcc moves no arithmetic on it across this point."""
    T.warpgroup_fence_operand(accumulator.buffer, num_regs=accumulator.layout.registers)
