"""Attention, beside PyTorch's `scaled_dot_product_attention`."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F

from attention import flash_attn_func, flash_attn_with_kvcache, scaled_dot_product_attention
from benchmarks.workload import Workload, gradient


def attention(length: int, dim: int, causal: bool, dtype: torch.dtype, device: torch.device) -> Workload:
    q, k, v = torch.randn(3, 8 if device.type == "cuda" else 1, length, 8, dim, dtype=dtype, device=device)
    q_t, k_t, v_t = [x.transpose(1, 2).contiguous() for x in (q, k, v)]  # each side gets its own layout
    return Workload(
        f"attention, length {length}, dim {dim}{', causal' if causal else ''}",
        lambda: flash_attn_func(q, k, v, causal=causal),
        lambda: F.scaled_dot_product_attention(q_t, k_t, v_t, is_causal=causal).transpose(1, 2),
    )


def training(length: int, dim: int, dtype: torch.dtype, device: torch.device) -> Workload:
    tensors = torch.randn(4, 8 if device.type == "cuda" else 1, length, 8, dim, dtype=dtype, device=device)
    ours = partial(gradient, partial(flash_attn_func, causal=True), *tensors)
    sdpa = partial(F.scaled_dot_product_attention, is_causal=True)
    pytorch = partial(gradient, sdpa, *tensors.transpose(2, 3).contiguous())
    name = f"attention and backward, length {length}, dim {dim}, causal"
    return Workload(name, ours, lambda: pytorch().transpose(1, 2))


def window(length: int, reach: int, dtype: torch.dtype, device: torch.device) -> Workload:
    q, k, v = torch.randn(3, 1, length, 8, 64, dtype=dtype, device=device)
    q_t, k_t, v_t = [x.transpose(1, 2).contiguous() for x in (q, k, v)]
    mask = torch.ones(length, length, dtype=torch.bool, device=device).tril().triu(-reach)
    return Workload(
        f"attention, length {length}, dim 64, window {reach}",
        lambda: flash_attn_func(q, k, v, window_size=(reach, 0)),
        lambda: F.scaled_dot_product_attention(q_t, k_t, v_t, mask).transpose(1, 2),
    )


def masked(length: int, dtype: torch.dtype, device: torch.device) -> Workload:
    q, k, v = torch.randn(3, 1, 8, length, 64, dtype=dtype, device=device)
    mask = torch.rand(length, length, device=device) < 0.8
    sides = (scaled_dot_product_attention, F.scaled_dot_product_attention)
    ours, pytorch = (partial(side, q, k, v, mask) for side in sides)
    return Workload(f"attention, length {length}, dim 64, random mask", ours, pytorch)


def decode(keys: int, dtype: torch.dtype, device: torch.device) -> Workload:
    """PyTorch gets each group of heads as one sequence of queries, which is its fastest form."""
    batch = 16 if device.type == "cuda" else 1
    q = torch.randn(batch, 1, 32, 128, dtype=dtype, device=device)
    k, v = torch.randn(2, batch, keys, 8, 128, dtype=dtype, device=device)
    k_t, v_t = [x.transpose(1, 2).contiguous() for x in (k, v)]
    return Workload(
        f"decode, {keys} keys, 32/8 heads, dim 128",
        lambda: flash_attn_with_kvcache(q, k, v),
        lambda: F.scaled_dot_product_attention(q.view(batch, 8, 4, 128), k_t, v_t).reshape(q.shape),
    )


def standard(dtype: torch.dtype, device: torch.device) -> Iterator[Workload]:
    on_gpu = device.type == "cuda"
    for length, dim in ((2048, 64), (8192, 128)) if on_gpu else ((1024, 64), (2048, 64), (2048, 128)):
        for causal in (False, True):
            yield attention(length, dim, causal, dtype, device)
        yield training(length, dim, dtype, device)
    yield window(4096, 256, dtype, device)
    yield masked(2048, dtype, device)
    yield decode(8192, dtype, device)
