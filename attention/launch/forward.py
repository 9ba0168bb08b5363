"""The forward pass, in one piece or split along the keys and merged."""

import math
from typing import Any, NamedTuple

import torch

from attention import planning, specs
from attention.launch import fitting
from attention.launch.contents import check_contents
from attention.launch.visits import visits_of
from attention.problem import Problem, batch_size, is_banded, key_capacity
from fused_softmax.runtime.spec import dtype_name
from fused_softmax.runtime.targets import Cpu, Target, run, target_of, threads_for

_MERGED_PER_THREAD = 2**15  # elements that are worth waking a thread for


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
    (slots, queries, heads, _), dims = problem.q.shape, fitting.head_dims(arguments)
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
        _run_watching_mods(target, spec, arguments, results.lse)
    elif problem.sink is not None:
        results.lse.copy_(problem.sink[:, None])
    return results._replace(out=fitting.trimmed(out, problem.v.shape[3]))


def cached(problem: Problem, num_splits: int) -> tuple[torch.Tensor, torch.Tensor]:
    target, (batch, queries, heads, _) = fitting.target_for(problem.q), problem.q.shape
    if (
        fitting.is_empty(problem)
        or problem.blocks is not None
        or not planning.decodes(queries, num_splits, target)
    ):
        return forward(problem)[:2]
    if isinstance(target, Cpu):
        check_contents(problem)
    arguments = fitting.arguments_of(problem, target)
    spec = planning.decode(fitting.variant_of(problem), fitting.head_dims(arguments), target)

    kv_heads, capacity = problem.k.shape[2], key_capacity(problem.k, problem.block_table)
    rows, width = heads // kv_heads * queries, arguments["v"].shape[3]
    if isinstance(target, Cpu):
        per_head = batch * (num_splits or math.ceil(capacity / spec.keys))
        rows *= planning.kv_heads_abreast(kv_heads, spec.queries // rows, per_head, torch.get_num_threads())
    tasks = batch * heads * queries // rows * math.ceil(rows / spec.queries)
    splits = num_splits or planning.decode_splits(tasks, capacity, torch.get_num_threads(), target)
    outs = problem.q.new_empty((splits, batch, heads, queries, width), dtype=torch.float32)
    lses = problem.q.new_empty((splits, batch, heads, queries), dtype=torch.float32)
    parts = {"outs": outs.view(-1, rows, width), "lses": lses.view(-1, rows), "splits": splits}
    _run_watching_mods(target, spec, {**arguments, **parts, "threads": threads_for(tasks * splits)}, lses)
    return merge(outs.transpose(2, 3)[..., : problem.v.shape[3]], lses, problem.q.dtype)


def merge(outs: torch.Tensor, lses: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """`outs` is (parts, batch, queries, heads, dim), and `lses` (parts, batch, heads, queries)."""
    target = target_of(outs.device)
    out, lse = outs.new_empty(outs.shape[1:], dtype=dtype), lses.new_empty(lses.shape[1:])
    if out.numel():
        spec = (specs.CpuMerge if isinstance(target, Cpu) else specs.CudaMerge)(
            dtype_name(outs.dtype), dtype_name(dtype)
        )
        arguments = {"outs": fitting.with_contiguous_rows(outs), "lses": lses, "out": out, "lse": lse}
        run(target, spec, {**arguments, "threads": threads_for(math.ceil(outs.numel() / _MERGED_PER_THREAD))})
    return out, lse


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


def _run_watching_mods(target: Target, spec: Any, arguments: dict[str, Any], lse: torch.Tensor) -> None:
    """A mod that strays makes its score NaN. On the CPU, a second run tells that from any other NaN."""
    run(target, spec, arguments)
    if spec.variant.has_mods and isinstance(target, Cpu) and (before := lse.isnan()).any():
        run(target, spec, {**arguments, "stray_score": 0.0})
        if (before & ~lse.isnan()).any():
            shapes = ", ".join(str(tuple(tensor.shape)) for tensor in arguments["captured"])
            raise IndexError(
                f"score_mod or mask_mod indexes outside a captured tensor ({shapes}) or divides an "
                "integer by 0: clamp the index or the divisor, or mask those places"
            )
