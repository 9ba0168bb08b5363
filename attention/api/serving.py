"""The arguments that serving engines pass to both `flash_attn_varlen_func` and `flash_attn_with_kvcache`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attention.api import checks
from attention.api.arguments import Window
from attention.options import DTYPES
from attention.plan.growth import KEY_GROWTH
from attention.problem import FLOAT8, Problem
from fused_softmax.checks import check_tensor
from fused_softmax.runtime.pytorch.dispatch import call
from fused_softmax.runtime.pytorch.op import OpCall

_MAX_SPLITS = 256


def attend_into(
    out: Tensor | None,
    validate: Callable[..., OpCall],
    tensors: dict[str, Any],
    scalars: tuple[Any, ...],
    *,
    is_packed: bool,
) -> tuple[Tensor, Tensor]:
    """Like `call`, and returns the output and the LSE. The output is `out`, if that is given.

    A packed batch's results have no batch dimension here, and one of size 1 in the ops.
    """
    destination = with_slot("out", out) if is_packed and out is not None else out
    results = call(validate, tensors | {"out": destination}, *scalars, growth=KEY_GROWTH)
    lse = results[1].squeeze(0) if is_packed else results[1]
    if out is None or destination is None:
        return results[0].squeeze(0) if is_packed else results[0], lse
    if results[0] is not destination:
        destination.copy_(results[0])
    return out, lse


def with_slot(name: str, packed: Tensor) -> Tensor:
    """Returns a (total, heads, dim) tensor as a batch of one, which is how the ops take it."""
    check_tensor(name, packed)
    checks.check_rank(name, packed, checks.PACKED)
    return packed[None]


def widened(q: Tensor, out: Tensor | None) -> Tensor:
    """Converts an 8-bit q, exactly, to the dtype of the result. Any other q is returned as it is."""
    if not (isinstance(q, Tensor) and q.dtype in FLOAT8):
        return q
    return q.to(out.dtype if isinstance(out, Tensor) and out.dtype in DTYPES else torch.bfloat16)


def check_num_splits(num_splits: int) -> int:
    return checks.check_count("num_splits", num_splits, greatest=_MAX_SPLITS)


def check_out(out: Tensor | None, problem: Problem) -> None:
    """Checks that `out` can hold the problem's result."""
    if out is None:
        return
    checks.check_companion("out", out, problem.q, (problem.q.dtype,))
    shape = (*problem.q.shape[:3], problem.v.shape[3])
    if out.shape != shape:
        first = 0 if problem.lengths.cu_seqlens_q is None else 1  # of the dimensions that the caller has
        raise ValueError(f"out must have the result's shape {shape[first:]}, not {tuple(out.shape[first:])}")
    if any(stride == 0 and size > 1 for stride, size in zip(out.stride(), out.shape, strict=True)):
        raise ValueError("out is expanded, so it cannot hold the result: clone it")


def one_of(name: str, value: Tensor | None, other_name: str, other_value: Tensor | None) -> Tensor | None:
    """Returns the value of an argument that has two names."""
    if other_value is None:
        return value
    if value is not None:
        raise TypeError(f"{name} and {other_name} are the same argument: pass one")
    return other_value


def as_window(window_size: Window | None) -> Window:
    """Returns the window as a tuple, which unlike a list can be part of a plan's key."""
    if window_size is None:
        return -1, -1
    return tuple(window_size) if isinstance(window_size, list) else window_size


def check_hints(scheduler_metadata: object, version: object) -> None:
    """Checks an engine's choices among flash-attn's own kernels, none of which changes a result."""
    if scheduler_metadata is not None:
        raise ValueError(
            "scheduler_metadata is flash-attn 3's own table: pass None, since each call makes ours"
        )
    if version not in (None, 2, 3, 4):
        raise ValueError(f"flash-attn's version must be 2, 3 or 4, not {version!r}")
