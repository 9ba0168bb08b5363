"""Argument checks that both packages share."""

from collections.abc import Collection

import torch


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor: convert it with to_dense() or to_padded_tensor()")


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
