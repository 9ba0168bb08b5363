"""Attention, beside PyTorch's back ends and the GPU libraries. Each gets its native layout."""

from collections.abc import Iterator
from functools import cache, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from attention import flash_attn_func, flash_attn_with_kvcache, scaled_dot_product_attention
from benchmarks import peers
from benchmarks.workload import PYTORCH, Call, Entry, Setting, Workload, compiled, gradient

_RELATIVE_FLOPS = {"forward": 1, "backward": 2.5, "both": 3.5}  # in units of the forward's


class Shape(NamedTuple):
    batch: int
    length: int
    heads: int
    dim: int

    def __str__(self) -> str:
        return f"{self.batch} x {self.heads} heads, length {self.length}, dim {self.dim}"


def forward(setting: Setting) -> Iterator[Entry]:
    for shape in _shapes(setting):
        yield Entry("attention", str(shape), partial(attention, shape, setting, causal=False))
        yield Entry("attention, causal", str(shape), partial(attention, shape, setting, causal=True))
    shape = setting.sized(Shape(1, 4096, 8, 64), Shape(4, 8192, 16, 128), Shape(1, 300, 1, 128))
    yield Entry("attention, window 256", str(shape), partial(window, shape, 256, setting))
    shape = shape._replace(length=shape.length // 2)
    yield Entry("attention, random mask", str(shape), partial(masked, shape, setting))


def training(setting: Setting) -> Iterator[Entry]:
    for shape in _shapes(setting):
        both = partial(attention, shape, setting, True, passes="both")
        yield Entry("attention and backward, causal", str(shape), both)
        if setting.on_gpu:
            alone = partial(attention, shape, setting, passes="backward")
            yield Entry("attention's backward", str(shape), partial(alone, causal=False))
            yield Entry("attention's backward, causal", str(shape), partial(alone, causal=True))


def decoding(setting: Setting) -> Iterator[Entry]:
    for batch, keys in setting.sized(
        [(1, 8192), (4, 8192)], [(256, 1024), (32, 8192), (1, 131072)], [(1, 300)]
    ):
        yield Entry(
            "decode", f"{batch} x 32/8 heads, {keys} keys, dim 128", partial(decode, batch, keys, setting)
        )


def attention(shape: Shape, setting: Setting, causal: bool, passes: str = "forward") -> Workload:
    tensors = setting.randn(4, *shape)
    by_head = tensors.transpose(2, 3).contiguous()

    def side(function: peers.Function, heads_first: bool) -> Call:
        dout, *qkv = by_head if heads_first else tensors
        call: Call
        if passes == "forward":
            call = partial(function, *qkv)
        elif passes == "backward":
            call = _backward(function, dout, qkv)
        else:
            call = partial(gradient, function, dout, *qkv)
        return (lambda: call().transpose(1, 2)) if heads_first else call

    others = {
        name: side(partial(f, is_causal=causal), True) for name, f in peers.sdpa(setting.on_gpu).items()
    }
    if setting.on_gpu:
        sizes = (None, None, shape.length, shape.length, setting.device)
        blocks = create_block_mask(lambda b, h, i, j: i >= j, *sizes) if causal else None
        if passes != "backward":  # a compiled backward reuses its saved tensors' memory, so it runs only once
            others["FlexAttention"] = side(partial(compiled(flex_attention), block_mask=blocks), True)
        for name, function in peers.flash_attn("flash_attn_func").items():
            others[name] = side(partial(function, causal=causal), False)
        if passes == "forward":
            others["TileOPs"] = side(peers.tileops_attention(tensors[0], causal), False)
    flops = 4 * tensors[0].numel() * shape.length * _RELATIVE_FLOPS[passes]
    if causal:
        flops /= 2
    return Workload(side(partial(flash_attn_func, causal=causal), False), others, flops=flops)


def window(shape: Shape, left: int, setting: Setting) -> Workload:
    tensors = setting.randn(3, *shape)
    q, k, v = tensors
    q_t, k_t, v_t = tensors.transpose(2, 3).contiguous()
    mask = torch.ones(shape.length, shape.length, dtype=torch.bool, device=setting.device).tril().triu(-left)
    others: dict[str, Call] = {
        PYTORCH: lambda: F.scaled_dot_product_attention(q_t, k_t, v_t, mask).transpose(1, 2)
    }
    if setting.on_gpu:
        for name, function in peers.flash_attn("flash_attn_func").items():
            others[name] = partial(function, q, k, v, window_size=(left, 0))
    return Workload(
        partial(flash_attn_func, q, k, v, window_size=(left, 0)), others, flops=4 * q.numel() * left
    )


def masked(shape: Shape, setting: Setting) -> Workload:
    q, k, v = setting.randn(3, shape.batch, shape.heads, shape.length, shape.dim)
    mask = torch.rand(shape.length, shape.length, device=setting.device) < 0.8
    sides = (scaled_dot_product_attention, F.scaled_dot_product_attention)
    ours, pytorch = (partial(side, q, k, v, mask) for side in sides)
    return Workload(ours, {PYTORCH: pytorch}, flops=4 * q.numel() * shape.length)


def decode(batch: int, keys: int, setting: Setting) -> Workload:
    """A GQA decode step. PyTorch gets each group of heads as one sequence of queries, its fastest form."""
    q = setting.randn(batch, 1, 32, 128)
    both = setting.randn(2, batch, keys, 8, 128)
    k, v = both
    by_head = both.transpose(2, 3).contiguous().unbind()
    lengths = torch.full((batch,), keys, dtype=torch.int32, device=setting.device)

    def folded(function: peers.Function) -> Tensor:
        return function(q.view(batch, 8, 4, 128), *by_head).reshape(q.shape)

    others: dict[str, Call] = {name: partial(folded, f) for name, f in peers.sdpa(setting.on_gpu).items()}
    if setting.on_gpu:
        for name, function in peers.flash_attn("flash_attn_with_kvcache").items():
            others[name] = partial(function, q, k, v, cache_seqlens=lengths)
    return Workload(
        partial(flash_attn_with_kvcache, q, k, v, cache_seqlens=lengths), others, bytes=both.nbytes
    )


def _backward(function: peers.Function, dout: Tensor, qkv: list[Tensor]) -> Call:
    """A call of the backward pass alone. The forward runs once, in the first call, which is not timed."""
    leaves = [x.detach().requires_grad_() for x in qkv]
    out = cache(partial(function, *leaves))
    return lambda: torch.autograd.grad(out(), leaves, dout, retain_graph=True)[0]


def _shapes(setting: Setting) -> list[Shape]:
    cpu = [
        Shape(1, length, heads, dim)
        for dim in (64, 128)
        for length, heads in ((512, 8), (2048, 8), (8192, 1))
    ]
    lengths = (1024, 4096) if setting.dtype == torch.float32 else (1024, 4096, 16384)
    gpu = [Shape(16384 // length, length, 2048 // dim, dim) for dim in (64, 128, 256) for length in lengths]
    return setting.sized(cpu, gpu, [Shape(1, 256, 1, 128)])
