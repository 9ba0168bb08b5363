"""Argument checks that both packages share."""

from collections.abc import Collection

import torch
from torch.autograd import forward_ad

from fused_softmax.torch_internals import is_forward_ad

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor: convert it with to_dense() or to_padded_tensor()")
    if is_forward_ad() and forward_ad.unpack_dual(value).tangent is not None:
        raise NotImplementedError(
            f"{name} has a forward-mode tangent, which would be lost: use backward mode"
        )


def check_floats(name: str, value: torch.Tensor) -> None:
    check_tensor(name, value)
    check_dtype(name, value.dtype, FLOATS)


def check_device(name: str, value: torch.Tensor, device: torch.device) -> None:
    if value.device != device:
        raise ValueError(f"{name} is on {value.device}: move it to {device}, where the input is")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")


def check_number(name: str, value: object) -> None:
    if not isinstance(value, int | float) or isinstance(value, bool):
        raise TypeError(f"{name} must be a Python number, not {type(value).__name__}")


def check_dtype(name: str, dtype: object, dtypes: Collection[torch.dtype]) -> None:
    if dtype not in dtypes:
        raise TypeError(f"{name} is {dtype}: use one of {', '.join(map(str, dtypes))}")


def check_dim(dim: int, rank: int) -> int:
    """Returns `dim` counted from the front. As in PyTorch, a scalar counts as one-dimensional."""
    rank = max(rank, 1)
    if not isinstance(dim, int) or isinstance(dim, bool):
        raise TypeError(f"dim must be an integer, not {dim!r}")
    if not -rank <= dim < rank:
        raise IndexError(f"dim must be from {-rank} to {rank - 1}, not {dim}")
    return dim % rank
