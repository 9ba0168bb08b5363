"""What is timed: each workload is our call and PyTorch's, on the same values."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

import fused_softmax
from attention import flash_attn_func


@dataclass(frozen=True)
class Workload:
    name: str
    ours: Callable[[], torch.Tensor]
    pytorch: Callable[[], torch.Tensor]


def rows(op: str, shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> Workload:
    x = torch.randn(shape, dtype=dtype, device=device)
    ours, pytorch = (partial(getattr(library, op), x, -1) for library in (fused_softmax, torch))
    return Workload(f"{op}, {shape[0]} x {shape[1]}", ours, pytorch)


def attention(length: int, dim: int, causal: bool, dtype: torch.dtype, device: torch.device) -> Workload:
    q, k, v = torch.randn(3, 8 if device.type == "cuda" else 1, length, 8, dim, dtype=dtype, device=device)
    q_t, k_t, v_t = [x.transpose(1, 2).contiguous() for x in (q, k, v)]  # each side gets its own layout
    return Workload(
        f"attention, length {length}, dim {dim}{', causal' if causal else ''}",
        lambda: flash_attn_func(q, k, v, causal=causal),
        lambda: F.scaled_dot_product_attention(q_t, k_t, v_t, is_causal=causal).transpose(1, 2),
    )


def standard(dtype: torch.dtype, device: torch.device) -> Iterator[Workload]:
    on_gpu = device.type == "cuda"
    for op in ("softmax", "log_softmax"):
        for shape in ((65536, 1024), (1024, 50304)) if on_gpu else ((4096, 1024), (64, 50257)):
            yield rows(op, shape, dtype, device)
    for length, dim in ((2048, 64), (8192, 128)) if on_gpu else ((1024, 64), (2048, 64), (2048, 128)):
        for causal in (False, True):
            yield attention(length, dim, causal, dtype, device)
