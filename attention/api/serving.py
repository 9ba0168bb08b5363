"""The arguments that serving engines pass to both `flash_attn_varlen_func` and `flash_attn_with_kvcache`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attention.api import checks
from attention.api.options import Window
from attention.problem import FLOAT8, Descales, Problem, batch_size
from fused_softmax.checks import check_tensor
from fused_softmax.runtime.pytorch.dispatch import call
from fused_softmax.runtime.pytorch.op import OpCall

MOST_SPLITS = 256


def attend_into(
    out: Tensor | None,
    validate: Callable[..., OpCall],
    tensors: dict[str, Any],
    is_packed: bool,
    *options: Any,
) -> tuple[Tensor, ...]:
    """Like `call`. A packed q and its results have no batch dimension here, and one of 1 below."""
    given = None if out is None else with_slot("out", out) if is_packed else out
    results = call(validate, tensors | {"out": given}, *options)
    if given is not None and results[0] is not given:
        given.copy_(results[0])
    if is_packed:
        return results[0].squeeze(0) if out is None else out, results[1].squeeze(0)
    return results[0] if out is None else out, results[1]


def with_slot(name: str, packed: Tensor) -> Tensor:
    check_tensor(name, packed)
    if packed.dim() != len(checks.PACKED):
        raise ValueError(f"{name} must be ({', '.join(checks.PACKED)}), not {tuple(packed.shape)}")
    return packed[None]


def widened(q: Tensor, out: Tensor | None) -> Tensor:
    """An 8-bit q, exactly, in the dtype of the result."""
    if not (isinstance(q, Tensor) and q.dtype in FLOAT8):
        return q
    return q.to(out.dtype if isinstance(out, Tensor) and out.dtype in checks.DTYPES else torch.bfloat16)


def with_descales(problem: Problem, descales: Descales) -> Problem:
    sizes, checked = (batch_size(problem.q, problem.lengths), problem.k.shape[2]), {}
    for name, descale in descales._asdict().items():
        if descale is not None:
            checks.check_companion(name, descale, problem.q, (torch.float32,))
            checked[name] = checks.check_broadcast(name, descale, sizes, "batch, kv_heads")
    return problem._replace(descales=Descales(**checked))


def check_out(out: Tensor | None, problem: Problem) -> None:
    if out is None:
        return
    checks.check_companion("out", out, problem.q, (problem.q.dtype,))
    shape, packed = (*problem.q.shape[:3], problem.v.shape[3]), int(problem.lengths.cu_seqlens_q is not None)
    if out.shape != shape:
        raise ValueError(
            f"out must have the result's shape {shape[packed:]}, not {tuple(out.shape[packed:])}"
        )
    if any(stride == 0 and size > 1 for stride, size in zip(out.stride(), out.shape, strict=True)):
        raise ValueError("out is expanded, so it cannot hold the result: clone it")


def one_of(**names: Any) -> Any:
    """The value of an argument that has several names."""
    given = [name for name, value in names.items() if value is not None]
    if len(given) > 1:
        raise TypeError(f"{' and '.join(given)} are the same argument: pass one")
    return names[given[0]] if given else None


def as_window(window_size: Window | None) -> Window:
    """A tuple, which can be part of a plan's key."""
    return (
        (-1, -1)
        if window_size is None
        else tuple(window_size)
        if isinstance(window_size, list)
        else window_size
    )


def check_hints(scheduler_metadata: object, version: object) -> None:
    """An engine's choices among flash-attn's own kernels, none of which changes a result."""
    if scheduler_metadata is not None:
        raise ValueError(
            "scheduler_metadata is flash-attn 3's own table: pass None, since each call makes ours"
        )
    if version not in (None, 2, 3, 4):
        raise ValueError(f"flash-attn's version must be 2, 3 or 4, not {version!r}")
