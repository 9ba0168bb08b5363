"""Checks where a call will read and write, before it does. Only the CPU looks at index tensors' values."""

from itertools import pairwise

import torch
from torch import Tensor

from attention.problem import Problem, is_banded, key_capacity
from fused_softmax.runtime.spec import Launch, Tensors

INDICES = {"cu_seqlens_q", "cache_seqlens", "cache_leftpad", "cache_batch_idx", "block_table"}


def index_checker(problem: Problem, appended: int) -> Launch:
    lengths, (batch, queries, _, _), (pages, page_size, _, _) = (
        problem.lengths,
        problem.q.shape,
        problem.k.shape,
    )
    is_paged = lengths.block_table is not None
    capacity = key_capacity(problem.k, lengths.block_table)
    last_slot = len(problem.k if lengths.block_table is None else lengths.block_table) - 1
    why = f" (the cache holds {capacity} and {appended} are appended)"
    rotated = max(appended, queries if is_banded(problem.mask) else 1)

    def check(tensors: Tensors) -> None:
        stops, slots, starts = [capacity] * batch, None, None
        if "cu_seqlens_q" in tensors:
            _lengths("q", tensors["cu_seqlens_q"], queries, lengths.max_seqlen_q)
            stops = _lengths(
                "k", tensors["cu_seqlens_k"], None if is_paged else capacity, lengths.max_seqlen_k
            )
            if (most := max(stops, default=0)) > capacity:
                raise ValueError(f"cu_seqlens_k has a sequence of {most}: block_table only holds {capacity}")
        if "cache_seqlens" in tensors:
            stops = _within("cache_seqlens", tensors["cache_seqlens"], capacity - appended, why)
        if "cos" in tensors and (needed := max(stops, default=0) + rotated) > len(tensors["cos"]):
            raise ValueError(f"rotary_cos has {len(tensors['cos'])} positions: extend it to {needed}")
        if "cache_batch_idx" in tensors:
            slots = _within("cache_batch_idx", tensors["cache_batch_idx"], last_slot)
        if "cache_leftpad" in tensors:
            starts = tensors["cache_leftpad"].tolist()
            if not all(0 <= start <= stop for start, stop in zip(starts, stops, strict=True)):
                raise ValueError("cache_leftpad must hold values from 0 to each sequence's cache_seqlens")
        for number, stop in enumerate(stops) if is_paged and capacity else ():
            slot, start = slots[number] if slots else number, starts[number] if starts else 0
            if start < stop + appended:  # unused entries may hold anything
                used = tensors["block_table"][slot, start // page_size : -(-(stop + appended) // page_size)]
                _within("block_table", used, pages - 1)
        if appended and (slots or is_paged):
            _check_appends_apart(tensors.get("block_table"), page_size, slots, starts, stops, appended)

    return check


def check_distinct_elements(name: str, x: Tensor) -> None:
    reach = 0
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)) if x.numel() else ():
        if size > 1 and stride <= reach:
            raise ValueError(f"{name} is expanded or overlaps itself, so it takes no append: clone it")
        reach += (size - 1) * stride


def _check_appends_apart(
    table: Tensor | None,
    page_size: int,
    slots: list[int] | None,
    starts: list[int] | None,
    stops: list[int],
    count: int,
) -> None:
    """Sequences may share pages that they only read, or that only one of them writes, as a prefix is."""
    slots, starts = slots or list(range(len(stops))), starts or [0] * len(stops)
    for before, after in pairwise(sorted(zip(slots, stops, starts, strict=True))):
        if before[0] == after[0] and before[1] + count > after[2]:
            raise ValueError(
                f"cache_batch_idx repeats slot {after[0]} in an append: give each sequence its own"
            )
    if table is not None and len(stops) > 1:
        positions = torch.tensor(stops)[:, None] + torch.arange(count)
        pages = table[torch.tensor(slots)[:, None], positions // page_size].long()
        if (pages * page_size + positions % page_size).unique().numel() < positions.numel():
            raise ValueError("block_table has two tokens appended to one place: copy a shared page first")


def _lengths(side: str, cu_seqlens: Tensor, total: int | None, longest: int) -> list[int]:
    values = cu_seqlens.tolist()
    lengths = [stop - start for start, stop in pairwise(values)]
    if min(values[0], min(lengths, default=0)) < 0:
        raise ValueError(f"cu_seqlens_{side} must hold running totals, which start at 0 and never fall")
    if total is not None and values[-1] > total:
        raise ValueError(
            f"cu_seqlens_{side} must end at or before {side}'s {total} tokens, not at {values[-1]}"
        )
    if max(lengths, default=0) > longest:
        raise ValueError(
            f"max_seqlen_{side} must be at least the longest sequence, {max(lengths)}, not {longest}"
        )
    return lengths


def _within(name: str, tensor: Tensor, most: int, why: str = "") -> list[int]:
    values: list[int] = tensor.tolist()
    for value in values:
        if not 0 <= value <= most:
            raise ValueError(f"{name} must hold values from 0 to {most}{why}, not {value}")
    return values
