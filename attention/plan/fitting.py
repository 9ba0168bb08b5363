"""Turns a problem into a kernel's arguments, copying only what the kernel cannot read where it is."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F

from attention.kernels.specs import DROPOUT_LEVELS, GPU_VECTOR, CudaZeroPadding, Variant
from attention.problem import TENSORS, Problem, batch_size, scales_first
from fused_softmax.runtime.launching import run
from fused_softmax.runtime.pages import on_huge_pages
from fused_softmax.runtime.spec import dtype_name
from fused_softmax.runtime.targets import Cpu, Target, is_aligned, target_of

_TENSOR_NAMES = Problem._fields[:TENSORS]
_OPTIONAL = [name for name in _TENSOR_NAMES[3:] if name != "blocks"]


def target_for(q: torch.Tensor) -> Target:
    target = target_of(q.device)
    if q.dtype == torch.float32 and not isinstance(target, Cpu):
        raise TypeError("q is torch.float32, which GPU attention does not take: use float16 or bfloat16")
    return target


def described(tensors: Mapping[str, torch.Tensor | None]) -> tuple[tuple[str, str], ...]:
    return tuple((name, dtype_name(tensor.dtype)) for name, tensor in tensors.items() if tensor is not None)


def variant_of(problem: Problem, **more: torch.Tensor) -> Variant:
    optional = described({**{name: getattr(problem, name) for name in _OPTIONAL}, **more})
    optional += (("block_lists", "int32"),) * (problem.blocks is not None)
    captured = tuple((dtype_name(tensor.dtype), max(tensor.dim(), 1)) for tensor in problem.captured)
    mods = (problem.score_mod, problem.mask_mod, captured)
    return Variant(dtype_name(problem.q.dtype), optional, scales_first(problem), problem.softcap > 0, *mods)


def scalars_of(problem: Problem) -> dict[str, Any]:
    return {
        **dict(zip(Problem._fields[TENSORS:-1], problem[TENSORS:-1], strict=True)),
        "out_of_bounds_score": math.nan,
        "batch": batch_size(problem),
        "dropout_threshold": round(problem.dropout_p * DROPOUT_LEVELS),
        "dropout_scale": 1 / (1 - problem.dropout_p) if problem.dropout_p < 1 else 0.0,
    }


def tensors_of(problem: Problem, target: Target) -> dict[str, Any]:
    tensors: dict[str, Any] = dict(zip(_TENSOR_NAMES, problem, strict=False))
    for name in "qkv":
        tensors[name] = readable(tensors[name], target)
    for number, tensor in enumerate(problem.captured):
        tensors[f"captured{number}"] = torch.atleast_1d(tensor.detach().resolve_neg())
    return tensors


def head_dims(problem: Problem, target: Target) -> tuple[int, int]:
    """Of keys and of values, once they are `readable`."""
    step, dim, value_dim = (
        1 if isinstance(target, Cpu) else GPU_VECTOR,
        problem.k.shape[3],
        problem.v.shape[3],
    )
    return dim + -dim % step, value_dim + -value_dim % step


def is_empty(problem: Problem) -> bool:
    no_pages = problem.block_table is not None and problem.block_table.numel() == 0
    return no_pages or 0 in (problem.q.numel(), problem.k.numel(), batch_size(problem))


def new_result(
    problem: Problem, shape: tuple[int, ...], dtype: torch.dtype, is_empty: bool = False, fill: float = 0
) -> torch.Tensor:
    """Packed tokens outside every sequence are in no kernel's tile, and keep `fill`."""
    result = on_huge_pages(problem.q.new_empty(size=shape, dtype=dtype))
    return result.fill_(fill) if is_empty or problem.cu_seqlens_q is not None else result


def new_rows(
    problem: Problem, shape: tuple[int, ...], boundaries: torch.Tensor | None, target: Target
) -> torch.Tensor:
    """`new_result` for rows like q's or k's. A GPU zeroes only the tokens outside `boundaries`."""
    if boundaries is None or isinstance(target, Cpu):
        return new_result(problem, shape, problem.q.dtype)
    result = problem.q.new_empty(size=shape)
    words = result.view(shape[1], -1).view(torch.int64)
    run(target, CudaZeroPadding(), {"words": words, "boundaries": boundaries, "blocks": target.processors})
    return result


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
    return x if x.stride()[-1] == 1 else x.clone(memory_format=torch.contiguous_format)


def trimmed(x: torch.Tensor, dim: int) -> torch.Tensor:
    """Without the padding that `readable` adds."""
    return x if x.shape[-1] == dim else x[..., :dim].clone(memory_format=torch.contiguous_format)
