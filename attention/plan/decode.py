"""A few queries against a cache, split along the keys and merged."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from attention.kernels import specs
from attention.plan import fitting, planning
from attention.plan.contents import check_contents
from attention.plan.forward import Forward, launcher_for
from attention.problem import Problem, key_capacity
from fused_softmax.runtime.launching import run
from fused_softmax.runtime.spec import dtype_name
from fused_softmax.runtime.targets import Cpu, target_of, threads_for

Results = tuple[Tensor, Tensor]  # out and the LSE
_MERGED_PER_THREAD = 2**15  # elements that are worth waking a thread for


def prepare(problem: Problem, num_splits: int) -> Callable[[Problem], Results]:
    """What runs this problem, and any other that differs only in its tensors' values."""
    target = fitting.target_for(problem.q)
    decodes = planning.decodes(problem.q.shape[1], num_splits, target)
    if not decodes or fitting.is_empty(problem) or problem.blocks is not None:
        forward = Forward(problem)
        return lambda problem: forward(problem)[:2]
    return _Decoder(problem, num_splits)


class _Decoder:
    def __init__(self, problem: Problem, num_splits: int) -> None:
        target, (batch, queries, heads, _) = fitting.target_for(problem.q), problem.q.shape
        dims = fitting.head_dims(problem, target)
        spec = planning.decode(fitting.variant_of(problem), dims, target)
        capacity = key_capacity(problem.k, problem.block_table)
        shape = planning.DecodeShape(batch, queries, heads, problem.k.shape[2], capacity, sum(dims))
        rows, splits, threads = planning.decode_grid(shape, num_splits, spec, target)

        self._target, self._on_cpu = target, isinstance(target, Cpu)
        grid = {"splits": splits, "threads": threads}
        self._launch = launcher_for(target, spec, fitting.scalars_of(problem) | grid, "lses")
        self._is_whole = splits == 1 and queries == 1 and dims[1] == problem.v.shape[3]
        self._lses = (batch, heads, 1) if self._is_whole else (splits, batch, heads, queries)
        self._outs = (batch, 1, heads, dims[1]) if self._is_whole else (*self._lses, dims[1])
        self._rows, self._width = rows, dims[1]

    def __call__(self, problem: Problem) -> Results:
        if self._on_cpu:
            check_contents(problem)
        q, tensors = problem.q, fitting.tensors_of(problem, self._target)
        outs = q.new_empty(size=self._outs, dtype=torch.float32)
        lses = outs.new_empty(size=self._lses)
        tensors["outs"], tensors["lses"] = outs.view(-1, self._rows, self._width), lses.view(-1, self._rows)
        self._launch(tensors)
        if self._is_whole:
            return outs if q.dtype == outs.dtype else outs.to(dtype=q.dtype), lses
        return merge(outs.transpose(2, 3)[..., : problem.v.shape[3]], lses, q.dtype)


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
