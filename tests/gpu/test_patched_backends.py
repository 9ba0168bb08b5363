"""`patch_pytorch` in place of PyTorch's CUDA kernels.

A CPU build of PyTorch never chooses a CUDA attention back end, so these tests call each one's op. PyTorch's
meta kernels say what layouts its own would give.
"""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from attention import patch_pytorch
from fused_softmax.reference import relative_error
from fused_softmax.runtime import targets
from tests import fake_gpu
from tests.attention.patching import TOLERANCES
from tests.support import exhaustive, no_host_sync

pytestmark = exhaustive

aten = torch.ops.aten
BACKENDS = {
    "flash": lambda q, k, v, bias, **options: aten._scaled_dot_product_flash_attention(q, k, v, **options),
    "efficient": lambda *tensors, **options: aten._scaled_dot_product_efficient_attention(
        *tensors, True, **options
    ),
    "cudnn": lambda *tensors, **options: aten._scaled_dot_product_cudnn_attention(*tensors, True, **options),
}
# The back end, whether it is causal or has a bias, and the values' head dimension.
CASES = [
    ("flash", True, 32),
    ("efficient", True, 32),
    ("efficient", False, 32),
    ("cudnn", True, 32),
    ("cudnn", True, 64),
]
ORDERS = [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)]


def inputs(is_causal, value_dim, order):
    shapes = [(2, 2, 24, 32), (2, 2, 40, 32), (2, 2, 40, value_dim)]
    tensors = [torch.empty_permuted(shape, order, dtype=torch.bfloat16).normal_() for shape in shapes]
    return *tensors, None if is_causal else torch.randn(2, 2, 24, 40).bfloat16()


def train(name, tensors, is_causal, device, around_forward=nullcontext, around_backward=nullcontext):
    q, k, v, bias = (None if x is None else x.to(device) for x in tensors)
    leaves = [x.requires_grad_() for x in (q, k, v)]
    with around_forward():
        results = BACKENDS[name](*leaves, bias, is_causal=is_causal)
    with around_backward():
        return results, torch.autograd.grad(results[0], leaves, torch.ones_like(results[0]))


def assert_right(name, tensors, is_causal, results, grads):
    q, k, v = (x.double().requires_grad_() for x in tensors[:3])
    if is_causal:
        keeps = torch.ones(24, 40).tril(
            16 if name == "flash" else 0
        )  # flash alone aligns at the bottom right
        bias = keeps.log().double()
    else:
        bias = tensors[3].double()
    out = F.scaled_dot_product_attention(q, k, v, bias)
    for actual, exact in zip(
        (results[0], *grads), (out, *torch.autograd.grad(out.sum(), (q, k, v))), strict=True
    ):
        assert relative_error(actual.cpu(), exact) < TOLERANCES[torch.bfloat16]
    lse = (q @ k.mT * 32**-0.5 + bias).logsumexp(3)
    assert relative_error(results[1].cpu().flatten(2)[:, :, :24], lse) < TOLERANCES[torch.float32]


def layout(x):
    return (x.shape, x.stride(), x.dtype) if isinstance(x, torch.Tensor) else x


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("name", "is_causal", "value_dim"), CASES)
def test_a_back_end_gives_pytorchs_values_and_layouts(name, is_causal, value_dim, order):
    tensors = inputs(is_causal, value_dim, order)
    with patch_pytorch(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        results, grads = train(name, tensors, is_causal, "cuda", no_host_sync, no_host_sync)
    assert {event.name for event in profile.events()} >= {
        "fused_softmax::attention",
        "fused_softmax::attention_backward",
    }
    assert_right(name, tensors, is_causal, results, grads)
    meta_results, meta_grads = train(name, tensors, is_causal, "meta")
    assert list(map(layout, (*results, *grads))) == list(map(layout, (*meta_results, *meta_grads)))


if not fake_gpu.IS_ACTIVE:  # which has none of PyTorch's own CUDA kernels

    @pytest.mark.parametrize("patched", ["around_forward", "around_backward"])
    @pytest.mark.parametrize(("name", "is_causal", "value_dim"), CASES)
    def test_either_backward_follows_the_other_forward(name, is_causal, value_dim, patched):
        tensors = inputs(is_causal, value_dim, ORDERS[1])
        assert_right(
            name, tensors, is_causal, *train(name, tensors, is_causal, "cuda", **{patched: patch_pytorch})
        )


@pytest.mark.parametrize("function", [torch.softmax, torch.log_softmax])
def test_a_half_softmax_is_widened_in_the_kernel(function, launched):
    x = torch.randn(4, 40).half()
    dout = torch.randn(4, 40)
    on_gpu, exact = x.cuda().requires_grad_(), x.double().requires_grad_()
    with patch_pytorch():
        out = function(on_gpu, 1, torch.float32)
        out.backward(dout.cuda())
    function(exact, 1).backward(dout.double())
    assert len(launched) == 2 and out.dtype == torch.float32
    assert relative_error(out.cpu(), function(exact, 1)) < TOLERANCES[torch.float32]
    assert relative_error(on_gpu.grad.cpu(), exact.grad) < TOLERANCES[torch.float16]


def test_a_gpu_that_is_too_old_keeps_pytorchs_kernel(launched, monkeypatch, request):
    request.addfinalizer(targets.has_kernels.cache_clear)
    targets.has_kernels.cache_clear()
    x = torch.randn(4, 40, device="cuda")
    turing = SimpleNamespace(name="Tesla T4", major=7, minor=5)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: turing)
    monkeypatch.setattr(targets.selection, "cuda_gpu", targets.Gpu.of_device)
    with patch_pytorch():
        out = x.softmax(1)
    assert not launched and torch.equal(out, x.softmax(1))
