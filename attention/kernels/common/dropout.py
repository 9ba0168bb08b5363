"""Dropout as a pure function of (seed, batch, head, query, key), so that any kernel can replay it."""

from typing import Any

import tilelang.language as T

from attention.kernels.variant import DROPOUT_LEVELS
from fused_softmax.runtime.language.tracing import Expr, settled

_GOLDEN_RATIO = 0x9E3779B9  # spreads consecutive counters over all 32 bits


def dropout_keeps(args: Any, batch: Expr, head: Expr, query: Expr, key: Expr) -> Expr:
    """Whether dropout keeps a probability. Only the last hash depends on the key, so the rest is hoisted."""
    golden = T.uint32(_GOLDEN_RATIO)
    sequence = _mix(_mix(_word(args.seed[0]) + _word(batch)) + _word(head))
    row = _mix(_mix(sequence + _word(query)) ^ (_word(args.seed[1]) + sequence * golden))
    draw = _mix(row ^ (_word(key) * golden))
    return settled(T.cast(draw & T.uint32(DROPOUT_LEVELS - 1), "int32")) >= args.dropout_threshold


def _mix(counter: Expr) -> Expr:
    """MurmurHash3's finaliser: a bijection in which each input bit reaches every output bit."""
    word = settled(counter)
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        word = settled((word ^ (word >> shift)) * T.uint32(multiplier))
    return word


def _word(value: Expr) -> Expr:
    return T.cast(value, "uint32")
