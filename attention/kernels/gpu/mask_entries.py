"""Reads `attn_mask` and `dweights` with so few registers that the loop over scores can be unrolled."""

from dataclasses import replace
from functools import partial

import tilelang.language as T

from attention.descriptors import OptionalTensor
from attention.kernels.common.scoring import ScoreIndex, Scoring
from attention.options import ATTN_MASK, DWEIGHTS
from fused_softmax.runtime.language.inline_ptx import asm, global_address
from fused_softmax.runtime.language.tracing import Expr

QUERY_AXIS, KEY_AXIS = 2, 3  # of a mask


def reading_along(axis: int, scoring: Scoring) -> Scoring:
    """A `Scoring` for tiles whose columns run along this axis of the mask.

    A thread has few rows of S and many columns. So each row gets an address, from which an entry's is one
    multiply-add. Left to itself, the compiler computes each from all four indices, and spills them.
    """
    return replace(
        scoring,
        read_mask=partial(_read, scoring, ATTN_MASK, axis),
        read_dweights=partial(_read, scoring, DWEIGHTS, axis),
    )


def _read(scoring: Scoring, tensor: OptionalTensor, axis: int, at: ScoreIndex) -> Expr:
    mask = getattr(scoring.args, tensor.name)
    index = list(scoring.mask_index(tensor, at))
    column = index[axis]
    index[axis] = 0
    stride = mask.strides[axis] * mask.dtype.bytes
    bits = 8 * mask.dtype.bytes
    load = (
        "{ .reg .u64 address; cvt.u64.u32 address, $1; mad.lo.u64 address, address, $2, $0; "
        f"ld.global.nc.u{bits} $r, [address]; }}"
    )
    entry = asm(load, global_address(mask, *index), column, stride, result="uint32", pure=True)
    return entry != 0 if mask.dtype == "bool" else T.reinterpret(T.Cast(f"uint{bits}", entry), mask.dtype)
