"""From a checked problem to the custom ops: what the front doors share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attention import autograd, ops  # noqa: F401 (importing autograd registers gradients)
from attention.api import (
    checks,
    repeats,
)
from attention.api.options import autocast
from attention.plan import decode
from attention.problem import Problem


def dense_problem(q: Tensor, k: Tensor, v: Tensor, names: tuple[str, str, str] = ("q", "k", "v")) -> Problem:
    """For (batch, seq, heads, dim) tensors."""
    q, k, v = autocast(q), autocast(k), autocast(v)
    checks.check_heads(names[0], q, q)
    checks.check_keys(names[1:], k, v, q)
    checks.check_batch(names[1], k.shape[0], q.shape[0])
    return Problem(q, k, v, max_seqlen_q=q.shape[1], max_seqlen_k=k.shape[1])


def with_dropout(problem: Problem, dropout_p: float) -> Problem:
    if checks.check_real("dropout_p", dropout_p, 0, 1) == 0:
        return problem
    # PyTorch draws it on the device, so checkpointing restores it and a CUDA graph advances it.
    seed = torch.randint(-(2**31), 2**31 - 1, (2,), dtype=torch.int32, device=problem.q.device)
    return problem._replace(seed=seed, dropout_p=dropout_p * 1.0)


def attend(problem: Problem) -> tuple[Tensor, Tensor]:
    """The (out, lse). Where nothing is learned, a few queries take the decode program."""
    learns = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in problem[:5])
    if learns or problem.seed is not None or problem.cu_seqlens_q is not None:
        return ops.attention(*problem)[:2]
    return ops.cached_attention(0, *problem)


def attend_repeatedly(
    given: Problem, options: tuple[Any, ...], check: Callable[[], Problem]
) -> tuple[Tensor, Tensor]:
    """`attend(check())`, where `check` depends on nothing but the tensors of `given` and on `options`."""
    key, repeat = repeats.look_up(given, options)
    if repeat is None:
        problem = check()
        if not repeats.can_remember(key, given, problem):
            return attend(problem)
        repeat = repeats.remember(key, repeats.Repeat(problem, decode.prepare(problem, 0)))
    return repeat.attend(repeat.problem(given))
