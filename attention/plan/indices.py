"""Checks where a call will read and write, before it does. Only the CPU looks at index tensors' values."""

import operator
from itertools import pairwise

import torch
from torch import Tensor

from attention.options import Lengths
from attention.plan.overlap import (
    Extent,
    check_pages_apart,
    check_slots_apart,
    check_values_apart,
    pages_between,
)
from attention.problem import Problem, batch_size, is_banded, key_capacity
from fused_softmax.runtime.spec import Launch, Tensors

INDICES = set(Lengths._fields)


def index_checker(problem: Problem, appended: int) -> Launch:
    """`appended` counts the new tokens of one sequence, or with `cu_seqlens_k_new` of all."""
    lengths, (_, queries, _, _), (pages, page_size, _, _) = problem.lengths, problem.q.shape, problem.k.shape
    is_paged, batch = lengths.block_table is not None, batch_size(problem.q, lengths)
    capacity = key_capacity(problem.k, lengths.block_table)
    last_slot = len(problem.k if lengths.block_table is None else lengths.block_table) - 1

    def check(tensors: Tensors) -> None:
        counts, new, stops, slots, starts = (
            [queries] * batch,
            [appended] * batch,
            [capacity] * batch,
            None,
            None,
        )
        if "cu_seqlens_q" in tensors:
            counts = _used("q", tensors, _lengths("q", tensors, queries), lengths.max_seqlen_q)
        if "cu_seqlens_k" in tensors:
            stops = _lengths("k", tensors, None if is_paged else capacity)
            if (most := max(stops, default=0)) > capacity:
                raise ValueError(f"cu_seqlens_k has a sequence of {most}: block_table only holds {capacity}")
        if "cu_seqlens_k" in tensors or "seqused_k" in tensors:
            stops = _used("k", tensors, stops, lengths.max_seqlen_k)
        if "cu_seqlens_k_new" in tensors:
            new = _lengths("k_new", tensors, appended)
        if "cache_seqlens" in tensors:
            stops = tensors["cache_seqlens"].tolist()
            for stop, count in zip(stops, new, strict=True):
                if not 0 <= stop <= capacity - count:
                    why = f" (the cache holds {capacity} and {count} are appended)"
                    _within("cache_seqlens", [stop], capacity - count, why)
        if "cos" in tensors:
            rotated = counts if is_banded(problem.mask) else [min(count, 1) for count in counts]
            needed = max(map(operator.add, stops, map(max, new, rotated)), default=0)
            if needed > len(tensors["cos"]):
                raise ValueError(f"rotary_cos has {len(tensors['cos'])} positions: extend it to {needed}")
        if "cache_batch_idx" in tensors:
            slots = _within("cache_batch_idx", tensors["cache_batch_idx"].tolist(), last_slot)
        if "cache_leftpad" in tensors:
            starts = tensors["cache_leftpad"].tolist()
            if not all(0 <= start <= stop for start, stop in zip(starts, stops, strict=True)):
                raise ValueError("cache_leftpad must hold values from 0 to each sequence's cache_seqlens")
        if not (is_paged and capacity) and not (appended and slots):
            return
        extents = []
        for number, (cached, added) in enumerate(zip(stops, new, strict=True)):
            slot = slots[number] if slots else number
            start = starts[number] if starts else 0
            first_seen = cached + added - counts[number] - problem.mask.left
            extents.append(Extent(slot, start, max(start, min(first_seen, cached)), cached, cached + added))
        if appended and slots:
            check_slots_apart(extents)
        if is_paged and capacity:
            used = [_used_pages(tensors["block_table"], extent, pages, page_size) for extent in extents]
            if appended:
                check_pages_apart(extents, used, page_size)
                _check_shifted_pool(tensors, extents, used, page_size)

    return check


def packed_lengths(tensors: Tensors, capacity: int, appended: int) -> tuple[list[int], list[int], list[int]]:
    """Each sequence's first query, and its numbers of queries and of keys, once they are checked."""
    starts = tensors["cu_seqlens_q"].tolist()[:-1]
    queries = tensors["seqused_q"] if "seqused_q" in tensors else tensors["cu_seqlens_q"].diff()
    if "seqused_k" in tensors or "cu_seqlens_k" in tensors:
        keys = tensors["seqused_k"] if "seqused_k" in tensors else tensors["cu_seqlens_k"].diff()
    else:
        keys = tensors["cache_seqlens"] if "cache_seqlens" in tensors else torch.full_like(queries, capacity)
        keys = keys + (tensors["cu_seqlens_k_new"].diff() if "cu_seqlens_k_new" in tensors else appended)
        keys = keys - tensors.get("cache_leftpad", 0)
    return starts, queries.tolist(), keys.tolist()


def _check_shifted_pool(
    tensors: Tensors, extents: list[Extent], used: list[dict[int, int]], page_size: int
) -> None:
    shift = pages_between(tensors["k"], tensors["v"])
    if not shift:
        return
    appended: set[int] = set()
    for extent, pages in zip(extents, used, strict=True):
        if extent.cached < extent.stop:
            appended.update(page for column, page in pages.items() if column >= extent.cached // page_size)
    check_values_apart({page for pages in used for page in pages.values()}, appended, shift)


def _used_pages(table: Tensor, extent: Extent, pages: int, page_size: int) -> dict[int, int]:
    """Returns the pages that a sequence sees or appends to, by column. Other entries may hold anything."""
    if extent.first_used >= extent.stop:
        return {}
    first = extent.first_used // page_size
    used = table[extent.slot, first : -(-extent.stop // page_size)].tolist()
    return dict(enumerate(_within("block_table", used, pages - 1), first))


def _lengths(side: str, tensors: Tensors, total: int | None) -> list[int]:
    values = tensors[f"cu_seqlens_{side}"].tolist()
    lengths = [stop - start for start, stop in pairwise(values)]
    if min(values[0], min(lengths, default=0)) < 0:
        raise ValueError(f"cu_seqlens_{side} must hold running totals, which start at 0 and never fall")
    if total is not None and values[-1] > total:
        raise ValueError(
            f"cu_seqlens_{side} must end at or before {side[0]}'s {total} tokens, not at {values[-1]}"
        )
    return lengths


def _used(side: str, tensors: Tensors, room: list[int], longest: int) -> list[int]:
    """The lengths that count: any `seqused`, or else all of each sequence's `room`."""
    lengths = tensors[f"seqused_{side}"].tolist() if f"seqused_{side}" in tensors else room
    for length, most in zip(lengths, room, strict=True):
        if not 0 <= length <= most:
            _within(f"seqused_{side}", [length], most, " (that sequence's room)")
    if max(lengths, default=0) > longest:
        raise ValueError(
            f"max_seqlen_{side} must be at least the longest sequence, {max(lengths)}, not {longest}"
        )
    return lengths


def _within(name: str, values: list[int], most: int, why: str = "") -> list[int]:
    for value in (min(values), max(values)) if values else ():
        if not 0 <= value <= most:
            raise ValueError(f"{name} must hold values from 0 to {most}{why}, not {value}")
    return values
