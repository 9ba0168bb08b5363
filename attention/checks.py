"""Checks of attention's arguments. Each error names the argument and the remedy."""

from collections.abc import Sequence
from numbers import Integral, Real

import torch

from attention.problem import MAX_HEAD_DIM, MAX_LENGTH, UNBOUNDED
from fused_softmax.checks import check_dtype, check_tensor

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_LARGEST = torch.finfo(torch.float32).max / 2


def check_heads(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_tensor(name, tensor)
        check_dtype(name, tensor.dtype, DTYPES)
        if tensor.dim() != 4:
            raise ValueError(f"{name} must be (batch, seq, heads, dim), not {tuple(tensor.shape)}")
        if tensor.dtype != q.dtype:
            raise TypeError(f"{name} is {tensor.dtype} but q is {q.dtype}: convert them to one dtype")
        if tensor.device != q.device:
            raise ValueError(f"{name} is on {tensor.device} but q is on {q.device}: move them to one device")
        if not 1 <= tensor.shape[3] <= MAX_HEAD_DIM:
            raise ValueError(
                f"{name}'s head dimension must be from 1 to {MAX_HEAD_DIM}, not {tensor.shape[3]}"
            )
        if tensor.shape[1] > MAX_LENGTH:
            raise ValueError(f"{name} has more than {MAX_LENGTH} tokens in a sequence: split it")
    if (k.shape[0], k.shape[3]) != (q.shape[0], q.shape[3]):
        raise ValueError(
            f"k must have q's batch size and head dimension: k is {tuple(k.shape)}, q {tuple(q.shape)}"
        )
    if v.shape != k.shape:
        raise ValueError(f"v must have k's shape {tuple(k.shape)}, not {tuple(v.shape)}")
    heads, kv_heads = q.shape[2], k.shape[2]
    if heads % kv_heads if kv_heads else heads:
        raise ValueError(
            f"q's {heads} heads must be a multiple of k's {kv_heads}; the order is (batch, seq, heads, dim)"
        )


def check_number(name: str, value: float, least: float = -_LARGEST, most: float = _LARGEST) -> float:
    if not isinstance(value, Real | torch.SymFloat | torch.SymInt):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not least <= value <= most:
        raise ValueError(f"{name} must be from {least:g} to {most:g}, not {value}")
    return value * 1.0


def check_window(window_size: Sequence[int | None], causal: bool) -> tuple[int, int]:
    """How many keys a query sees before and after its diagonal."""
    if not isinstance(window_size, tuple | list) or len(window_size) != 2:
        raise TypeError(f"window_size must be a pair (left, right), not {window_size!r}")
    for side in window_size:
        if side is not None and (not isinstance(side, Integral | torch.SymInt) or side < -1):
            raise ValueError(f"window_size must hold integers from 0 up, or -1 for no limit, not {side!r}")
    left, right = (UNBOUNDED if side is None or side == -1 else min(side, UNBOUNDED) for side in window_size)
    return left, 0 if causal else right
