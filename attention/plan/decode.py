"""The plan of the decode kernel, which packs GQA heads and splits long sequences, and of its merge."""

import math
from typing import Any, NamedTuple

import torch

from attention.plan.common import ELEMENTS_PER_TASK, Planner
from fused_softmax.runtime.launching.pages import allocator, meta
from fused_softmax.runtime.spec import Launch, Tensors, dtype_name

_KEYS_PER_SPLIT = 512  # at least, in a packed batch
_QUERY_WORKERS = 8  # that share a packed sequence's merge


class _Grid(NamedTuple):
    """For a packed batch these are bounds, and the schedule has each sequence's own."""

    tasks: int
    splits: int
    heads_per_task: int
    parts: int  # tokens in the splits' results


def decode(planner: Planner, decoded: int, num_splits: int) -> Launch:
    """Writes `out` and `lse` for the sequences of up to `decoded` queries."""
    spec, heads, width = planner.spec("decode"), planner.q.shape[2], planner.dims[1]
    schedule = None
    if planner.is_packed:
        grid, rule = _packed_grid(planner, spec, decoded, num_splits)
        schedule, workers = planner.scheduler(spec, grid.tasks, **rule), planner.packed_workers(grid.tasks)
    else:
        heads_per_task, splits, workers = planner.decode_grid(spec, num_splits)
        grid = _dense_grid(planner, spec, splits, heads_per_task)
    parts = {"outs": meta((grid.parts, heads, width), torch.float32)}
    parts["lses"] = meta((2, grid.parts, heads), torch.float32)
    sizes = {"tasks": grid.tasks, "splits": grid.splits, "heads_per_task": grid.heads_per_task}
    launch, read = planner.launcher(spec, workers, **sizes, **parts), planner.reader(spec)
    merge = _merge(planner, grid, parts) if grid.parts else None
    new_outs, new_lses = (allocator(x.shape, x.dtype) for x in parts.values())

    def run(tensors: Tensors) -> None:
        lse = tensors["lse"]
        results = {"out": tensors["out"], "lse": lse}
        # Without splits, any tensor of the right dtype will do.
        results["outs"], results["lses"] = (new_outs(lse), new_lses(lse)) if merge else (lse, lse)
        if schedule:
            results["schedule"] = schedule(tensors)
        launch(read(tensors) | results)
        if merge:
            merge(results)

    return run


def _dense_grid(planner: Planner, spec: Any, splits: int, heads_per_task: int) -> _Grid:
    (batch, queries, heads, _), kv_heads = planner.q.shape, planner.k.shape[2]
    tiles = math.ceil(queries * heads // kv_heads * heads_per_task / spec.queries)
    tasks = batch * splits * kv_heads // heads_per_task * tiles
    return _Grid(tasks, splits, heads_per_task, batch * splits * queries * (splits > 1))


def _packed_grid(planner: Planner, spec: Any, decoded: int, num_splits: int) -> tuple[_Grid, dict[str, int]]:
    """Also the scalars by which the schedule splits a sequence.

    Given `num_splits`, only its own length counts. Otherwise it gets its share of `wanted_tasks`.
    """
    (_, total, heads, _), kv_heads, batch = planner.q.shape, planner.k.shape[2], planner.batch
    wanted = 0 if num_splits else planner.wanted_decode_tasks()
    splits = min(num_splits or wanted, math.ceil(planner.capacity / _KEYS_PER_SPLIT))
    tiles = kv_heads * (min(total, batch * decoded) * (heads // kv_heads) // spec.queries + batch)
    tasks, parts = tiles * splits, min(total, batch * planner.most_decoded) * splits * (splits > 1)
    if wanted:  # a task has at most a tile of rows
        tasks, parts = min(tasks, tiles + wanted), min(parts, math.ceil(wanted * spec.queries / heads))
    rule = dict(decoded=decoded, splittable=planner.most_decoded, most_splits=splits, wanted_tasks=wanted)
    return _Grid(tasks, splits, 1, parts), rule | {"keys_per_split": _KEYS_PER_SPLIT}


def _merge(planner: Planner, grid: _Grid, parts: Tensors) -> Launch:
    """The merge sees the parts as (parts, batch, queries), or in a packed batch as one run of queries."""
    workers = (
        min(max(planner.lengths.max_seqlen_q, 1), _QUERY_WORKERS) if planner.is_packed else planner.q.shape[1]
    )
    tokens = (1, 1, grid.parts) if planner.is_packed else (planner.batch, grid.splits, workers)
    views = {
        "outs": parts["outs"].unflatten(0, tokens).transpose(0, 1),
        "lses": parts["lses"].unflatten(1, tokens).permute(0, 2, 1, 4, 3),
    }
    spec = planner.merge_kernel("float32", dtype_name(planner.q.dtype), planner.is_packed)
    tasks = math.ceil(parts["outs"].numel() / ELEMENTS_PER_TASK)
    return planner.bind(planner.target, spec, tasks, **views, batch=planner.batch, query_workers=workers)
