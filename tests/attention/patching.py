"""Runs a program with and without `patch_pytorch`, and compares all that it could observe."""

from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from attention import patch_pytorch
from fused_softmax.reference import relative_error

# Between our result and PyTorch's, so both errors count. A half type gets four units of rounding.
TOLERANCES = {torch.float64: 1e-13, torch.float32: 2e-5, torch.float16: 2**-8, torch.bfloat16: 2**-5}


class Outcome(NamedTuple):
    tensors: list
    error: tuple | None  # its type and message
    next_random: float


def outcome_of(program):
    torch.manual_seed(0)
    try:
        tensors = [x for x in tree_leaves(program()) if x is not None]
    except Exception as error:
        return Outcome([], (type(error), str(error)), 0)
    return Outcome(tensors, None, torch.rand(()).item())


def metadata(x):
    return x.shape, x.stride(), x.dtype, x.device, x.is_inference(), x._is_view(), type(x.grad_fn).__name__


def assert_unchanged(program, launches, may_fail=False):
    """Returns whether the patched program launched a kernel of ours."""
    launches.clear()
    expected = outcome_of(program)
    assert not launches
    assert may_fail or expected.error is None, expected.error
    with patch_pytorch():
        actual = outcome_of(program)
    assert actual.error == expected.error, (actual.error, expected.error)
    assert actual.next_random == expected.next_random
    assert list(map(metadata, actual.tensors)) == list(map(metadata, expected.tensors))
    floats = [x.dtype for x in expected.tensors if x.is_floating_point()]
    for ours, theirs in zip(actual.tensors, expected.tensors, strict=True):
        assert_alike(ours, theirs, max(floats, key=TOLERANCES.get, default=torch.float64))
    return bool(launches)


def assert_alike(ours, theirs, coarsest):
    """Where a gradient cancels, as at a one-hot softmax, a rounding of its unit-sized terms is left."""
    error = relative_error(ours, theirs)
    assert error <= TOLERANCES[coarsest] or (ours - theirs).abs().max() <= torch.finfo(coarsest).eps, error


def with_gradients(results, inputs):
    """The results, and the gradients of a random combination of them."""
    outputs = [x for x in tree_leaves(results) if x is not None and x.requires_grad]
    leaves = [x for x in tree_leaves(inputs) if isinstance(x, torch.Tensor) and x.requires_grad]
    if not outputs or not leaves:
        return results, ()
    douts = [torch.randn_like(x) for x in outputs]
    return results, torch.autograd.grad(outputs, leaves, douts, allow_unused=True)
