"""Checks of attention's arguments that need no look at their values."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from attention.problem import FLOAT8, MAX_HEAD_DIM, MAX_LENGTH, MAX_VALUE_DIM, UNBOUNDED
from fused_softmax.checks import (
    as_flag,
    as_python,
    check_device,
    check_dtype,
    check_integer,
    check_number,
    check_tensor,
)
from fused_softmax.scalar_tensors import read_scalar

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
DENSE, PACKED = ("batch", "seq", "heads", "dim"), ("total", "heads", "dim")
LARGEST_REAL = torch.finfo(torch.float32).max / 2


def check_companion(name: str, tensor: Tensor, q: Tensor, dtypes: Collection[torch.dtype]) -> None:
    check_tensor(name, tensor)
    check_dtype(name, tensor.dtype, dtypes)
    check_device(name, tensor, q.device)


def check_heads(
    name: str,
    tensor: Tensor,
    q: Tensor,
    axes: tuple[str, ...] = DENSE,
    takes_float8: bool = False,
    widest: int = MAX_HEAD_DIM,
) -> None:
    check_companion(name, tensor, q, DTYPES + FLOAT8 * takes_float8)
    if tensor.dim() != len(axes):
        raise ValueError(f"{name} must be ({', '.join(axes)}), not {tuple(tensor.shape)}")
    if tensor.dtype != q.dtype and tensor.dtype not in FLOAT8:
        raise TypeError(f"{name} is {tensor.dtype} but q is {q.dtype}: convert them to one dtype")
    if not 1 <= tensor.shape[-1] <= widest:
        raise ValueError(f"{name}'s head dimension must be from 1 to {widest}, not {tensor.shape[-1]}")
    if tensor.shape[-3] > MAX_LENGTH:
        raise ValueError(f"{name} has more than {MAX_LENGTH} tokens in a row: split it")


def check_keys(
    names: tuple[str, str],
    k: Tensor,
    v: Tensor,
    q: Tensor,
    axes: tuple[str, ...] = DENSE,
    takes_float8: bool = False,
) -> None:
    check_heads(names[0], k, q, axes, takes_float8)
    check_heads(names[1], v, q, axes, takes_float8, MAX_VALUE_DIM)
    if v.dtype != k.dtype:
        raise TypeError(f"{names[1]} is {v.dtype} but {names[0]} is {k.dtype}: convert them to one dtype")
    if k.shape[-1] != q.shape[-1]:
        raise ValueError(f"{names[0]} must have q's head dimension {q.shape[-1]}, not {k.shape[-1]}")
    if v.shape[:-1] != k.shape[:-1]:
        raise ValueError(
            f"{names[1]} must have {names[0]}'s shape {tuple(k.shape)} up to dim, not {tuple(v.shape)}"
        )
    heads, kv_heads = q.shape[-2], k.shape[-2]
    if (heads % kv_heads if kv_heads > 0 else heads) != 0:
        raise ValueError(
            f"q's {heads} heads must be a multiple of {names[0]}'s {kv_heads}, in ({', '.join(axes)})"
        )


def check_batch(name: str, size: int, batch: int) -> None:
    if size != batch:
        raise ValueError(f"{name} must have q's batch size {batch}, not {size}")


def check_indices(name: str, tensor: Tensor, q: Tensor, axes: tuple[str, ...] = ("batch",)) -> None:
    check_companion(name, tensor, q, (torch.int32,))
    if tensor.dim() != len(axes):
        raise ValueError(f"{name} must be ({', '.join(axes)}), not {tuple(tensor.shape)}")


def check_boundaries(name: str, cu_seqlens: Tensor, q: Tensor) -> int:
    """Returns the batch size."""
    check_indices(name, cu_seqlens, q, ("batch + 1",))
    if cu_seqlens.shape[0] == 0:
        raise ValueError(f"{name} is empty: it needs an entry more than there are sequences, the first 0")
    return cu_seqlens.shape[0] - 1


def check_by_sequence(tensors: Mapping[str, Tensor | None], q: Tensor, batch: int) -> None:
    """Index tensors with an entry for each sequence."""
    for name, tensor in tensors.items():
        if tensor is not None:
            check_indices(name, tensor, q)
            check_batch(name, tensor.shape[0], batch)


def check_block_table(block_table: Tensor, k: Tensor, q: Tensor) -> None:
    check_indices("block_table", block_table, q, ("batch", "pages"))
    if block_table.shape[1] * k.shape[1] > MAX_LENGTH:
        raise ValueError(
            f"block_table has room for more than {MAX_LENGTH} tokens in a row: drop unused columns"
        )


def check_count(name: str, value: int, most: int = MAX_LENGTH) -> int:
    if isinstance(value, Tensor):
        value = torch.sym_int(read_scalar(name, value))
    value = check_integer(name, int(value) if isinstance(value, bool) else value)
    if not 0 <= value <= most:
        raise ValueError(f"{name} must be from 0 to {most}, not {value}")
    return value


def check_real(name: str, value: float, least: float = -LARGEST_REAL, most: float = LARGEST_REAL) -> float:
    value = check_number(name, int(value) if isinstance(value, bool) else value)
    if not least <= value <= most:
        raise ValueError(f"{name} must be from {least:g} to {most:g}, not {value}")
    return value * 1.0


def check_window(window_size: Sequence[int | None], causal: bool) -> tuple[int, int]:
    """How many keys a query sees before and after its diagonal."""
    if not isinstance(window_size, tuple | list) or len(window_size) != 2:
        raise TypeError(f"window_size must be a pair (left, right), not {window_size!r}")
    left, right = map(_window_side, window_size)
    return left, 0 if as_flag("causal", causal) else right


def _window_side(side: Any) -> Any:
    side = -1 if side is None else as_python("window_size", side)
    if not isinstance(side, int | torch.SymInt) or side < -1:
        raise ValueError(f"window_size must hold integers from 0 up, or -1 for no limit, not {side!r}")
    return UNBOUNDED if side == -1 else min(side, UNBOUNDED)


def check_broadcast(name: str, tensor: Tensor, full: tuple[int, ...], axes: str) -> Tensor:
    """Returns it with leading dimensions of 1 added."""
    shape = (1,) * (len(full) - tensor.dim()) + tuple(tensor.shape)
    if len(shape) > len(full) or any(
        size != 1 and size != wanted for size, wanted in zip(shape, full, strict=True)
    ):
        raise ValueError(f"{name} must broadcast to ({axes}) = {full}, but is {tuple(tensor.shape)}")
    return tensor if tensor.dim() == len(full) else tensor[(None,) * (len(full) - tensor.dim())]
