"""Checks the values in index tensors, on the CPU. On a GPU that would cost a sync, and kernels clamp them."""

from itertools import pairwise

import torch

from attention.problem import TENSORS, Problem, Rotary, batch_size, key_capacity

_FIRST_INDEX = Problem._fields.index("cu_seqlens_q")  # the tensors from here on hold indices


def check_contents(problem: Problem) -> None:
    if all(tensor is None for tensor in problem[_FIRST_INDEX:TENSORS]):
        return
    capacity, table = key_capacity(problem.k, problem.block_table), problem.block_table
    slots = list(range(batch_size(problem)))
    starts, stops = [0] * len(slots), [capacity] * len(slots)
    if problem.cu_seqlens_q is not None and problem.cu_seqlens_k is not None:
        _lengths("q", problem.cu_seqlens_q, problem.q.shape[1], problem.max_seqlen_q)
        stops = _lengths("k", problem.cu_seqlens_k, capacity if table is None else None, problem.max_seqlen_k)
        if max(stops, default=0) > capacity:
            raise ValueError(
                f"cu_seqlens_k has a sequence of {max(stops)}: block_table only holds {capacity}"
            )
    if problem.cache_batch_idx is not None:
        slots = _within(
            "cache_batch_idx", problem.cache_batch_idx, (problem.k if table is None else table).shape[0] - 1
        )
    if problem.cache_seqlens is not None:
        why = f" (the cache holds {capacity} and {problem.appended} are appended)"
        stops = [
            n + problem.appended
            for n in _within("cache_seqlens", problem.cache_seqlens, capacity - problem.appended, why)
        ]
    if problem.cache_leftpad is not None:
        starts = problem.cache_leftpad.tolist()
        if not all(0 <= start <= stop - problem.appended for start, stop in zip(starts, stops, strict=True)):
            raise ValueError("cache_leftpad must hold values from 0 to each sequence's cache_seqlens")
    if table is not None and table.numel():
        page = problem.k.shape[1]
        for slot, start, stop in zip(slots, starts, stops, strict=True):  # unused entries may hold anything
            if start < stop:
                _within("block_table", table[slot, start // page : -(-stop // page)], problem.k.shape[0] - 1)


def check_rotary_positions(problem: Problem, rotary: Rotary) -> None:
    if rotary.cos is not None and problem.cache_seqlens is not None:
        tokens = max(problem.appended, problem.q.shape[1] if rotary.queries_advance else 1)
        needed = max(problem.cache_seqlens.tolist(), default=0) + tokens
        if needed > rotary.cos.shape[0]:
            raise ValueError(f"rotary_cos has {rotary.cos.shape[0]} positions: extend it to {needed}")


def _lengths(side: str, boundaries: torch.Tensor, total: int | None, longest: int) -> list[int]:
    values = boundaries.tolist()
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


def _within(name: str, tensor: torch.Tensor, most: int, why: str = "") -> list[int]:
    values: list[int] = tensor.tolist()
    for value in values:
        if not 0 <= value <= most:
            raise ValueError(f"{name} must hold values from 0 to {most}{why}, not {value}")
    return values
