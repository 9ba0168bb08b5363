"""How the tiles of all sequences and heads are numbered."""

from collections.abc import Callable

import tilelang.language as T

from attention.kernels.common.sequences import bounded
from fused_softmax.blocks.scalars import minimum, quotient, remainder
from fused_softmax.runtime.tracing import Buffer, Expr, settled


def l2_swizzled(task: Expr, heads: Expr, tiles: Expr, abreast: Expr) -> tuple[Expr, Expr]:
    """A head and a tile of it. The heads of a section all get a tile before any gets its next."""
    first = settled(quotient(task, abreast * tiles) * abreast)
    place, count = settled(task - first * tiles), settled(minimum(abreast, heads - first))
    return settled(first + remainder(place, count)), settled(quotient(place, count))


def first_tile(boundaries: Buffer, total: Expr, batch: Expr, size: int) -> Expr:
    """Numbers the tiles of packed sequences, with at most one unused after each. It needs no max_seqlen."""
    return quotient(bounded(boundaries[batch], total), size) + batch


def sequence_with_tile(boundaries: Buffer, total: Expr, number: Expr, size: int) -> Expr:
    return last_up_to(
        number, lambda batch: first_tile(boundaries, total, batch, size), boundaries.shape[0] - 1
    )


@T.macro
def last_up_to(bound: Expr, value: Callable[[Expr], Expr], count: Expr) -> Expr:
    """The last of `count` indices whose `value`, which never falls, is at most `bound`; or else 0."""
    low, high = T.alloc_var("int32", init=0), T.alloc_var("int32", init=count)
    while low + 1 < high:
        middle = (low + high) >> 1
        if value(middle) <= bound:
            low = middle
        else:
            high = middle
    return settled(low)
