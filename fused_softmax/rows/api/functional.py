"""The public functions. They validate, and leave the rest to the custom ops."""

import torch
from torch import Tensor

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
from fused_softmax.rows import autograd, ops, transforms  # noqa: F401 (they register the ops' rules)
from fused_softmax.rows.specs import REDUCTIONS
from fused_softmax.runtime.pytorch.dispatch import call
from fused_softmax.runtime.pytorch.op import OpCall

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
    return call(_softmax, {"x": x, "mask": mask, "bias": bias}, "softmax", dim, dtype, scale, causal)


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
    return call(_softmax, {"x": x, "mask": mask, "bias": bias}, "log_softmax", dim, dtype, scale, causal)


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
    return call(_reduce, {"x": x}, op, dim, keepdim, correction)


def scan(x: Tensor, op: str, dim: int = -1) -> Tensor:
    """The inclusive running "sum" or "prod": `torch.cumsum` or `torch.cumprod`."""
    return call(_scan, {"x": x}, op, dim)


def check_reducible(op: str, shape: tuple[int, ...], dim: int) -> None:
    if REDUCTIONS.get(op, 0) is None and shape and shape[dim] == 0:
        raise IndexError(
            f"dim {dim} has size 0, and {op} of nothing has no value: reduce a dimension with elements"
        )


def reduced_dtype(op: str, dtype: torch.dtype) -> torch.dtype:
    return torch.int64 if op in ("argmax", "argmin") else dtype


def _reduce(op: str, dim: int, keepdim: bool, correction: float, x: Tensor) -> OpCall:
    check_floats("x", x)
    check_choice("op", op, REDUCTIONS)
    check_flag("keepdim", keepdim)
    correction = check_number("correction", correction)
    if op not in ("var", "std") and correction != 1:
        raise ValueError(f"correction applies to var and std: leave it out for {op}")
    dim, dtype = check_dim(dim, x.dim()), reduced_dtype(op, _result_dtype(x, op))
    check_reducible(op, x.shape, dim)
    return ops.reduce, dict(x=x, op=op, dim=dim, dtype=dtype, keepdim=keepdim, correction=correction)


def _scan(op: str, dim: int, x: Tensor) -> OpCall:
    check_floats("x", x)
    check_choice("op", op, SCANS)
    return ops.scan, dict(x=x, op=f"cum{op}", dim=check_dim(dim, x.dim()), dtype=_result_dtype(x, f"cum{op}"))


def _softmax(
    op: str,
    dim: int,
    dtype: torch.dtype | None,
    scale: float,
    causal: bool,
    x: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
) -> OpCall:
    check_tensor("x", x)
    if dtype is None:
        check_dtype("x", x.dtype, FLOATS)
        dtype = _result_dtype(x, "softmax")
    check_dtype("dtype", dtype, FLOATS)
    scale = check_number("scale", scale)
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
    x, dim = x if x.dtype in FLOATS else x.to(dtype), check_dim(dim, x.dim())
    return ops.softmax, dict(
        x=x, op=op, dim=dim, dtype=dtype, mask=mask, bias=bias, scale=scale, causal=causal
    )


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
