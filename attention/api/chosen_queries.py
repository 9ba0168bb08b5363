"""Cuts a problem down to some of its queries, for `attention_weights` and `attention_statistics`."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attention.api import checks
from attention.options import UNBOUNDED
from attention.problem import Problem
from fused_softmax.checks import check_integer

Queries = slice | Sequence[int] | Tensor


class Positions(NamedTuple):
    """The ops' int32 arguments that say which queries were chosen."""

    query_positions: Tensor
    all_positions: Tensor


def with_chosen_queries(problem: Problem, queries: Queries) -> tuple[Problem, Positions]:
    """Returns the problem with only those rows of q, its mask and its sinks, and their positions.

    A position outside q stays outside, for the plan or the kernel to find without a host sync.
    """
    q = problem.q
    count = q.shape[1]
    all_positions = torch.arange(count, dtype=torch.int32, device=q.device)
    rows: slice | Tensor
    if isinstance(queries, slice):
        rows = _checked_slice(queries)
        positions = all_positions[rows]
    else:
        given = _as_indices(queries, q).long()
        positions = torch.where(given < 0, given + count, given).clamp(-1, count)
        rows = positions.clamp(0, count - 1)

    mask, score = problem.mask, problem.score
    if mask.attn_mask is not None and mask.attn_mask.shape[2] != 1:
        chosen = mask.attn_mask[:, :, rows]
        mask = mask._replace(attn_mask=chosen if chosen.numel() else None)
    if score.token_sink is not None:
        score = score._replace(token_sink=score.token_sink[:, :, rows])
    lengths = problem.lengths._replace(max_seqlen_q=UNBOUNDED)
    problem = problem._replace(q=q[:, rows], mask=mask, score=score, lengths=lengths)
    return problem, Positions(positions.int(), all_positions)


def _checked_slice(queries: slice) -> slice:
    start, stop, step = (
        None if bound is None else check_integer("each part of the slice queries", bound)
        for bound in (queries.start, queries.stop, queries.step)
    )
    if step is not None and step < 1:
        raise ValueError(f"queries must have a positive step, not {step}: or pass the positions")
    return slice(start, stop, step)


def _as_indices(queries: Sequence[int] | Tensor, q: Tensor) -> Tensor:
    if isinstance(queries, list | tuple | range):
        positions = [check_integer("each of queries", position) for position in queries]
        queries = torch.tensor(positions, dtype=torch.int64, device=q.device)
    if not isinstance(queries, Tensor):
        raise TypeError(f"queries must be a slice, or a list or a tensor of positions, not {queries!r}")
    checks.check_companion("queries", queries, q, (torch.int32, torch.int64))
    checks.check_rank("queries", queries, ("chosen",))
    if q.shape[1] == 0 and queries.shape[0] > 0:
        raise IndexError("queries has positions, but q has no queries")
    return queries
