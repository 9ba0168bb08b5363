"""Turns a problem into a kernel's arguments, copying only what the kernel cannot read where it is."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F

from attention.problem import Problem, batch_size, scales_first
from attention.specs import DROPOUT_LEVELS, GPU_VECTOR, Variant
from fused_softmax.runtime.spec import dtype_name
from fused_softmax.runtime.targets import Cpu, Target, is_aligned, target_of

_OPTIONAL = [
    name for name, default in Problem._field_defaults.items() if default is None and name != "blocks"
]


def target_for(q: torch.Tensor) -> Target:
    target = target_of(q.device)
    if q.dtype == torch.float32 and not isinstance(target, Cpu):
        raise TypeError("q is torch.float32, which GPU attention does not take: use float16 or bfloat16")
    return target


def described(tensors: Mapping[str, torch.Tensor | None]) -> tuple[tuple[str, str], ...]:
    return tuple((name, dtype_name(tensor.dtype)) for name, tensor in tensors.items() if tensor is not None)


def variant_of(problem: Problem, **more: torch.Tensor) -> Variant:
    optional = described({**{name: getattr(problem, name) for name in _OPTIONAL}, **more})
    optional += (("visits", "int32"),) * (problem.blocks is not None)
    captured = tuple((dtype_name(tensor.dtype), max(tensor.dim(), 1)) for tensor in problem.captured)
    mods = (problem.score_mod, problem.mask_mod, captured)
    return Variant(dtype_name(problem.q.dtype), optional, scales_first(problem), problem.softcap > 0, *mods)


def arguments_of(problem: Problem, target: Target) -> dict[str, Any]:
    return {
        **problem._asdict(),
        **{name: readable(getattr(problem, name), target) for name in "qkv"},
        **{
            f"captured{n}": torch.atleast_1d(x.detach().resolve_neg()) for n, x in enumerate(problem.captured)
        },
        "stray_score": math.nan,
        "batch": batch_size(problem),
        "drop_below": round(problem.dropout_p * DROPOUT_LEVELS),
        "survivor_scale": 1 / (1 - problem.dropout_p) if problem.dropout_p < 1 else 0.0,
    }


def head_dims(arguments: Mapping[str, Any]) -> tuple[int, int]:
    return arguments["k"].shape[-1], arguments["v"].shape[-1]


def is_empty(problem: Problem) -> bool:
    no_pages = problem.block_table is not None and problem.block_table.numel() == 0
    return no_pages or 0 in (problem.q.numel(), problem.k.numel(), batch_size(problem))


def new_result(problem: Problem, shape: tuple[int, ...], dtype: torch.dtype, fill: float = 0) -> torch.Tensor:
    """Packed tokens outside every sequence are in no kernel's tile, and keep `fill`."""
    result = problem.q.new_empty(shape, dtype=dtype)
    return result.fill_(fill) if problem.cu_seqlens_q is not None or is_empty(problem) else result


def readable(x: torch.Tensor, target: Target) -> torch.Tensor:
    if isinstance(target, Cpu):
        return with_contiguous_rows(x)
    # A GPU's loads are whole aligned vectors, and TMA takes no stride of 0.
    if x.shape[-1] % GPU_VECTOR:
        x = F.pad(x, (0, -x.shape[-1] % GPU_VECTOR))
    if 1 in x.shape:  # such a dimension's stride is arbitrary, but the driver checks it
        x = x.as_strided(
            x.shape, [x.shape[-1] if n == 1 else s for n, s in zip(x.shape, x.stride(), strict=True)]
        )
    in_place = x.stride(-1) == 1 and 0 not in x.stride() and is_aligned(x)
    return x if in_place else x.clone(memory_format=torch.contiguous_format)


def with_contiguous_rows(x: torch.Tensor) -> torch.Tensor:
    return x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)


def trimmed(x: torch.Tensor, dim: int) -> torch.Tensor:
    """Without the padding that `readable` adds."""
    return x if x.shape[-1] == dim else x[..., :dim].clone(memory_format=torch.contiguous_format)
