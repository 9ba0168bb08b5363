"""Tile scheduling: maps a task's number to a sequence, a head and a tile."""

from collections.abc import Callable
from typing import Any

import tilelang.language as T

from attention.kernels.common.sequences import clamp_index
from attention.kernels.specs import Scheduled
from fused_softmax.blocks.scalars import minimum, quotient, remainder
from fused_softmax.runtime.language.tracing import Buffer, Expr, settled


def l2_swizzled(task: Expr, heads: Expr, tiles: Expr, swizzle: Expr) -> tuple[Expr, Expr]:
    """The (head, tile) of a task. `swizzle` heads advance together, so that their K and V stay in the L2."""
    first = settled(quotient(task, swizzle * tiles) * swizzle)
    within = settled(task - first * tiles)
    count = settled(minimum(swizzle, heads - first))  # the last group may have fewer heads
    return settled(first + remainder(within, count)), settled(quotient(within, count))


def scheduled(args: Any, row: Expr) -> Scheduled:
    """Reads a row of a packed batch's schedule."""
    return Scheduled(*(args.schedule[row, column] for column in range(len(Scheduled._fields))))


def first_tile(cu_seqlens: Buffer, total: Expr, batch: Expr, size: int) -> Expr:
    """The number of a packed sequence's first tile. It needs no max_seqlen, but may leave a gap of one."""
    return quotient(clamp_index(cu_seqlens[batch], total), size) + batch


def sequence_with_tile(cu_seqlens: Buffer, total: Expr, number: Expr, size: int) -> Expr:
    """The packed sequence that has tile `number`, as `first_tile` counts them."""
    return binary_search(
        number, lambda batch: first_tile(cu_seqlens, total, batch, size), cu_seqlens.shape[0] - 1
    )


@T.macro
def binary_search(bound: Expr, value: Callable[[Expr], Expr], count: Expr) -> Expr:
    """Returns the last index below `count` whose non-decreasing `value` is at most `bound`, or 0."""
    low, high = T.alloc_var("int32", init=0), T.alloc_var("int32", init=count)
    while low + 1 < high:
        middle = (low + high) >> 1
        if value(middle) <= bound:
            low = middle
        else:
            high = middle
    return settled(low)
