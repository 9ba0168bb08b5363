"""The forward pass."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from attention.kernels.specs import CpuSpec, CudaSpec, HopperSpec
from attention.plan import fitting, planning
from attention.plan.block_sparse import block_lists_of
from attention.plan.contents import check_contents
from attention.plan.hopper import PersistentLauncher
from attention.problem import Problem, batch_size, is_banded
from fused_softmax.runtime.launching import Launcher, run
from fused_softmax.runtime.targets import Cpu, Gpu, Target, threads_for


class Attended(NamedTuple):
    """`shift` and `normaliser` are the LSE in two parts, for the backward pass."""

    out: torch.Tensor
    lse: torch.Tensor
    shift: torch.Tensor
    normaliser: torch.Tensor


class Forward:
    """Serves this problem, and any other that differs only in its tensors' values."""

    def __init__(self, problem: Problem) -> None:
        self._target = target = fitting.target_for(problem.q)
        (slots, queries, heads, _), dims = problem.q.shape, fitting.head_dims(problem, target)
        self._out, self._rows = (slots, queries, heads, dims[1]), (slots, heads, queries)
        self._launch = None
        if not fitting.is_empty(problem):
            self._spec = spec = planning.forward(
                fitting.variant_of(problem), dims, target, is_banded(problem)
            )
            threads = threads_for(heads * max(slots * math.ceil(queries / spec.queries), batch_size(problem)))
            grid = {"threads": threads, "l2_swizzle": _l2_swizzle(problem, target)}
            self._launch = launcher_for(target, spec, fitting.scalars_of(problem) | grid, "lse")

    def __call__(self, problem: Problem) -> Attended:
        if isinstance(self._target, Cpu):
            check_contents(problem)
        is_empty, tensors = self._launch is None, fitting.tensors_of(problem, self._target)
        out = tensors["out"] = (
            problem.q.new_zeros(self._out)
            if is_empty
            else fitting.new_rows(problem, self._out, problem.cu_seqlens_q, self._target)
        )
        rows = [
            fitting.new_result(problem, self._rows, torch.float32, is_empty, fill)
            for fill in (-math.inf, 0, 0)
        ]
        if self._launch:
            tensors["lse"], tensors["shift"], tensors["normaliser"] = rows
            tensors["block_lists"] = block_lists_of(problem, self._spec)
            self._launch(tensors)
        elif problem.sink is not None:
            rows[0].copy_(problem.sink[:, None])
        return Attended(fitting.trimmed(out, problem.v.shape[3]), *rows)


def launcher_for(
    target: Target, spec: CpuSpec | CudaSpec, scalars: dict[str, Any], lse: str
) -> Callable[[dict[str, Any]], None]:
    """`lse` names the result in which a mod's mistake would show."""
    if spec.variant.has_mods and isinstance(target, Cpu):
        return lambda tensors: _run_watching_mods(target, spec, scalars | tensors, tensors[lse])
    if isinstance(spec, HopperSpec) and isinstance(target, Gpu):
        return PersistentLauncher(target, spec, scalars)
    return Launcher(target, spec, scalars)


def _l2_swizzle(problem: Problem, target: Target) -> int:
    if isinstance(target, Cpu) or not is_banded(problem):
        return 1
    k, v, heads = problem.k, problem.v, problem.q.shape[2]
    per_head = (
        max(problem.max_seqlen_k, 1) * (k.shape[3] + v.shape[3]) * k.element_size() * k.shape[2] / heads
    )
    return planning.l2_swizzle(heads * (batch_size(problem) if problem.cu_seqlens_q is None else 1), per_head)


def _run_watching_mods(target: Target, spec: Any, arguments: dict[str, Any], lse: torch.Tensor) -> None:
    """A mod that out_of_bounds makes its score NaN. A second run tells that from any other NaN."""
    run(target, spec, arguments)
    if (before := lse.isnan()).any():
        run(target, spec, {**arguments, "out_of_bounds_score": 0.0})
        if (before & ~lse.isnan()).any():
            shapes = ", ".join(
                str(tuple(tensor.shape)) for name, tensor in arguments.items() if "captured" in name
            )
            raise IndexError(
                f"score_mod or mask_mod indexes outside a captured tensor ({shapes}) or divides an "
                "integer by 0: clamp the index or the divisor, or mask those places"
            )
