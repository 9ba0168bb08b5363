"""The KV cache's append."""

import math
from typing import Any

import torch
from torch import Tensor

from attention.kernels import specs
from attention.plan import fitting
from attention.plan.contents import check_contents, check_rotary_positions
from attention.problem import Problem, Rotary, key_capacity
from fused_softmax.runtime.launching import Launcher
from fused_softmax.runtime.spec import dtype_name
from fused_softmax.runtime.targets import Cpu, threads_for

_COPIED_PER_THREAD = 2**15  # elements that are worth waking a thread for


class Appender:
    """Serves these arguments, and any others that differ only in their tensors' values."""

    def __init__(self, problem: Problem, new_k: Tensor, rotary: Rotary) -> None:
        q, target = problem.q, fitting.target_for(problem.q)
        self._on_cpu, rotated = isinstance(target, Cpu), 0 if rotary.cos is None else q.numel()
        variant = specs.Variant(dtype_name(q.dtype), fitting.described(_optional(problem, rotary)))
        spec = (specs.CpuAppend if self._on_cpu else specs.CudaAppend)(variant, rotary.interleaved)
        tokens = max(new_k.shape[1], q.shape[1] if rotated else 0)
        threads = threads_for(math.ceil((new_k.numel() + rotated + 1) / _COPIED_PER_THREAD))
        counts = {"tokens": tokens, "query_step": int(rotary.queries_advance), "threads": threads}
        is_idle = 0 in (tokens, q.shape[0], problem.k.numel(), key_capacity(problem.k, problem.block_table))
        self._launch = None if is_idle else Launcher(target, spec, counts)

    def __call__(self, problem: Problem, new_k: Tensor, new_v: Tensor, rotary: Rotary) -> Tensor:
        """Writes into `problem.k` and `problem.v`. Returns the rotated queries, or without rotary nothing."""
        q, k, v = problem[:3]
        if self._on_cpu:  # all of it before the first write
            check_contents(problem)
            check_rotary_positions(problem, rotary)
        rotated_q = q.new_empty(size=(0,) if rotary.cos is None else q.shape)
        if self._launch is None:
            return rotated_q.zero_()  # there is no key for them to meet
        torch.autograd.graph.increment_version((k, v))
        tensors = {"q": q, "rotated_q": rotated_q, "k": k, "v": v, "new_k": new_k, "new_v": new_v}
        self._launch(tensors | _optional(problem, rotary))
        return rotated_q


def _optional(problem: Problem, rotary: Rotary) -> dict[str, Any]:
    return {
        "cache_seqlens": problem.cache_seqlens,
        "cache_batch_idx": problem.cache_batch_idx,
        "block_table": problem.block_table,
        "cos": rotary.cos,
        "sin": rotary.sin,
    }
