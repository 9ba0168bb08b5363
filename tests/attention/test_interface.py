"""Errors, memory, and life inside PyTorch."""

import subprocess
import sys

import pytest
import torch

from attention import flash_attn_func, ops
from fused_softmax import emulate
from fused_softmax.runtime import targets

X = torch.ones(2, 5, 4, 32)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": None}, TypeError, "q must be a torch.Tensor"),
        ({"q": X.double()}, TypeError, "q is torch.float64: use one of"),
        ({"k": X.half()}, TypeError, "k is torch.float16 but q is torch.float32"),
        ({"v": X.to("meta")}, ValueError, "v is on meta but q is on cpu"),
        ({"k": X[0]}, ValueError, r"k must be \(batch, seq, heads, dim\)"),
        ({"k": X[:1]}, ValueError, "k must have q's batch size"),
        ({"v": X[:, :3]}, ValueError, "v must have k's"),
        ({"k": X[:, :, :3], "v": X[:, :, :3]}, ValueError, "q's 4 heads must be a multiple of k's 3"),
        ({"q": torch.ones(2, 5, 4, 257)}, ValueError, "q's head dimension must be from 1 to 256"),
        ({"softmax_scale": float("nan")}, ValueError, "softmax_scale must be from"),
        ({"softmax_scale": "1"}, TypeError, "softmax_scale must be a number"),
        ({"window_size": 3}, TypeError, "window_size must be a pair"),
        ({"window_size": (-2, 0)}, ValueError, "window_size must hold integers"),
    ],
)
def test_bad_input_is_named(change, error, message):
    with pytest.raises(error, match=message):
        flash_attn_func(**{"q": X, "k": X, "v": X, **change})


def test_a_gpu_refuses_float32():
    with emulate("sm_80"), pytest.raises(TypeError, match=r"q is torch\.float32, which GPU"):
        flash_attn_func(X, X, X)


def test_a_new_length_window_or_scale_compiles_nothing(backend):
    x = backend.randn(2, 150, 2, 64)
    flash_attn_func(x, x, x)
    loaded = targets._load.cache_info().misses
    flash_attn_func(
        x[:1, :7], x[:1, :99, :1], x[:1, :99, :1], softmax_scale=2, causal=True, window_size=(3, 0)
    )
    assert targets._load.cache_info().misses == loaded


def test_memory_is_linear_in_length():
    code = """
import resource, torch
from attention import flash_attn_func
x = torch.randn(1, 16384, 1, 32)
flash_attn_func(x[:, :99], x, x)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
flash_attn_func(x, x, x)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""
    flash_attn_func(X, X, X)  # so that the child need not compile
    kib = int(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)
    assert kib < 16 * 1024  # the scores would take 1 GiB


def test_opcheck():
    torch.library.opcheck(ops.attention, (*torch.randn(3, 2, 5, 4, 32), 0.1, 3, 0))


def test_compiles_to_one_graph_for_all_lengths():
    def function(x):
        return flash_attn_func(x, x * 2, x, causal=True, window_size=(9, 0))

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for batch, length in [(2, 9), (3, 130)]:
            x = torch.randn(batch, length, 4, 32)
            assert torch.equal(compiled(x), function(x))
