"""Fits a problem's tensors to the planned kernel, and runs it."""

import torch
import torch.nn.functional as F

from attention import planning
from attention.problem import Problem
from attention.specs import GPU_VECTOR
from fused_softmax.runtime.targets import Cpu, is_aligned, run, target_of, threads_for


def forward(problem: Problem) -> tuple[torch.Tensor, torch.Tensor]:
    q, target, variant = problem.q, target_of(problem.q.device), planning.variant_of(problem)
    batch, queries, heads, dim = q.shape
    lse = q.new_empty((batch, heads, queries), dtype=torch.float32)
    if q.numel() == 0 or problem.k.numel() == 0:
        return q.new_zeros(q.shape), lse.fill_(-torch.inf)

    fit = _fit_for_cpu if isinstance(target, Cpu) else _fit_for_gpu
    inputs = {name: fit(getattr(problem, name)) for name in "qkv"}
    out = q.new_empty(inputs["q"].shape)
    arguments = {**vars(problem), **inputs, "out": out, "lse": lse}
    if isinstance(target, Cpu):
        spec = planning.cpu_forward(variant, target)
        run(target, spec, {**arguments, "threads": threads_for(batch * heads * -(-queries // spec.queries))})
    else:
        run(target, planning.cuda_forward(variant, out.shape[-1], target), arguments)
    return out if out.shape[-1] == dim else out[..., :dim].contiguous(), lse


def _fit_for_cpu(x: torch.Tensor) -> torch.Tensor:
    return x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)


def _fit_for_gpu(x: torch.Tensor) -> torch.Tensor:
    """Loads are whole aligned vectors, and TMA takes no stride of 0."""
    if x.shape[-1] % GPU_VECTOR:
        x = F.pad(x, (0, -x.shape[-1] % GPU_VECTOR))
    if 1 in x.shape:  # such a dimension's stride is arbitrary, but the driver checks it
        x = x.as_strided(
            x.shape, [x.shape[-1] if n == 1 else s for n, s in zip(x.shape, x.stride(), strict=True)]
        )
    readable = x.stride(-1) == 1 and 0 not in x.stride() and is_aligned(x)
    return x if readable else x.clone(memory_format=torch.contiguous_format)
