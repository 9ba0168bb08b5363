"""The forward pass."""

import math
from typing import Any, NamedTuple

import torch

from attention import planning
from attention.launch import fitting
from attention.launch.contents import check_contents
from attention.launch.visits import visits_of
from attention.problem import Problem, batch_size, is_banded
from fused_softmax.runtime.targets import Cpu, Target, run, threads_for


class Attended(NamedTuple):
    """`shift` and `normaliser` are the LSE in two parts, for the backward pass."""

    out: torch.Tensor
    lse: torch.Tensor
    shift: torch.Tensor
    normaliser: torch.Tensor


def forward(problem: Problem) -> Attended:
    target = fitting.target_for(problem.q)
    if isinstance(target, Cpu):
        check_contents(problem)
    arguments = fitting.arguments_of(problem, target)
    (slots, queries, heads, _), dims = problem.q.shape, fitting.head_dims(problem, target)
    out = fitting.new_result(problem, (slots, queries, heads, dims[1]), problem.q.dtype)
    rows = [
        fitting.new_result(problem, (slots, heads, queries), torch.float32, fill)
        for fill in (-math.inf, 0, 0)
    ]
    results = Attended(out, *rows)
    if not fitting.is_empty(problem):
        spec = planning.forward(fitting.variant_of(problem), dims, target, is_banded(problem))
        threads = threads_for(heads * max(slots * math.ceil(queries / spec.queries), arguments["batch"]))
        arguments |= {**results._asdict(), "visits": visits_of(problem, spec), "threads": threads}
        arguments["heads_abreast"] = _heads_abreast(problem, target)
        run_watching_mods(target, spec, arguments, results.lse)
    elif problem.sink is not None:
        results.lse.copy_(problem.sink[:, None])
    return results._replace(out=fitting.trimmed(out, problem.v.shape[3]))


def _heads_abreast(problem: Problem, target: Target) -> int:
    if isinstance(target, Cpu) or not is_banded(problem):
        return 1
    k, v, heads = problem.k, problem.v, problem.q.shape[2]
    per_head = (
        max(problem.max_seqlen_k, 1) * (k.shape[3] + v.shape[3]) * k.element_size() * k.shape[2] / heads
    )
    return planning.heads_abreast(
        heads * (batch_size(problem) if problem.cu_seqlens_q is None else 1), per_head
    )


def run_watching_mods(target: Target, spec: Any, arguments: dict[str, Any], lse: torch.Tensor) -> None:
    """A mod that strays makes its score NaN. On the CPU, a second run tells that from any other NaN."""
    run(target, spec, arguments)
    if spec.variant.has_mods and isinstance(target, Cpu) and (before := lse.isnan()).any():
        run(target, spec, {**arguments, "stray_score": 0.0})
        if (before & ~lse.isnan()).any():
            shapes = ", ".join(
                str(tuple(tensor.shape)) for name, tensor in arguments.items() if "captured" in name
            )
            raise IndexError(
                f"score_mod or mask_mod indexes outside a captured tensor ({shapes}) or divides an "
                "integer by 0: clamp the index or the divisor, or mask those places"
            )
