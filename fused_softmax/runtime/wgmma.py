"""Asynchronous tensor-core products.

`T.wgmma_gemm` derives its descriptors from the thread's index, which ptxas does not know to give one value
for a whole warp. Each product then pins 16 more registers, and attention spills.
"""

import tilelang.language as T
from tilelang.layout import make_wgmma_swizzled_layout
from tilelang.utils.language import is_shared, to_buffer_region

from fused_softmax.runtime.tracing import Buffer, Expr

_ROWS, _DEPTH = 64, 16  # of one instruction
_TYPES = {"float16": "fp16", "bfloat16": "bf16"}
_SWIZZLES = {64: 1, 32: 2}  # elements in a line -> the descriptor's code


def operand_tile(shape: tuple[int, ...], dtype: str) -> Buffer:
    """Shared memory in the layout that `start_wgmma` reads."""
    tile = T.alloc_shared(shape, dtype)
    T.annotate_layout({tile: make_wgmma_swizzled_layout(tile)})
    return tile


def pin_registers(fragment: Buffer, warpgroups: int) -> None:
    """nvcc moves no arithmetic on the fragment across this point."""
    bits = int(fragment.shape[0] * fragment.shape[1]) * fragment.dtype.bits
    T.warpgroup_fence_operand(fragment, num_regs=bits // (32 * 128 * warpgroups))


def start_wgmma(
    a: Buffer,
    b: Buffer,
    result: Buffer,
    warpgroups: int,
    warpgroup: Expr,
    transpose_a: bool = False,
    transpose_b: bool = False,
    clear: bool = False,
) -> None:
    """Warpgroups take 64 rows each, and those left over take strips of the columns."""
    a_is_shared, down = is_shared(to_buffer_region(a).buffer), int(result.shape[0]) // _ROWS
    width = int(result.shape[1]) * down // warpgroups
    left = _Operand(a, not transpose_a, warpgroup % down * _ROWS if down > 1 else 0) if a_is_shared else None
    right = _Operand(b, transpose_b, warpgroup // down * width if down < warpgroups else 0)
    form, types = ("float32", f"m{_ROWS}n{width}k{_DEPTH}"), (right.type, right.type, "fp32")
    in_registers = [result] if left else [a, result]

    for fragment in in_registers:
        pin_registers(fragment, warpgroups)
    T.evaluate(T.warpgroup_arrive())
    for k in range(0, right.depth, _DEPTH):
        rest = (right.descriptor(k), 0, result.data, 0, int(k > 0 or not clear), 1, 1)
        if left:
            T.evaluate(
                T.ptx_wgmma_ss(*form, left.k_major, right.k_major, *types, left.descriptor(k), 0, *rest)
            )
        else:
            T.evaluate(T.ptx_wgmma_rs(*form, right.k_major, *types, a.data, k // 2, *rest))
    T.evaluate(T.warpgroup_commit_batch())
    for fragment in in_registers:
        pin_registers(fragment, warpgroups)


class _Operand:
    """A tile in shared memory: panels side by side, each with one swizzled line for every row.

    It is `k_major` if the sum runs along its rows. Across the sum, the product starts at `first`.
    """

    def __init__(self, tile: Buffer, k_major: bool, first: Expr) -> None:
        region = to_buffer_region(tile)
        self.type, self.k_major = _TYPES[str(region.buffer.dtype)], k_major
        self._rows, cols = map(int, region.buffer.shape[-2:])
        self._line = 32 if cols % 64 else 64
        self.depth = cols if k_major else self._rows
        stage = region.region[0].min if len(region.region) == 3 else 0
        corner = stage * self._rows * cols + self._offset(first, 0)
        address = T.call_extern("uint32", "smem_ptr_to_uint", region.buffer.access_ptr("r"))
        self._start = (T.Cast("int32", address) & 0x3FFFF) // 16 + corner // 8

    def descriptor(self, k: int) -> Expr:
        """Its fields count 16-byte units, which are 8 elements."""
        to_next_panel = 1 if self.k_major else self._rows * self._line // 8
        low = self._start + (self._offset(0, k) // 8 + (to_next_panel << 16))
        high = _SWIZZLES[self._line] << 30 | self._line  # the distance to the row 8 further on
        return T.Cast("uint64", T.Cast("uint32", low)) | T.Cast("uint64", high) << 32

    def _offset(self, across: Expr, k: Expr) -> Expr:
        row, column = (across, k) if self.k_major else (k, across)
        return (column // self._line * self._rows + row) * self._line + column % self._line
