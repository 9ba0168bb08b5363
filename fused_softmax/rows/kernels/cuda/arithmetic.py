"""One-instruction forms of what a row kernel does to every element, where the portable form takes two."""

import tilelang.language as T

from fused_softmax.blocks.reducers import Extreme, Reducer
from fused_softmax.blocks.states import Combine
from fused_softmax.runtime.tracing import Buffer, Expr

UNPACK_SOURCE = """
TL_DEVICE float unpack_bfloat16(const void* pair, int high, int again) {
  unsigned bits;
  memcpy(&bits, pair, sizeof bits);
  if (again) return __uint_as_float(__byte_perm(bits, 0, high ? 0x3244 : 0x1044));
  return __uint_as_float(high ? bits & 0xffff0000u : bits << 16);
}
"""


def combine_of(reducer: Reducer) -> Combine:
    """A GPU's own maximum and minimum pass over a NaN."""
    if isinstance(reducer, Extreme) and not reducer.heeds_nan:
        extreme = T.max if reducer.sign > 0 else T.min
        return lambda a, b: (extreme(a[0], b[0]),)
    return reducer.combine


def unpacked(raw: Buffer, index: Expr, again: bool) -> Expr:
    """An element of a bfloat16 array of even length, as float32. The kernel must import `UNPACK_SOURCE`.

    `again` takes other instructions to the same value. Otherwise the compiler would hold on to the first
    pass's float32 values, in twice the registers.
    """
    pair = T.access_ptr(raw[index // 2 * 2], "r", 2)
    return T.call_pure_extern("float32", "unpack_bfloat16", pair, index % 2, int(again))
