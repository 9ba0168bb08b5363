"""What the tests of the row operations share."""

import pytest
import torch

import fused_softmax
from fused_softmax.reference import PYTORCH, allowed_error, relative_error
from fused_softmax.rows.plan import linear, logit_blocks
from tests.support import ONE_GPU, assert_accurate, assert_as_promised, on

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
REDUCTIONS = ["sum", "mean", "max", "min", "prod", "norm2", "logsumexp", "var", "std", "argmax", "argmin"]
SCANS = ["cumsum", "cumprod"]

on_both = on("cpu", *ONE_GPU)
for_every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def shrink_blocks(monkeypatch):
    """A block of 1,000 classes then has 16 rows."""
    monkeypatch.setattr(logit_blocks, "_BLOCK_LOGITS", 16 * 1000)
    monkeypatch.setattr(logit_blocks, "_BLOCK_ROWS", 32)
    monkeypatch.setattr(linear, "_PART_CLASSES", 400)


def multiply_adds(step):
    """Counts those of the matrix products that `step()` runs, without a bias."""
    with torch.profiler.profile(record_shapes=True) as profile:
        step()
    first_factor = {"aten::mm": 0, "aten::addmm_": 1}
    shapes = [e.input_shapes[first_factor[e.name] :] for e in profile.events() if e.name in first_factor]
    return sum(a[0] * a[1] * b[1] for a, b, *_ in shapes)


def ours(op, x, dim=-1, **options):
    if op in REDUCTIONS:
        return fused_softmax.reduce(x, op, dim, **options)
    if op in SCANS:
        return fused_softmax.scan(x, op.removeprefix("cum"), dim)
    return getattr(fused_softmax, op)(x, dim, **options)


def sample(op, shape, dtype=torch.float32, device="cpu"):
    """Products stay near 1, and sums away from 0, where every method's relative error is large."""
    x = torch.randn(shape, dtype=torch.float64)
    x = 1 + x / max(shape, default=1) ** 0.5 / 4 if "prod" in op else 3 * x + 1
    return x.to(device, dtype)


def assert_close_to_float64(actual, exact, plain, factor=2, length=1):
    """A float64 result has no better reference than PyTorch's, whose error grows with the row's `length`."""
    if actual.dtype != torch.float64:
        return assert_accurate(actual, exact, plain, factor)
    assert relative_error(actual, exact) <= allowed_error(exact, exact) * (2 + length**0.5)


def assert_matches(actual, op, x, dim=-1, **options):
    plain, exact = (PYTORCH[op](x.to(dtype), dim, **options) for dtype in (x.dtype, torch.float64))
    assert (actual.shape, actual.dtype, actual.device) == (plain.shape, plain.dtype, x.device)
    assert actual.is_contiguous()
    if op in ("max", "min", "argmax", "argmin"):
        assert relative_error(actual, plain) == 0
    else:
        assert_close_to_float64(actual, exact, plain, length=x.shape[dim] if x.dim() else 1)


def results_of(function, tensors, dtype=None):
    """The results, and the tensors' gradients for fixed incoming ones, which half precision holds exactly."""
    leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in tensors]
    outs, generator = function(*leaves), torch.Generator().manual_seed(1)
    outs = outs if isinstance(outs, tuple) else (outs,)
    incoming = [torch.randint(-8, 9, x.shape, generator=generator).to(x) / 4 + 0.125 for x in outs]
    return outs, torch.autograd.grad(outs, leaves, incoming)


def check_with_gradients(ours, formula, tensors):
    before = [x.clone() for x in tensors]
    actual, exact, plain = (
        results_of(ours, tensors),
        *(results_of(formula, tensors, d) for d in (torch.float64, None)),
    )
    for factor, *kind in zip((2, 3), actual, exact, plain, strict=True):
        for sides in zip(*kind, strict=True):
            if sides[0].dtype == torch.float64:
                assert relative_error(*sides[:2]) < 1e-13
            else:
                assert_as_promised(*sides, factor)
    assert [x.dtype for x in actual[1]] == [x.dtype for x in tensors]
    assert all(map(torch.equal, before, tensors))
    return actual[0]


def check(op, x, dim=-1, **options):
    assert_matches(ours(op, x, dim, **options), op, x, dim, **options)
