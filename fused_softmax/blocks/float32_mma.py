"""Matrix products of float32 by mma.sync, at float32's precision, as in PyTorch's memory-efficient attention.

An operand is split into a head of 11 bits, which TF32 holds exactly, and its tail. Three products then give
every term but the one of two tails, which is below 2^-22 of the result.
"""

from itertools import product

import tilelang.language as T

from fused_softmax.blocks.fragment import Fragment
from fused_softmax.blocks.lanes import WARP
from fused_softmax.blocks.mma import MmaFragment, check_product
from fused_softmax.blocks.scalars import swapped_if
from fused_softmax.blocks.shared_tile import SharedTile
from fused_softmax.runtime.language.inline_ptx import Registers, asm
from fused_softmax.runtime.language.tracing import Buffer, Expr, rolled

_DEPTH = 8  # one instruction's k
_COLUMNS = 8  # one instruction's n
_CHAINED = 4  # steps along the depth that the tensor cores sum. They truncate, so more would drift
_MMA = "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {$0}, {$1}, {$2}, {$0};"
_DROPPED_BITS = 13  # TF32 keeps 10 of float32's 23 fraction bits


@T.macro
def gemm(
    result: MmaFragment,
    a: SharedTile | Fragment,
    b: SharedTile,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    clear: bool = False,
    mirrored: bool = False,
) -> None:
    """Like `mma.gemm`. With `mirrored`, the result has the bits of the product of `b` by `a`, transposed."""
    a_shape = T.meta_var(swapped_if(transpose_a, a.shape if isinstance(a, Fragment) else a.extent))
    check_product(result.shape, a_shape, swapped_if(transpose_b, b.extent))
    layout = T.meta_var(result.layout)
    lane = T.get_thread_binding() % WARP
    steps = T.meta_var(min(a_shape[1] // _DEPTH, _CHAINED))
    chains = T.meta_var(a_shape[1] // _DEPTH // steps)
    a_parts = T.meta_var([_Split(4 * steps) for _ in range(result.slots // 2)])
    b_parts = T.meta_var(_Split(2 * steps))
    sums = T.alloc_local((4,), "float32")
    if clear:
        result.zero()
    for chain in T.unroll(chains) if isinstance(a, Fragment) else rolled(chains):
        # Any order along the depth will do. Each of these avoids bank conflicts in `b`, and the second is
        # that of a fragment's registers.
        offsets = T.meta_var([lane % 4 + 4 * i if transpose_b else lane % 4 * 2 + i for i in (0, 1)])
        depths = T.meta_var([(chain * steps + step) * _DEPTH + x for step in range(steps) for x in offsets])
        for slot, (i, depth) in list(product(range(result.slots), enumerate(depths))):
            if isinstance(a, Fragment):
                value = T.meta_var(a[a.layout.register(slot, 2 * chain * steps + i)])
            else:
                value = T.meta_var(a.buffer[a.index(*swapped_if(transpose_a, (result.row(slot), depth)))])
            a_parts[slot // 2].set(2 * i + slot % 2, value)
        for strip in T.unroll(layout.cols // _COLUMNS):
            column = T.meta_var(result.origin[1] + strip * _COLUMNS + lane // 4)
            for i, depth in list(enumerate(depths)):
                b_parts.set(i, b.buffer[b.index(*swapped_if(transpose_b, (depth, column)))])
            for block, parts in list(enumerate(a_parts)):
                _multiply(sums, parts, b_parts, steps, mirrored)
                for i in list(range(4)):
                    result[layout.register(2 * block + i // 2, 2 * strip + i % 2)] += sums[i]


class _Split:
    """Registers for `count` elements of an operand, each as its head and its tail."""

    def __init__(self, count: int) -> None:
        self.heads = T.alloc_local((count,), "uint32")
        self.tails = T.alloc_local((count,), "uint32")

    @T.inline
    def set(self, register: int, value: Expr) -> None:
        """Splits `value`. Rounding the head may overflow a NaN's bits, but the tail is then still NaN."""
        bits = T.reinterpret(value, "uint32") + T.uint32(1 << (_DROPPED_BITS - 1))
        self.heads[register] = bits & T.uint32(2**32 - (1 << _DROPPED_BITS))
        self.tails[register] = T.reinterpret(value - T.reinterpret(self.heads[register], "float32"), "uint32")


def _multiply(sums: Buffer, a: _Split, b: _Split, steps: int, mirrored: bool) -> None:
    """Sets `sums` to the three products. The two small ones come first, or they would be rounded away."""
    for i in range(4):
        T.buffer_store(sums, T.float32(0), [i])
    small = [(a.tails, b.heads), (a.heads, b.tails)]
    if mirrored:
        small.reverse()
    for (left, right), step in product([*small, (a.heads, b.heads)], range(steps)):
        operands = Registers(left, 4, 4 * step), Registers(right, 2, 2 * step)
        asm(_MMA, Registers(sums, 4, access="+"), *operands, pure=True)
