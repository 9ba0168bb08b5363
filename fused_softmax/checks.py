"""Argument checks that both packages share."""

import math
from collections.abc import Collection
from numbers import Real
from typing import Any

import torch
from torch.autograd import forward_ad

from fused_softmax.scalar_tensors import read_scalar
from fused_softmax.torch_internals import has_values, may_have_tangents

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
DUAL_LEVEL = 0  # forward mode has no other. `torch.func.jvp` nests by wrapping tensors
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor: convert it with to_dense() or to_padded_tensor()")
    check_allocated(name, value)


def has_tangent(value: torch.Tensor) -> bool:
    """Whether `value` has a tangent at the innermost level of forward mode."""
    return may_have_tangents() and forward_ad.unpack_dual(value, level=DUAL_LEVEL).tangent is not None


def check_no_tangent(name: str, value: torch.Tensor, remedy: str = "only backward mode is supported") -> None:
    if has_tangent(value):
        raise no_tangent_error(name, remedy)


def no_tangent_error(name: str, remedy: str) -> NotImplementedError:
    return NotImplementedError(f"{name} has a forward-mode tangent, from jvp or the like: {remedy}")


def check_allocated(name: str, value: torch.Tensor) -> None:
    """Refuses a tensor without memory. Sharded training frees a tensor's storage and keeps its shape."""
    if has_values(value) and value.numel() and not value.untyped_storage().nbytes():
        raise RuntimeError(f"{name} has elements, but its storage was freed: gather or reallocate it first")


def check_floats(name: str, value: torch.Tensor) -> None:
    check_tensor(name, value)
    check_dtype(name, value.dtype, FLOATS)


def check_device(name: str, value: torch.Tensor, device: torch.device) -> None:
    if value.device != device:
        raise ValueError(f"{name} is on {value.device}: move it to {device}, where the input is")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def as_python(name: str, value: Any) -> Any:
    """Returns a number as Python's. As in PyTorch, it may be given as NumPy's, or as a scalar tensor."""
    if isinstance(value, _NUMBERS):
        return value
    if isinstance(value, torch.Tensor) and value.dim() == 0:
        check_no_tangent(name, value, "detach it, or multiply the input by it")
        return read_scalar(name, value)
    if getattr(value, "ndim", None) == 0:
        return value.item()
    return float(value) if isinstance(value, Real) else value


def as_flag(name: str, value: Any) -> bool:
    """Returns the truth of an option that, as in flash-attn, may be of any type."""
    return bool(read_scalar(name, value) if isinstance(value, torch.Tensor) else value)


def check_number(name: str, value: Any) -> Any:
    """Returns `value` as a Python number, or under a tracer as a symbolic one."""
    if isinstance(value, torch.Tensor) and value.requires_grad:
        raise TypeError(f"{name} gets no gradient: detach it, or multiply the input by it")
    value = as_python(name, value)
    if isinstance(value, bool) or not isinstance(value, _NUMBERS):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    return value


def check_finite(name: str, value: Any) -> Any:
    value = check_number(name, value)
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} must be finite, not {value}")
    return value


def check_not_negative(name: str, value: Any) -> Any:
    value = check_number(name, value)
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be finite and positive, or 0 for none, not {value}")
    return value


def check_fraction(name: str, value: Any) -> Any:
    value = check_number(name, value)
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be from 0 to 1, not {value}")
    return value


def check_integer(name: str, value: Any) -> Any:
    value = as_python(name, value)
    if isinstance(value, bool) or not isinstance(value, int | torch.SymInt):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    return value


def check_dtype(name: str, dtype: object, dtypes: Collection[torch.dtype]) -> None:
    if dtype not in dtypes:
        raise TypeError(f"{name} is {dtype}: use one of {', '.join(map(str, dtypes))}")


def check_dim(dim: int, rank: int) -> int:
    """Returns `dim` counted from the front. As in PyTorch, a scalar counts as one-dimensional."""
    dim = check_integer("dim", dim)
    rank = max(rank, 1)
    if not -rank <= dim < rank:
        raise IndexError(f"dim must be from {-rank} to {rank - 1}, not {dim}")
    return dim % rank
