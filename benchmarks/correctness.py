"""The checks that run before any timing: accuracy, and on a GPU, side streams and CUDA graphs."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import fused_softmax
from attention import flash_attn_func, flash_attn_with_kvcache
from benchmarks.workload import Setting, gradient
from fused_softmax.tools.tuner import all_cases

Function = Callable[[Tensor], Tensor]


def checks(setting: Setting) -> Iterator[tuple[str, Callable[[], object]]]:
    """The checks, by name. Each raises if it fails."""
    on_device = setting.device.type == "cuda"
    cases = all_cases(setting.dtype)
    for case in cases[:1] + cases[-1:] if setting.rehearses else cases:
        yield case.name, partial(case.checked_call, setting.device, tiny=not on_device)
    if on_device and setting.dtype != torch.float32:
        for name, function, x in _functions(setting):
            yield f"{name}, on a side stream", partial(_on_a_side_stream, function, x)
            yield f"{name}, in a CUDA graph", partial(_in_a_graph, function, x)


def _functions(setting: Setting) -> Iterator[tuple[str, Function, Tensor]]:
    """The functions to run on streams and in graphs, with their inputs. All are bitwise repeatable."""
    logits = setting.randn(64, 50257)
    q = setting.randn(2, 1000, 4, 128)
    target = torch.arange(64, device=setting.device)
    lengths = torch.tensor([1000, 300], dtype=torch.int32, device=setting.device)
    loss = partial(fused_softmax.cross_entropy, target=target, reduction="none")
    attend = partial(flash_attn_func, causal=True, deterministic=True)
    yield "softmax and backward", lambda x: gradient(fused_softmax.softmax, x, x), logits
    yield "cross_entropy and backward", lambda x: gradient(loss, x[:, 0], x), logits
    yield "a split sum", lambda x: fused_softmax.reduce(x.view(2, -1), "sum"), logits
    yield "attention and backward", lambda x: gradient(attend, x, x, x, x), q
    yield "decode", lambda x: flash_attn_with_kvcache(x[:, :1], x, x, cache_seqlens=lengths), q


def _on_a_side_stream(function: Function, x: Tensor) -> None:
    """Checks the stream. The input arrives late, so a kernel on any other stream would read zeros."""
    expected = function(x)
    late = torch.zeros_like(x)
    busy = x.new_ones(8192, 8192)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(20):
            busy @ busy
        result = function(late.copy_(x))
    torch.cuda.synchronize()
    _require_equal(result, expected)


def _in_a_graph(function: Function, x: Tensor) -> None:
    expected = function(x)
    static = torch.zeros_like(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(static)
    static.copy_(x)
    graph.replay()
    _require_equal(result, expected)


def _require_equal(result: Tensor, expected: Tensor) -> None:
    if not torch.equal(result, expected):
        raise ArithmeticError("the result differs from that of a plain call")
