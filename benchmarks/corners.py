"""Shapes that the CPU kernels were not made for, and calls so small that Python is all they cost."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from attention import flash_attn_func, flash_attn_with_kvcache, scaled_dot_product_attention
from benchmarks import attention_workloads, row_workloads
from benchmarks.attention_workloads import Shape
from benchmarks.workload import PYTORCH, Entry, Setting, Workload

_SEQUENCES = [
    Shape(*sizes) for sizes in ((512, 8, 8, 64), (128, 32, 8, 64), (32, 77, 8, 64), (1, 8192, 1, 64))
]
_SEQUENCES += [
    Shape(*sizes) for sizes in ((2, 1001, 4, 40), (2, 333, 6, 100), (4, 512, 8, 16), (1, 1024, 4, 256))
]
_ROWS = [
    (262144, 2),
    (65536, 10),
    (16384, 49),
    (8192, 128),
    (4096, 197),
    (1, 2**22),
    (16, 64, 1024),
    (64, 1024, 8),
]

_STEPS = (
    "flash_attn_func",
    "flash_attn_with_kvcache",
    "scaled_dot_product_attention",
    "scaled_dot_product_attention, masked",
)
_LAYOUTS = 2048  # more than any cache of plans or of bindings holds


def odd_shapes(setting: Setting) -> Iterator[Entry]:
    if setting.on_gpu:
        return
    for shape in _SEQUENCES:
        yield Entry("attention", str(shape), partial(attention_workloads.attention, shape, setting, False))
        build = partial(attention_workloads.attention, shape, setting, True, passes="both")
        yield Entry("attention and backward, causal", str(shape), build)
    yield Entry("attention, transposed", str(_SEQUENCES[4]), partial(_transposed, _SEQUENCES[4], setting))
    for name in ("softmax", "log_softmax", "cross_entropy and backward"):
        for sizes in _ROWS:
            yield Entry(name, " x ".join(map(str, sizes)), partial(row_workloads.rows, name, sizes, setting))
        yield Entry(
            f"{name}, transposed",
            "2048 x 1000",
            partial(row_workloads.rows, name, (2048, 1000), setting, True),
        )
    if setting.dtype == torch.bfloat16:
        half = replace(setting, dtype=torch.float16)
        shape = Shape(1, 2048, 8, 64)
        yield Entry(
            "attention in float16", str(shape), partial(attention_workloads.attention, shape, half, False)
        )
        yield Entry(
            "softmax in float16", "4096 x 1024", partial(row_workloads.rows, "softmax", (4096, 1024), half)
        )


def small_calls(setting: Setting) -> Iterator[Entry]:
    if not setting.on_gpu:
        for name in ("softmax", "cross_entropy", "cross_entropy and backward"):
            yield Entry(name, "1 x 64", partial(row_workloads.rows, name, (1, 64), setting))
        for name in ("flash_attn_func", "flash_attn_with_kvcache", "flash_attn_with_kvcache, appending"):
            yield Entry(name, "1 x 9/3 heads, 16 keys, dim 64", partial(_one_token, name, setting))
        for name in _STEPS:
            size = "1 x 9/3 heads, 9 to 24 keys, dim 64"
            yield Entry(f"{name}, at a new length", size, partial(_at_new_lengths, name, setting))


def _transposed(shape: Shape, setting: Setting) -> Workload:
    """The head dimension is not the contiguous one."""
    q, k, v = setting.randn(3, shape.batch, shape.heads, shape.dim, shape.length).mT
    ours, pytorch = (
        partial(side, q, k, v) for side in (scaled_dot_product_attention, F.scaled_dot_product_attention)
    )
    return Workload(ours, {PYTORCH: pytorch}, flops=4 * q.numel() * shape.length)


def _one_token(name: str, setting: Setting) -> Workload:
    q = setting.randn(1, 1, 9, 64)
    k, v = setting.randn(2, 1, 16, 3, 64)
    new_k, new_v, lengths = k[:, -1:].clone(), v[:, -1:].clone(), torch.tensor([15, 16], dtype=torch.int32)
    ours = {
        "flash_attn_func": partial(flash_attn_func, q, k, v),
        "flash_attn_with_kvcache": partial(flash_attn_with_kvcache, q, k, v, cache_seqlens=lengths[1:]),
    }.get(name, partial(flash_attn_with_kvcache, q, k, v, new_k, new_v, cache_seqlens=lengths[:1]))
    by_head = (q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
    return Workload(
        ours,
        {PYTORCH: partial(F.scaled_dot_product_attention, *by_head, enable_gqa=True)},
        bytes=2 * k.nbytes,
    )


def growing_caches(k: Tensor, v: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Returns views of the first 9 to 24 tokens of one sequence. No two have the same shape and strides."""

    def view(x: Tensor, number: int) -> Tensor:
        _, *strides = x.stride()
        return x.as_strided((1, 9 + number % 16, *x.shape[2:]), (x.numel() * (number + 1), *strides))

    return [(view(k, number), view(v, number)) for number in range(_LAYOUTS)]


def in_turn(function: Callable[..., Tensor], calls: Sequence[Sequence[object]]) -> Callable[[], Tensor]:
    """Returns a function that makes the next of these calls."""
    return partial(next, itertools.starmap(function, itertools.cycle(calls)))


def _at_new_lengths(name: str, setting: Setting) -> Workload:
    q = setting.randn(1, 1, 9, 64)
    k, v = setting.randn(2, 1, 24, 3, 64)
    calls = [(q, *cache) for cache in growing_caches(k, v)]
    by_head = [tuple(x.transpose(1, 2) for x in call) for call in calls]
    if "mask" in name:
        by_head = [(*call, torch.ones(1, 1, 1, call[1].shape[2], dtype=torch.bool)) for call in by_head]
    if name == "flash_attn_func":
        ours = in_turn(flash_attn_func, calls)
    elif name == "flash_attn_with_kvcache":
        lengths = [torch.tensor([call[1].shape[1]], dtype=torch.int32) for call in calls]
        arguments = [
            (*call, None, None, None, None, length) for call, length in zip(calls, lengths, strict=True)
        ]
        ours = in_turn(flash_attn_with_kvcache, arguments)
    else:
        ours = in_turn(partial(scaled_dot_product_attention, enable_gqa=True), by_head)
    pytorch = partial(F.scaled_dot_product_attention, enable_gqa=True)
    return Workload(
        ours, {PYTORCH: in_turn(pytorch, by_head)}, partial(pytorch, *by_head[0]), bytes=2 * k.nbytes
    )
