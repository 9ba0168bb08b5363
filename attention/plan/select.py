"""The plan of `select_keys`.

It takes q's tokens in chunks. One kernel writes a chunk's scores to a scratch buffer, and a row operation
lists the best keys in each of its rows. The buffer has a bounded number of rows, whatever the queries.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from attention.calls import KeySelection
from attention.kernels.specs import KeyScoresGrid
from attention.options import MAX_LENGTH
from attention.plan.indices import checking_indices
from attention.plan.launches import HeadAccess
from attention.plan.protocols import Backend, KeyScorer
from attention.plan.results import Allocate, Filled
from attention.plan.workload import Workload
from fused_softmax.rows.operations.descriptors import RESULT, X
from fused_softmax.rows.operations.top_columns import LENGTH, MAX_COLUMNS, NO_COLUMN
from fused_softmax.rows.plan.top_columns import bind_top_columns
from fused_softmax.runtime.launching.pages import allocator
from fused_softmax.runtime.pytorch.dispatch import Plan
from fused_softmax.runtime.spec import Launch, Tensors

_TASKS_PER_WORKER = 8  # so that the workers end at about the same time, although causal tasks are unequal


class _Chunk(NamedTuple):
    """Some adjacent tokens of q, counted through all its slots, and their two launches."""

    tokens: slice
    score: Launch
    choose: Launch


@dataclass(frozen=True)
class _SelectPlan:
    chunks: tuple[_Chunk, ...]
    access: HeadAccess
    copied: tuple[str, ...]  # of q and k, those that the kernel cannot read in place
    new_scores: Allocate
    new_visible: Allocate
    new_indices: Allocate

    def __call__(self, tensors: Tensors) -> Tensor:
        q = tensors["q"]
        scores = self.new_scores(q)
        visible = self.new_visible(q)
        indices = self.new_indices(q)
        inputs = tensors | {"scores": scores, "visible": visible}
        inputs["weights"] = tensors["weights"].float().contiguous()
        for name in self.copied:
            inputs[name] = self.access.readable(inputs[name])
        if self.access.cache_view is not None:
            inputs["k"] = inputs["k"].view(self.access.cache_view)

        rows = indices.view(-1, indices.shape[3])
        for chunk in self.chunks:
            chunk.score(inputs)
            chunk.choose({X.name: scores, LENGTH.name: visible, RESULT.name: rows[chunk.tokens]})
        return indices


def select_plan(backend: Backend, call: KeySelection) -> Plan:
    """Returns a plan whose result is the indices, (slots, queries, 1, count)."""
    target = backend.platform.target
    work = Workload(call.problem)
    slots, queries, _, _ = work.q.shape
    tokens = slots * queries
    if tokens > MAX_LENGTH:
        raise ValueError(f"q has more than {MAX_LENGTH} tokens in all: split the batch")
    max_keys = _max_keys(work)
    new_indices = allocator((slots, queries, 1, call.count), torch.int32)
    if work.is_empty or max_keys == 0 or call.count == 0:
        no_keys = Filled(new_indices, NO_COLUMN)
        return checking_indices(target, work, lambda tensors: no_keys(tensors["q"]))

    scorer = backend.key_scorer(work, call)
    max_rows = max(scorer.scratch_floats // max_keys, scorer.workers)
    chunk_rows = math.ceil(tokens / math.ceil(tokens / max_rows))  # even, so that the last is not tiny
    chunks = []
    for first in range(0, tokens, chunk_rows):
        rows = min(chunk_rows, tokens - first)
        score = scorer.bind(_grid(scorer, first, rows, max_keys))
        chunks.append(
            _Chunk(slice(first, first + rows), score, bind_top_columns(target, rows, max_keys, call.count))
        )
    plan = _SelectPlan(
        chunks=tuple(chunks),
        access=scorer.access,
        copied=tuple(
            name for name, x in (("q", work.q), ("k", work.k)) if not scorer.access.reads_in_place(x)
        ),
        new_scores=allocator((chunk_rows, max_keys), torch.float32),
        new_visible=allocator((chunk_rows,), torch.int64),
        new_indices=new_indices,
    )
    return checking_indices(target, work, plan)


def _max_keys(work: Workload) -> int:
    """Returns the max number of keys that a sequence may have, which is the width of the scores."""
    lengths = work.lengths
    max_keys = min(lengths.max_seqlen_k, work.capacity)
    if lengths.cu_seqlens_k is None and lengths.seqused_k is None and max_keys < work.capacity:
        raise ValueError(
            f"max_seqlen_k must be at least the {work.capacity} keys, not {max_keys}: or pass seqused_k"
        )
    if max_keys > MAX_COLUMNS:
        raise ValueError(
            f"a sequence may have up to {MAX_COLUMNS} keys, not {max_keys}: pass a lower max_seqlen_k"
        )
    return max_keys


def _grid(scorer: KeyScorer, first_token: int, rows: int, max_keys: int) -> KeyScoresGrid:
    """Gives a task as many rows, which share its keys, as leave enough tasks for the machine."""
    key_ranges = math.ceil(max_keys / scorer.keys_per_task)
    rows_to_fill = rows * key_ranges // (_TASKS_PER_WORKER * scorer.workers)
    rows_per_task = max(min(rows_to_fill, scorer.max_rows_per_task), 1)
    tasks = math.ceil(rows / rows_per_task) * key_ranges
    return KeyScoresGrid(tasks=tasks, first_token=first_token, rows=rows, rows_per_task=rows_per_task)
