"""Compares a fused function, and its gradients, with the function itself in float64."""

import torch
from torch.autograd import forward_ad

from fused_softmax import fuse_rows
from tests.support import assert_accurate


def is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def evaluate(function, arguments, dtype=None):
    """Returns the results, and then the gradient of each float argument under fixed upstream gradients."""
    leaves = [x.detach().to(dtype or x.dtype).requires_grad_() if is_float(x) else x for x in arguments]
    returned = function(*leaves)
    results = list(returned) if isinstance(returned, tuple) else [returned]
    learned = [x for x in leaves if is_float(x)]
    outs = [x for x in results if x.requires_grad]
    if not outs:
        return results + [torch.zeros_like(x) for x in learned]
    # They are multiples of 1/8, which every dtype holds.
    upstream = [((torch.arange(x.numel()) * 7 % 11 - 3) / 8).view(x.shape).to(x) for x in outs]
    return results + list(torch.autograd.grad(outs, learned, upstream, materialize_grads=True))


def assert_fuses(function, *arguments, judge=assert_accurate):
    """The results have the function's own shapes and dtypes, and our promised accuracy."""
    actual = evaluate(fuse_rows(function), arguments)
    plain = evaluate(function, arguments)
    exact = evaluate(function, arguments, torch.float64)
    results = len(actual) - sum(map(is_float, arguments))
    for index, (ours, theirs, truth) in enumerate(zip(actual, plain, exact, strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), index
        if ours.is_floating_point():
            judge(ours, truth, theirs, 2 if index < results else 3, f"tensor {index}")
        else:
            assert torch.equal(ours, truth), index


def with_tangents(function, arguments):
    """Returns the results, and then their tangents along fixed ones of the float arguments."""
    with forward_ad.dual_level():
        returned = function(*(forward_ad.make_dual(x, x.cos()) if is_float(x) else x for x in arguments))
        unpacked = [
            forward_ad.unpack_dual(x) for x in (returned if isinstance(returned, tuple) else [returned])
        ]
    return [x for x, _ in unpacked] + [torch.zeros_like(x) if t is None else t for x, t in unpacked]
