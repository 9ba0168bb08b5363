"""The plan of the decode kernel, which packs GQA heads and splits long sequences, and of its merge.

A back end calls `split_dense` or `split_packed`, binds its kernel to the result, and calls `decode_plan`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from attention.kernels.specs import AttentionSpec, DecodeGrid, MergeGrid
from attention.kernels.split_kv import ON_HOST, DecodeRule, decode_tiles, part_rows
from attention.plan.launches import HeadAccess, Inputs
from attention.plan.protocols import DecodeRequest, NewSchedule, Parts, Platform
from attention.plan.results import Allocate
from attention.plan.workload import Workload
from fused_softmax.runtime.launching.pages import allocator, meta
from fused_softmax.runtime.spec import Launch, Tensors, dtype_name

# A split must have so many keys to be worth its share of the merge.
_MIN_DENSE_SPLIT_KEYS = 256
_MIN_PACKED_SPLIT_KEYS = 512
_MAX_QUERY_WORKERS = 8  # that share a packed sequence's merge


class Splitting(NamedTuple):
    """How a batch is divided into decode tasks. A packed batch has only bounds here, and a `rule`."""

    grid: DecodeGrid
    parts: Parts  # outs is (rows, heads, dim), and lses (max or sum, rows, heads)
    rule: DecodeRule | None = None


def max_dense_splits(work: Workload) -> int:
    return math.ceil(work.max_keys / _MIN_DENSE_SPLIT_KEYS)


def split_dense(
    platform: Platform,
    work: Workload,
    spec: AttentionSpec,
    num_splits: int,
    splits_to_fill: Callable[[int], int],
    heads_per_task: int = 1,
) -> Splitting:
    """Gives every sequence `num_splits`, or if that is 0, as many as keep the machine busy.

    `splits_to_fill` is the back end's answer to that, from the number of tasks before any split.
    """
    queries = work.q.shape[1]
    if work.is_sparse:
        tasks = work.batch * queries * decode_tiles(ON_HOST, work.group, work.kv_heads, spec.queries)
    else:
        rows = queries * work.group * heads_per_task
        tasks = work.batch * decode_tiles(ON_HOST, rows, work.kv_heads // heads_per_task, spec.queries)
    splits = num_splits or min(splits_to_fill(tasks), max_dense_splits(work))
    grid = DecodeGrid(tasks=tasks * splits, splits=splits, heads_per_task=heads_per_task)
    return Splitting(grid, _parts(platform, work, part_rows(ON_HOST, splits, work.batch * queries)))


def split_packed(
    platform: Platform,
    work: Workload,
    spec: AttentionSpec,
    request: DecodeRequest,
    *,
    splittable: int,
    tasks_to_fill: int,
) -> Splitting:
    """Makes the rule by which a schedule splits each sequence of up to `splittable` queries.

    Given `num_splits`, only a sequence's own length counts. Otherwise it gets its share of `tasks_to_fill`,
    which is how many tasks of equal length would keep the machine busy.
    """
    wanted_tasks = 0 if request.num_splits else tasks_to_fill
    max_splits = min(request.num_splits or wanted_tasks, math.ceil(work.capacity / _MIN_PACKED_SPLIT_KEYS))
    rule = DecodeRule(
        decoded=request.decoded,
        splittable=splittable,
        max_splits=max_splits,
        wanted_tasks=wanted_tasks,
        keys_per_split=_MIN_PACKED_SPLIT_KEYS,
    )

    total_queries = work.q.shape[1]
    decoded_queries = min(total_queries, work.batch * request.decoded)
    # Besides the whole tiles, each sequence may have a partial one.
    tiles = work.kv_heads * (decoded_queries * work.group // spec.queries + work.batch)
    tasks = tiles * max_splits
    rows = part_rows(ON_HOST, max_splits, min(total_queries, work.batch * splittable))
    if wanted_tasks:  # the splits add at most so many tasks, each with at most a tile of rows
        tasks = min(tasks, tiles + wanted_tasks)
        rows = min(rows, math.ceil(wanted_tasks * spec.queries / work.heads))
    grid = DecodeGrid(tasks=tasks, splits=max_splits, heads_per_task=1)
    return Splitting(grid, _parts(platform, work, rows), rule)


class _Merge(NamedTuple):
    new_outs: Allocate
    new_lses: Allocate
    launch: Launch


@dataclass(frozen=True)
class DecodePlan:
    """Writes `out` and `lse` for the sequences that the decode kernel takes."""

    inputs: Inputs
    new_schedule: NewSchedule | None  # for a packed batch
    launch: Launch
    merge: _Merge | None  # None if no sequence can be split

    def __call__(self, tensors: Tensors) -> None:
        merge = self.merge
        lse = tensors["lse"]
        if merge is None:  # nothing is written to the parts, so any tensor of their dtype will do
            outs = lses = lse
        else:
            outs = merge.new_outs(lse)
            lses = merge.new_lses(lse)
        results = {"out": tensors["out"], "lse": lse, "outs": outs, "lses": lses}
        if self.new_schedule is not None:
            results["schedule"] = self.new_schedule(tensors)
        inputs = self.inputs(tensors)
        inputs.update(results)
        self.launch(inputs)
        if merge is not None:
            merge.launch(results)


def decode_plan(
    platform: Platform,
    work: Workload,
    splitting: Splitting,
    *,
    spec: AttentionSpec,
    access: HeadAccess,
    new_schedule: NewSchedule | None,
    launch: Launch,
) -> DecodePlan:
    """Adds the merge to a decode kernel that is bound to the `splitting`'s grid and parts."""
    for_backward = ("shift", "normaliser") if work.is_sparse else ()
    inputs = Inputs.of(work, access, (spec.queries, spec.keys), more=for_backward)
    merge = _merge(platform, work, splitting) if splitting.parts.outs.shape[0] else None
    return DecodePlan(inputs, new_schedule, launch, merge)


def _parts(platform: Platform, work: Workload, rows: int) -> Parts:
    _, value_dim = platform.padded_dims(work)
    return Parts(
        outs=meta((rows, work.heads, value_dim), torch.float32),
        lses=meta((2, rows, work.heads), torch.float32),
    )


def _merge(platform: Platform, work: Workload, splitting: Splitting) -> _Merge:
    """The merge sees the parts' rows as (splits, batch, queries), or if packed as one run of queries."""
    outs, lses = splitting.parts
    if work.is_packed:
        query_workers = min(max(work.lengths.max_seqlen_q, 1), _MAX_QUERY_WORKERS)
        rows = 1, 1, outs.shape[0]
    else:
        query_workers = work.q.shape[1]
        rows = work.batch, splitting.grid.splits, query_workers
    views = Parts(
        outs=outs.unflatten(0, rows).transpose(0, 1),
        lses=lses.unflatten(1, rows).permute(0, 2, 1, 4, 3),
    )
    grid = MergeGrid(batch=work.batch, query_workers=query_workers)
    launch = platform.merge(views, grid, out_dtype=dtype_name(work.q.dtype), packed=work.is_packed)
    return _Merge(allocator(outs.shape, outs.dtype), allocator(lses.shape, lses.dtype), launch)
