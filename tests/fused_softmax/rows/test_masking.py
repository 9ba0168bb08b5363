"""softmax with scale, mask, bias and causal."""

import random

import pytest
import torch

from fused_softmax import log_softmax, softmax
from fused_softmax.reference import masked_softmax
from tests.fused_softmax.rows.problems import assert_close_to_float64, for_every_dtype, on_both
from tests.support import INF, NAN, assert_values, exhaustive_except


def check(x, dim=-1, log=False, **options):
    actual = (log_softmax if log else softmax)(x, dim, **options)
    exact, plain = (masked_softmax(x.to(dtype), dim, log, **options) for dtype in (torch.float64, x.dtype))
    assert_close_to_float64(actual, exact, plain, length=x.shape[dim])
    assert torch.equal(actual == (-INF if log else 0), exact == (-INF if log else 0))


def everything(backend, dtype, shape):
    mask = torch.rand(shape[0], 1, *shape[2:], device=backend.device) > 0.3
    return {"scale": 0.7, "mask": mask, "bias": backend.randn(*shape[1:], dtype=dtype), "causal": True}


@on_both
@pytest.mark.parametrize(
    ("log", "dim", "keys"), [(False, -1, 104), (True, -1, 101), (False, 2, 24), (False, -1, 8)]
)
@exhaustive_except(dict(backend="cpu"), dict(log=True))
def test_all_options_together(backend, log, dim, keys):
    shape = (2, 3, 30, keys)
    check(backend.randn(*shape, dtype=torch.bfloat16), dim, log, **everything(backend, torch.bfloat16, shape))


@pytest.mark.parametrize("backend", ["cpu", "avx2"], indirect=True)
@for_every_dtype
@exhaustive_except(backend="cpu", dtype=torch.bfloat16)
def test_every_dtype(backend, dtype):
    for shape in [(2, 3, 20, 200), (2, 3, 50, 21)]:
        check(backend.randn(*shape, dtype=dtype), **everything(backend, dtype, shape))


@on_both
def test_a_split_row_is_masked_in_every_part(backend):
    x = backend.randn(2, 200_000, dtype=torch.float32)
    mask = torch.arange(200_000, device=backend.device) > 150_000
    check(x, mask=mask, causal=True)


@on_both
def test_causal_is_aligned_at_the_bottom_right(backend):
    zeros = backend.tensor([[0] * 2] * 3, torch.float32)
    assert_values(softmax(zeros, causal=True), [[0, 0], [1, 0], [0.5, 0.5]])
    assert_values(softmax(zeros.T.contiguous(), causal=True), [[0.5, 0.5, 0], [1 / 3] * 3])


@on_both
def test_a_mask_hides_nan_and_may_leave_a_row_empty(backend):
    x = backend.tensor([[0, NAN], [INF, 0], [1, 2], [NAN, 0]], torch.float32)
    mask = backend.tensor([[1, 0], [0, 1], [0, 0], [1, 1]], torch.bool)
    assert_values(softmax(x, mask=mask), [[1, 0], [0, 1], [0, 0], [NAN, NAN]])
    assert_values(log_softmax(x, mask=mask), [[0, -INF], [-INF, 0], [-INF, -INF], [NAN, NAN]])


@on_both
@pytest.mark.parametrize("scale", [0.3, -0.3, 0])
def test_huge_scores_may_be_scaled(backend, scale):
    x = backend.tensor([1.2345e30, -1.2345e30, 1.2345e30, -1.2345e30], torch.float32)
    assert_values(softmax(x, scale=scale), masked_softmax(x.cpu().double(), -1, False, scale))


def test_a_bias_can_empty_a_row_but_a_scale_cannot():
    assert_values(softmax(torch.ones(3), bias=torch.tensor(-INF)), 0)
    assert_values(softmax(torch.full((3,), -INF), scale=2), NAN)


def test_random_broadcasts_and_dimensions(poisoned):
    rng = random.Random(0)
    for _ in range(300):
        shape = [rng.choice([1, 2, 3]) for _ in range(rng.randint(0, 4))] + [
            rng.randint(1, 20),
            rng.randint(1, 200),
        ]
        masks, biases = (
            [rng.choice([1, size]) for size in shape[rng.randint(0, len(shape)) :]] for _ in range(2)
        )
        options = {"mask": torch.rand(masks) > 0.3, "bias": torch.randn(biases), "causal": rng.random() < 0.5}
        check(torch.randn(shape), rng.randrange(len(shape)), **options)
