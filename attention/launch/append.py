"""The KV cache's append."""

import math

import torch

from attention import specs
from attention.launch import fitting
from attention.launch.contents import check_contents, check_rotary_positions
from attention.problem import Problem, Rotary, key_capacity
from fused_softmax.runtime.spec import dtype_name
from fused_softmax.runtime.targets import Cpu, run, threads_for

_COPIED_PER_THREAD = 2**15  # elements that are worth waking a thread for


def append(problem: Problem, new_k: torch.Tensor, new_v: torch.Tensor, rotary: Rotary) -> torch.Tensor:
    """Writes into `problem.k` and `problem.v`. Returns the rotated queries, or without rotary nothing."""
    q, target = problem.q, fitting.target_for(problem.q)
    if isinstance(target, Cpu):  # all of it before the first write
        check_contents(problem)
        check_rotary_positions(problem, rotary)
    rotated_q = q.new_empty(0 if rotary.cos is None else q.shape)
    if 0 in (q.shape[0], problem.k.numel(), key_capacity(problem.k, problem.block_table)):
        return rotated_q.zero_()  # there is no key for them to meet

    optional = {name: getattr(problem, name) for name in ("cache_seqlens", "cache_batch_idx", "block_table")}
    optional |= {"cos": rotary.cos, "sin": rotary.sin}
    variant = specs.Variant(dtype_name(q.dtype), fitting.described(optional))
    spec = (specs.CpuAppend if isinstance(target, Cpu) else specs.CudaAppend)(variant, rotary.interleaved)
    arguments = {
        "q": q,
        "rotated_q": rotated_q,
        "k": problem.k,
        "v": problem.v,
        "new_k": new_k,
        "new_v": new_v,
    }
    if tokens := max(new_k.shape[1], 0 if rotary.cos is None else q.shape[1]):
        threads = threads_for(math.ceil((new_k.numel() + rotated_q.numel() + 1) / _COPIED_PER_THREAD))
        counts = {"tokens": tokens, "query_step": int(rotary.queries_advance), "threads": threads}
        run(target, spec, {**arguments, **optional, **counts})
    return rotated_q
