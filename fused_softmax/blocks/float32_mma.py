"""Matrix products of float32 by mma.sync, at float32's precision, as in PyTorch's memory-efficient attention.

An operand is split into a head of 11 bits, which TF32 holds exactly, and its tail. Three products then give
every term but the one of two tails, which is below 2^-22 of the result.
"""

import tilelang.language as T

from fused_softmax.blocks.lanes import WARP
from fused_softmax.blocks.mma import MmaFragment, check_product
from fused_softmax.blocks.shared_tile import SharedTile
from fused_softmax.runtime.inline_ptx import Registers, asm
from fused_softmax.runtime.tracing import Buffer, Expr, rolled

_DEPTH = _COLUMNS = 8  # of one instruction
_MMA = "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {$0}, {$1}, {$2}, {$0};"
_DROPPED_BITS = 13


@T.macro
def gemm(
    result: MmaFragment,
    a: SharedTile | MmaFragment,
    b: SharedTile,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    clear: bool = False,
    mirrored: bool = False,
) -> None:
    """Like `mma.gemm`. With `mirrored`, the result has the bits of the product of `b` by `a`, transposed."""
    in_registers = T.meta_var(isinstance(a, MmaFragment))
    a_shape = T.meta_var((a.shape if isinstance(a, MmaFragment) else a.extent)[:: -1 if transpose_a else 1])
    check_product(result.shape, a_shape, b.extent[:: -1 if transpose_b else 1])
    layout, lane = T.meta_var((result.layout, T.get_thread_binding() % WARP))
    a_parts, b_parts = T.meta_var((_Split(2 * result.slots), _Split(2)))
    sums = T.alloc_local((4,), "float32")
    if clear:
        result.zero()
    for step in T.unroll(a_shape[1] // _DEPTH) if in_registers else rolled(a_shape[1] // _DEPTH):
        # Any order along the depth will do. Each of these avoids bank conflicts in `b`, and the second is that
        # of a fragment's registers.
        depths = T.meta_var(
            [step * _DEPTH + (lane % 4 + 4 * i if transpose_b else lane % 4 * 2 + i) for i in (0, 1)]
        )
        for slot in list(range(result.slots)):
            for i in [0, 1]:
                register = T.meta_var(slot // 2 * 4 + 2 * i + slot % 2)
                if isinstance(a, MmaFragment):
                    a_parts.set(register, a[a.layout.register(slot, 2 * step + i)])
                else:
                    a_parts.set(
                        register, a.buffer[(result.row(slot), depths[i])[:: -1 if transpose_a else 1]]
                    )
        for strip in T.unroll(layout.cols // _COLUMNS):
            column = T.meta_var(result.origin[1] + strip * _COLUMNS + lane // 4)
            for i in [0, 1]:
                b_parts.set(i, b.buffer[(depths[i], column)[:: -1 if transpose_b else 1]])
            for block in list(range(result.slots // 2)):
                _multiply(sums, a_parts, 4 * block, b_parts, mirrored)
                for i in list(range(4)):  # tensor cores truncate their sums, so long ones are kept outside
                    result[layout.register(2 * block + i // 2, 2 * strip + i % 2)] += sums[i]


class _Split:
    def __init__(self, count: int) -> None:
        self.heads, self.tails = (T.alloc_local((count,), "uint32") for _ in range(2))

    @T.inline
    def set(self, register: int, value: Expr) -> None:
        """Rounding the head may overflow a NaN's bits. The tail is then still NaN."""
        bits = T.reinterpret(value, "uint32") + T.uint32(1 << _DROPPED_BITS - 1)
        self.heads[register] = bits & T.uint32(2**32 - (1 << _DROPPED_BITS))
        self.tails[register] = T.reinterpret(value - T.reinterpret(self.heads[register], "float32"), "uint32")


def _multiply(sums: Buffer, a: _Split, first: int, b: _Split, mirrored: bool) -> None:
    for i in range(4):
        T.buffer_store(sums, T.float32(0), [i])
    small = [(a.tails, b.heads), (a.heads, b.tails)][:: -1 if mirrored else 1]
    for left, right in [*small, (a.heads, b.heads)]:
        asm(_MMA, Registers(sums, 4, access="+"), Registers(left, 4, first), Registers(right, 2), pure=True)
