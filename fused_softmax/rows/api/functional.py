"""The public functions. They validate, and leave the rest to the custom ops."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import fused_softmax.rows.autograd  # noqa: F401
from fused_softmax.checks import (
    FLOATS,
    check_choice,
    check_device,
    check_dim,
    check_dtype,
    check_flag,
    check_floats,
    check_number,
    check_tensor,
)
from fused_softmax.rows import ops
from fused_softmax.rows.plan.planner import Call, describe, prepare
from fused_softmax.rows.specs import REDUCTIONS
from fused_softmax.runtime.dispatch import is_inference

SCANS = ("sum", "prod")

# What PyTorch's autocast computes in float32.
_AUTOCAST_ON_CUDA = ("softmax", "logsumexp", "sum", "prod", "norm2", "cumsum", "cumprod")
_AUTOCAST_ON_CPU = ("prod",)


def softmax(
    x: Tensor,
    dim: int = -1,
    dtype: torch.dtype | None = None,
    *,
    scale: float = 1.0,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
) -> Tensor:
    """`torch.softmax` of `x * scale + bias`, over the elements that `mask` and `causal` keep.

    With `dtype`, `x` is converted to it first. True in `mask` keeps. `causal` masks the last two dimensions,
    aligned at the bottom right. With `mask`, `bias` or `causal`, a row that is left empty is 0.
    """
    return _softmax(x, dim, dtype, False, scale, mask, bias, causal)


def log_softmax(
    x: Tensor,
    dim: int = -1,
    dtype: torch.dtype | None = None,
    *,
    scale: float = 1.0,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
) -> Tensor:
    """The logarithm of `softmax`, accurate also where that is too small to hold."""
    return _softmax(x, dim, dtype, True, scale, mask, bias, causal)


def logsumexp(x: Tensor, dim: int = -1, keepdim: bool = False) -> Tensor:
    """The same as `torch.logsumexp` over one dimension."""
    check_tensor("x", x)
    if not (x.is_floating_point() or x.is_complex()):
        x = x.to(torch.get_default_dtype())
    return reduce(x, "logsumexp", dim, keepdim=keepdim)


def reduce(x: Tensor, op: str, dim: int = -1, *, keepdim: bool = False, correction: float = 1) -> Tensor:
    """`op` is sum, mean, max, min, prod, norm2, logsumexp, var, std, argmax or argmin.

    var and std divide by the length minus `correction`.
    """
    if type(dim) is int and type(op) is str and is_inference(x):
        return _prepared_reduction(op, dim, keepdim, correction, describe(x))(x)
    check_floats("x", x)
    check_choice("op", op, REDUCTIONS)
    dim = _check_reduction(op, x.shape, dim, keepdim, correction)
    return ops.reduce(x, op, dim, keepdim, correction, reduced_dtype(op, _result_dtype(x, op)))


def scan(x: Tensor, op: str, dim: int = -1) -> Tensor:
    """The inclusive running "sum" or "prod": `torch.cumsum` or `torch.cumprod`."""
    check_floats("x", x)
    check_choice("op", op, SCANS)
    return ops.scan(x, op, check_dim(dim, x.dim()), _result_dtype(x, f"cum{op}"))


def check_reducible(op: str, shape: tuple[int, ...], dim: int) -> None:
    if REDUCTIONS.get(op, 0) is None and shape and shape[dim] == 0:
        raise IndexError(
            f"dim {dim} has size 0, and {op} of nothing has no value: reduce a dimension with elements"
        )


def reduced_dtype(op: str, dtype: torch.dtype) -> torch.dtype:
    return torch.int64 if op in ("argmax", "argmin") else dtype


def _check_reduction(op: str, shape: tuple[int, ...], dim: int, keepdim: bool, correction: float) -> int:
    check_flag("keepdim", keepdim)
    check_number("correction", correction)
    if op not in ("var", "std") and correction != 1:
        raise ValueError(f"correction applies to var and std: leave it out for {op}")
    dim = check_dim(dim, len(shape))
    check_reducible(op, shape, dim)
    return dim


@functools.lru_cache(maxsize=1024, typed=True)
def _prepared_reduction(
    op: str, dim: int, keepdim: bool, correction: float, x: tuple[Any, ...]
) -> Callable[..., Tensor]:
    """A sum is so quick that even the checks count."""
    dtype, shape, *_ = x
    check_dtype("x", dtype, FLOATS)
    check_choice("op", op, REDUCTIONS)
    dim, scalars = _check_reduction(op, shape, dim, keepdim, correction), ops.correction_for(op, correction)
    return prepare(Call(op, dim, reduced_dtype(op, dtype), scalars, keepdim=keepdim), ("x",), x)


@functools.lru_cache(maxsize=1024)
def _prepared_softmax(log: bool, dim: int, scale: float, x: tuple[Any, ...]) -> Callable[..., Tensor]:
    dtype, shape, *_ = x
    check_dtype("x", dtype, FLOATS)
    op, dim = "log_softmax" if log else "softmax", check_dim(dim, len(shape))
    return prepare(Call(op, dim, dtype, ops.scaled(scale)), ("x",), x)


def _softmax(
    x: Tensor,
    dim: int,
    dtype: torch.dtype | None,
    log: bool,
    scale: float,
    mask: Tensor | None,
    bias: Tensor | None,
    causal: bool,
) -> Tensor:
    is_plain = dtype is None and mask is None and bias is None and causal is False and type(scale) is float
    if is_plain and type(dim) is int and is_inference(x):
        return _prepared_softmax(log, dim, scale, describe(x))(x)
    check_tensor("x", x)
    if dtype is None:
        check_dtype("x", x.dtype, FLOATS)
        dtype = _result_dtype(x, "softmax")
    check_dtype("dtype", dtype, FLOATS)
    check_number("scale", scale)
    check_flag("causal", causal)
    if causal and x.dim() < 2:
        raise ValueError(
            f"causal masks the last two dimensions, but x has {x.dim()}: give x a dimension of queries"
        )
    if mask is not None:
        _check_broadcasts("mask", mask, x)
        if mask.dtype != torch.bool:
            raise TypeError(f"mask is {mask.dtype}: use torch.bool, where True keeps, or pass it as bias")
    if bias is not None:
        _check_broadcasts("bias", bias, x)
        check_dtype("bias", bias.dtype, FLOATS)
    x = x if x.dtype in FLOATS else x.to(dtype)
    return ops.softmax(x, check_dim(dim, x.dim()), dtype, log, scale, mask, bias, causal)


def _check_broadcasts(name: str, value: Tensor, x: Tensor) -> None:
    check_tensor(name, value)
    check_device(name, value, x.device)
    pairs = zip(value.shape[::-1], x.shape[::-1], strict=False)
    if value.dim() > x.dim() or any(size != whole and size != 1 for size, whole in pairs):
        raise ValueError(
            f"{name} is {tuple(value.shape)}: give it a shape that broadcasts to {tuple(x.shape)}"
        )


def _result_dtype(x: Tensor, op: str) -> torch.dtype:
    device, widened = ("cuda", _AUTOCAST_ON_CUDA) if x.is_cuda else ("cpu", _AUTOCAST_ON_CPU)
    if op in widened and torch.is_autocast_enabled(device):
        return torch.promote_types(x.dtype, torch.float32)
    return x.dtype
