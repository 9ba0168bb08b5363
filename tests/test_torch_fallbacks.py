"""On a PyTorch that lacks a private name, the library imports, and a call is right or says what is missing.

PyTorch needs its own names. So each is hidden from the library's lookup alone, in a process of its own.
"""

import pytest
import torch

from fused_softmax import torch_internals
from tests.private_names import PRIVATE_NAMES
from tests.support import exhaustive, python

CALLS = """
import pkgutil, sys, torch
hidden, resolve = sys.argv[1:], pkgutil.resolve_name
pkgutil.resolve_name = lambda name: resolve("torch:no_such_name" if name in hidden else name)
import attention, fused_softmax
from torch.testing import assert_close

x, q = torch.randn(2, 3, 9), torch.randn(1, 5, 2, 8)

def with_gradient(function):
    leaf = x.clone().requires_grad_()
    y = function(leaf)
    return y, *torch.autograd.grad(y, leaf, x)

def training():
    for _ in range(2):
        assert_close(with_gradient(fused_softmax.softmax), with_gradient(lambda x: x.softmax(-1)))

def dispatched():
    with torch.profiler.profile() as profile:
        training()
    assert "fused_softmax::softmax" in [event.name for event in profile.events()]

def autocast():
    assert not fused_softmax.torch_internals.is_autocasting()
    with torch.autocast("cpu"):
        assert fused_softmax.torch_internals.is_autocasting()

def vmap():
    assert_close(torch.vmap(fused_softmax.softmax)(x), x.softmax(-1))

def grad():
    first = lambda softmax: torch.func.grad(lambda x: softmax(x, -1)[0, 0, 0])(x)
    assert_close(first(fused_softmax.softmax), first(torch.softmax))

def patch():
    expected = x.softmax(-1)
    with attention.patch_pytorch():
        assert_close(x.softmax(-1), expected)

def mod():
    assert_close(attention.flash_attn_func(q, q, q, mask_mod=lambda b, h, i, j: i == j), q)

for call in (training, dispatched, autocast, vmap, grad, patch, mod):
    try:
        call()
    except RuntimeError as error:
        assert "lacks: update fused-softmax" in str(error) or "with functorch transforms" in str(error), error
        print(call.__name__)
"""
# The names that have no public counterpart, and the calls above that need each.
NEEDED_BY = {
    "torch:Tensor._make_wrapper_subclass": ["mod"],
    "torch._C:_disabled_torch_function_impl": [],
    "torch._C:DisableTorchFunctionSubclass": ["mod"],
    "torch.autograd.function:_SingleLevelFunction": ["grad"],
    "torch._functorch.utils:enable_single_level_autograd_function": ["grad"],
    "torch.autograd.function:Function._compiled_autograd_key": ["grad"],
    "torch._C:_is_fwd_grad_enabled": ["grad"],
    "torch.autograd.forward_ad:_set_fwd_grad_enabled": ["grad"],
    "torch.library:Library._destroy": ["patch"],
}


def refused_without(*names):
    return python("-c", CALLS, *names).stdout.split()


def test_without_all_the_names_that_have_a_public_counterpart_every_call_is_right():
    assert refused_without(*(name for name in PRIVATE_NAMES if name not in NEEDED_BY)) == []


def test_without_any_private_name_training_is_right():
    assert refused_without(*PRIVATE_NAMES) == ["grad", "patch", "mod"]


@exhaustive
@pytest.mark.parametrize("name", PRIVATE_NAMES)
def test_without_one_name(name):
    assert refused_without(name) == NEEDED_BY.get(name, [])


def test_the_current_stream_comes_from_the_public_api_too(monkeypatch):
    monkeypatch.delattr(torch._C, "_cuda_getCurrentRawStream", raising=False)
    monkeypatch.setattr(
        torch.cuda, "current_stream", lambda device: type("Stream", (), {"cuda_stream": device})
    )
    assert torch_internals.current_stream_getter()(3) == 3


@pytest.mark.parametrize(
    "use",
    [
        lambda: torch_internals.argument_defaults(object()),
        lambda: torch_internals.process_group_named("0"),
        torch_internals.teach_inductor_storage_offsets,
    ],
    ids=["a schema", "a process group", "Inductor"],
)
def test_a_name_that_is_looked_up_at_its_use_is_refused_there(use, monkeypatch):
    monkeypatch.setattr(torch_internals, "_find", lambda name: None)
    with pytest.raises(RuntimeError, match=r"needs PyTorch's private .* lacks: update fused-softmax"):
        use()
