"""Divides decode among the CPU's threads. A task takes as many adjacent KV heads as it has room for."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from attention.kernels.cpu.specs import CpuSpec
from attention.kernels.specs import Scheduled
from attention.kernels.split_kv import ON_HOST, DecodeRule, decode_tiles, part_rows
from attention.plan.cpu.platform import TURNS, CpuPlatform, splits_to_balance
from attention.plan.decode import Splitting, max_dense_splits, split_dense, split_packed
from attention.plan.lengths import LengthReader
from attention.plan.protocols import DecodeRequest
from attention.plan.workload import Workload
from fused_softmax.runtime.spec import Tensors
from fused_softmax.runtime.targets import threads_for

MAX_DECODED = 16  # up to so many queries, the decode kernel beats the forward one
_MAX_SPLITS = 64
# The multiplications that are worth waking a thread for, worth a split, and worth launching a merge.
_PRODUCTS_PER_THREAD = 2**15
_PRODUCTS_PER_SPLIT = 2**18
_PRODUCTS_PER_MERGE = 2**22


class _HeadPacking(NamedTuple):
    """How many KV heads a task may take."""

    kv_heads: int
    group: int
    tile_rows: int
    max_heads: int  # with which every thread still gets a task

    @classmethod
    def of(cls, work: Workload, spec: CpuSpec, splits: int, threads: int) -> "_HeadPacking":
        return cls(work.kv_heads, work.group, spec.queries, work.batch * work.kv_heads * splits // threads)

    def heads_per_task(self, queries: int) -> int:
        """Returns the largest divisor of `kv_heads` whose rows, for so many queries, fit one tile."""
        with_room = self.tile_rows // (queries * self.group)
        for heads in range(min(with_room, self.max_heads, self.kv_heads), 1, -1):
            if self.kv_heads % heads == 0:
                return heads
        return 1


def split_keys(
    platform: CpuPlatform, work: Workload, spec: CpuSpec, request: DecodeRequest
) -> tuple[Splitting, int]:
    """Returns a batch's splitting, and how many threads it has work for."""
    if work.is_packed:
        threads = torch.get_num_threads()
        tasks = TURNS * threads if threads > 1 else 1
        splitting = split_packed(platform, work, spec, request, splittable=MAX_DECODED, tasks_to_fill=tasks)
        return splitting, splitting.grid.tasks

    products = math.prod(work.q.shape[:3]) * work.max_keys * sum(work.dims)
    threads = threads_for(max(products // _PRODUCTS_PER_THREAD, 1))
    max_splits = 1
    if products >= _PRODUCTS_PER_MERGE:
        max_splits = min(products // _PRODUCTS_PER_SPLIT, _MAX_SPLITS, max_dense_splits(work))

    packing = _HeadPacking.of(work, spec, request.num_splits or max_splits, threads)
    max_heads = 1 if work.is_sparse else packing.heads_per_task(work.q.shape[1])
    # Where each head's keys lie together, memory is a fifth faster for one head at a time.
    heads = 1 if work.k.stride(2) > work.k.stride(1) else max_heads

    def splits_to_fill(tasks: int) -> int:
        """Counts tasks of `max_heads`, so that a result's bits do not depend on the layout."""
        return min(splits_to_balance(tasks * heads // max_heads, threads), max_splits)

    splitting = split_dense(platform, work, spec, request.num_splits, splits_to_fill, heads)
    return splitting, min(threads, splitting.grid.tasks)


@dataclass(frozen=True)
class HostSchedule:
    """Makes a packed batch's table of `Scheduled` rows, as kernels/gpu/schedule.py does on a GPU."""

    rule: DecodeRule
    read_lengths: LengthReader
    left: int
    packing: _HeadPacking

    @classmethod
    def of(cls, work: Workload, spec: CpuSpec, rule: DecodeRule) -> "HostSchedule":
        packing = _HeadPacking.of(work, spec, rule.max_splits, torch.get_num_threads())
        return cls(rule, LengthReader.of(work), work.problem.mask.left, packing)

    def __call__(self, tensors: Tensors) -> Tensor:
        rule = self.rule
        sequences = self.read_lengths(tensors)
        first_queries = tensors["cu_seqlens_q"].tolist()
        works = []  # per sequence: the keys that it sees, its tasks before any split, and their KV heads
        total_keys = 0
        for queries, keys in zip(sequences.queries, sequences.keys(), strict=True):
            tasks, heads = _tiling(self.packing, rule, queries)
            seen = min(keys, self.left + queries) if tasks else 0
            works.append((seen, tasks, heads))
            total_keys += seen * tasks
        split_length = rule.split_length(ON_HOST, total_keys)

        rows = []
        tasks_before = first_part = 0
        for number in sorted(range(len(works)), key=works.__getitem__, reverse=True):
            seen, tasks, heads = works[number]
            queries = sequences.queries[number]
            splits = rule.splits(ON_HOST, queries, seen, tasks, split_length)
            rows.append(
                Scheduled(number, tasks_before, splits, first_part, heads, first_queries[number], queries)
            )
            tasks_before += tasks * splits
            first_part += part_rows(ON_HOST, splits, queries)
        rows.append(Scheduled(0, tasks_before))
        return torch.tensor(rows, dtype=torch.int32, device="cpu")


@functools.lru_cache  # most sequences of a batch have the same few numbers of queries
def _tiling(packing: _HeadPacking, rule: DecodeRule, queries: int) -> tuple[int, int]:
    """Returns a packed sequence's tasks before any split, and the KV heads of each."""
    heads = packing.heads_per_task(queries) if queries else 1
    tiles = decode_tiles(
        ON_HOST, queries * packing.group * heads, packing.kv_heads // heads, packing.tile_rows
    )
    tasks = rule.tasks(ON_HOST, queries, tiles)
    return tasks, heads if tasks else 1
