"""Combines one value per lane across the lanes of a row, for any number of lanes."""

import math
from collections.abc import Callable, Iterable, Sequence

import tilelang.language as T

from fused_softmax.blocks.lanes import WARP, Lanes, Scope
from fused_softmax.runtime.tracing import Buffer, Expr, paths_by_thread

Combine = Callable[[Expr, Expr], Expr]


def all_reduce(values: Buffer, combine: Combine, width: int) -> None:
    """Gives each lane the combination of `values` over its row. Each `width` adjacent threads are a row."""
    paths = paths_by_thread()
    rows = _partition(len(paths), width)
    scope = max(row.scope for row in rows)
    if scope == Scope.THREAD:
        return
    if scope > Scope.WARP:
        require_block_together(rows)
        _through_shared_memory(values, combine, width, _member_mask(paths, math.gcd(width, WARP)))
        return
    _require_together(paths, rows, "a shuffle")
    in_warp = _butterfly if width.bit_count() == 1 else _tree_and_broadcast
    in_warp(values, combine, width, _member_mask(paths, width))


def require_block_together(groups: list[Lanes]) -> None:
    """A barrier takes the whole block, or a fixed range of whole warps that holds whole `groups`."""
    paths = paths_by_thread()
    arriving = [thread for thread, path in enumerate(paths) if path is not None]
    span = [Lanes(arriving[-1] - arriving[0] + 1, arriving[0])] if arriving else []
    _require_together(paths, [*groups, *_partition(len(paths), WARP), *span], "a barrier")


def _partition(threads: int, size: int) -> list[Lanes]:
    return [Lanes(min(size, threads - first), first) for first in range(0, threads, size)]


def _first_divided(paths: Sequence[object], groups: Iterable[Lanes]) -> Lanes | None:
    return next((group for group in groups if len({paths[thread] for thread in group}) > 1), None)


def _require_together(paths: Sequence[object], groups: Iterable[Lanes], collective: str) -> None:
    if group := _first_divided(paths, groups):
        raise ValueError(
            f"only some of threads {group.offset} to {group.last} would reach {collective} that needs all: "
            "move the call out of the branch or loop that depends on the thread, and mask the values"
        )


def _member_mask(paths: Sequence[object], width: int) -> Expr:
    """The whole warp where it arrives together, which is fastest, and otherwise the lane's own row."""
    if len(paths) % WARP == 0 and not _first_divided(paths, _partition(len(paths), WARP)):
        return T.uint32(Lanes(WARP).member_mask)
    first = T.get_thread_binding() // width * width % WARP
    return T.uint32(Lanes(width).member_mask) << T.cast(first, "uint32")


@T.macro
def _butterfly(values: Buffer, combine: Combine, width: int, members: Expr) -> None:
    for distance in [width >> level for level in range(1, width.bit_length())]:
        for i in T.unroll(values.shape[0]):
            other = T.shfl_xor(values[i], distance, mask=members)
            values[i] = combine(values[i], other)


@T.macro
def _tree_and_broadcast(values: Buffer, combine: Combine, width: int, members: Expr) -> None:
    """For a width that is no power of two, where a butterfly would count some lanes twice."""
    place = T.get_thread_binding() % width
    first = T.get_thread_binding() % WARP - place
    for distance in [1 << level for level in reversed(range(width.bit_length()))]:
        for i in T.unroll(values.shape[0]):
            other = T.shfl_sync(values[i], first + T.min(place + distance, width - 1), mask=members)
            values[i] = T.Select(place + distance < width, combine(values[i], other), values[i])
    for i in T.unroll(values.shape[0]):
        values[i] = T.shfl_sync(values[i], first, mask=members)


@T.macro
def _through_shared_memory(values: Buffer, combine: Combine, width: int, members: Expr) -> None:
    """Shuffles reduce the largest groups that split no row and no warp; each lane then reads them all."""
    group = math.gcd(width, WARP)
    thread = T.get_thread_binding()
    partials = T.alloc_shared((values.shape[0], T.get_thread_extent() // group), values.dtype)
    _butterfly(values, combine, group, members)
    T.sync_threads()  # in a loop, others may still be reading the last round
    if thread % group == 0:
        for i in T.unroll(values.shape[0]):
            partials[i, thread // group] = values[i]
    T.sync_threads()
    first = thread // width * (width // group)
    for i in T.unroll(values.shape[0]):
        values[i] = partials[i, first]
        for part in T.serial(1, width // group):
            values[i] = combine(values[i], partials[i, first + part])
