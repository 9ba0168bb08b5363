"""Reads each sequence's lengths on the host, and raises for one that is out of range.

That is for a target that `checks_values`. Its kernels, and a GPU's, find the same lengths in
kernels/common/sequences.py, where a bad value is clamped instead.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from attention.options import Lengths
from attention.plan.workload import Workload
from fused_softmax.runtime.spec import Tensors


class Sequences(NamedTuple):
    """A call's lengths. Each list has one entry per sequence."""

    queries: list[int]
    starts: list[int]  # the position of the first key, after any left padding
    cached: list[int]  # the position after the last key that was there before the call
    appended: list[int]

    def keys(self) -> list[int]:
        """Returns how many keys each sequence attends to."""
        return [
            stop + new - start
            for start, stop, new in zip(self.starts, self.cached, self.appended, strict=True)
        ]


@dataclass(frozen=True)
class LengthReader:
    """Reads a call's `Sequences` from its tensors."""

    lengths: Lengths  # of meta tensors, which say what the call has
    batch: int
    query_rows: int  # in a slot of q
    capacity: int | None  # None if k grows
    appended: int

    @classmethod
    def of(cls, work: Workload) -> "LengthReader":
        capacity = None if work.growing else work.capacity
        return cls(work.lengths, work.batch, work.q.shape[1], capacity, work.appended)

    def __call__(self, tensors: Tensors) -> Sequences:
        lengths = self.lengths
        batch = self.batch
        capacity = tensors["k"].shape[1] if self.capacity is None else self.capacity
        if lengths.cu_seqlens_q is None:
            queries = [self.query_rows] * batch
        else:
            room = _packed_lengths(tensors, "cu_seqlens_q", "q", self.query_rows)
            queries = _used(tensors, "q", room, lengths.max_seqlen_q)

        cached = [capacity] * batch if lengths.cu_seqlens_k is None else self._packed_keys(tensors, capacity)
        if lengths.cu_seqlens_k is not None or lengths.seqused_k is not None:
            cached = _used(tensors, "k", cached, lengths.max_seqlen_k)

        if lengths.cu_seqlens_k_new is None:
            appended = [self.appended] * batch
        else:
            appended = _packed_lengths(tensors, "cu_seqlens_k_new", "k", self.appended)

        if lengths.cache_seqlens is not None:
            cached = tensors["cache_seqlens"].tolist()
            for length, new in zip(cached, appended, strict=True):
                if not 0 <= length <= capacity - new:
                    why = f" (the cache holds {capacity} and {new} are appended)"
                    raise out_of_range("cache_seqlens", length, capacity - new, why)

        if lengths.cache_leftpad is None:
            starts = [0] * batch
        else:
            starts = tensors["cache_leftpad"].tolist()
            if not all(0 <= start <= stop for start, stop in zip(starts, cached, strict=True)):
                raise ValueError("cache_leftpad must hold values from 0 to each sequence's cache_seqlens")
        return Sequences(queries, starts, cached, appended)

    def _packed_keys(self, tensors: Tensors, capacity: int) -> list[int]:
        if self.lengths.block_table is None:
            return _packed_lengths(tensors, "cu_seqlens_k", "k", capacity)
        keys = _packed_lengths(tensors, "cu_seqlens_k", "k", None)  # pages hold them, so they have no total
        longest = max(keys, default=0)
        if longest > capacity:
            raise ValueError(f"cu_seqlens_k has a sequence of {longest}: block_table only holds {capacity}")
        return keys


def out_of_range(name: str, value: int, greatest: int, why: str = "") -> ValueError:
    return ValueError(f"{name} must hold values from 0 to {greatest}{why}, not {value}")


def _packed_lengths(tensors: Tensors, name: str, owner: str, total: int | None) -> list[int]:
    """Returns the distances between the boundaries `name`, which divide the `total` tokens of `owner`."""
    boundaries = tensors[name].tolist()
    lengths = [stop - start for start, stop in pairwise(boundaries)]
    if min(boundaries[0], min(lengths, default=0)) < 0:
        raise ValueError(f"{name} must hold running totals, which start at 0 and never fall")
    if total is not None and boundaries[-1] > total:
        raise ValueError(f"{name} must end at or before {owner}'s {total} tokens, not at {boundaries[-1]}")
    return lengths


def _used(tensors: Tensors, owner: str, room: list[int], max_seqlen: int) -> list[int]:
    """Returns how many tokens of "q" or "k" each sequence uses: its `seqused`, or else all of its `room`."""
    name = f"seqused_{owner}"
    lengths = room
    if name in tensors:
        lengths = tensors[name].tolist()
        for length, own_room in zip(lengths, room, strict=True):
            if not 0 <= length <= own_room:
                raise out_of_range(name, length, own_room, " (that sequence's room)")
    longest = max(lengths, default=0)
    if longest > max_seqlen:
        raise ValueError(
            f"max_seqlen_{owner} must be at least the longest sequence, {longest}, not {max_seqlen}"
        )
    return lengths
