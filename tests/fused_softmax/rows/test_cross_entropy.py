import math
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from fused_softmax import cross_entropy, reference
from tests.fused_softmax.rows.problems import assert_close_to_float64, for_every_dtype, on_both
from tests.support import (
    INF,
    NAN,
    ONE_GPU,
    assert_values,
    exhaustive_except,
    on,
    quick,
    quick_for,
    surrounded_by_nan,
)


def problem(shape, dtype=torch.float32, device="cpu", weighted=False):
    dim = min(len(shape) - 1, 1)
    target = torch.randint(shape[dim], shape[:dim] + shape[dim + 1 :], device=device)
    target.view(-1)[1::4] = -100
    weight = (torch.rand(shape[dim]) + 0.1).to(device, dtype) if weighted else None
    return (3 * torch.randn(shape)).to(device, dtype), target, weight


def loss_and_gradient(function, logits, target, weight, grad, **options):
    logits = logits.detach().requires_grad_()
    loss = function(logits, target, None if weight is None else weight.to(logits.dtype), **options)
    return loss, *torch.autograd.grad(loss, logits, grad.to(loss.dtype))


def check(logits, target, weight=None, **options):
    grad = torch.randn_like(reference.cross_entropy(logits, target, weight, **options))
    sides = [(cross_entropy, logits), *((reference.cross_entropy, x) for x in (logits.double(), logits))]
    results = [loss_and_gradient(function, x, target, weight, grad, **options) for function, x in sides]
    for factor, (actual, exact, plain) in zip((2, 3), zip(*results, strict=True), strict=True):
        assert actual.dtype == plain.dtype
        assert_close_to_float64(actual, exact, plain, factor, max(logits.shape))


@for_every_dtype
@exhaustive_except(dtype=[torch.float32, torch.bfloat16])
def test_every_dtype(poisoned, dtype):
    check(*problem((9, 1001), dtype))
    check(*problem((9, 1001), dtype, weighted=True), label_smoothing=0.1)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2, 1.0])
@pytest.mark.parametrize("weighted", [False, True])
def test_every_option(poisoned, reduction, smoothing, weighted):
    for shape in [(100,), (9, 200), (3, 10, 5, 7)]:
        check(*problem(shape, weighted=weighted), reduction=reduction, label_smoothing=smoothing)


@on_both
@pytest.mark.parametrize(
    ("shape", "dtype", "smoothing"),
    [
        ((9, 1000), torch.bfloat16, 0),
        ((3, 128_256), torch.float32, 0.1),
        ((3, 100, 40), torch.float32, 0.1),
        ((300, 3), torch.float32, 0.1),
        ((300, 8), torch.float32, 0),
        ((200, 4500), torch.bfloat16, 0.1),
    ],
)
@exhaustive_except(dict(shape=[(9, 1000), (300, 3)]), dict(backend="cpu", shape=(3, 128_256)))
@quick_for(shape=(9, 1000))
def test_every_back_end(backend, shape, dtype, smoothing):
    check(*problem(shape, dtype, backend.device, weighted=bool(smoothing)), label_smoothing=smoothing)


GEMMA = dict(scale=1.5, softcap=4.0, z_loss=0.01)


@on_both
@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((9, 1001), torch.bfloat16, GEMMA),
        ((9, 1001), torch.float32, GEMMA | dict(label_smoothing=0.1)),
        ((9, 1001), torch.float64, GEMMA),
        ((9, 1001), torch.float16, dict(softcap=2.0)),
        ((3, 100, 40), torch.float32, dict(scale=-0.5)),
        ((300, 3), torch.float32, dict(z_loss=0.5)),
        ((2, 200_001), torch.float32, GEMMA | dict(label_smoothing=0.1)),
    ],
)
@exhaustive_except(
    dict(backend="sm_80", dtype=torch.bfloat16), dict(backend="cpu", shape=(9, 1001), dtype=torch.float32)
)
def test_scale_softcap_and_z_loss(backend, shape, dtype, options):
    for reduction in ("mean", "sum", "none"):
        weighted = "label_smoothing" in options
        check(*problem(shape, dtype, backend.device, weighted), reduction=reduction, **options)


@pytest.mark.parametrize(
    ("given", "dtype"),
    [(torch.bfloat16, torch.float32), (torch.bfloat16, torch.float64), (torch.float64, torch.float16)],
)
@exhaustive_except(dtype=torch.float32)
def test_dtype_is_that_of_the_loss(given, dtype):
    logits, target, _ = problem((9, 1001), given)
    loss, gradient = loss_and_gradient(cross_entropy, logits, target, None, torch.ones(()), dtype=dtype)
    assert (loss.dtype, gradient.dtype) == (dtype, given)
    assert_values(loss, F.cross_entropy(logits.double(), target))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("scale", INF),
        ("scale", "1"),
        ("softcap", -1),
        ("softcap", INF),
        ("z_loss", NAN),
        ("dtype", torch.int32),
        ("group", 0),
    ],
)
@quick
def test_a_bad_option_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        cross_entropy(*problem((2, 5))[:2], **{name: value})


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_gradcheck(reduction):
    logits, target, weight = problem((3, 5, 4), torch.float64, weighted=True)
    loss = partial(cross_entropy, target=target, weight=weight, reduction=reduction, label_smoothing=0.2)
    assert torch.autograd.gradcheck(loss, logits.requires_grad_())


@on_both
def test_one_finite_logit_among_many(backend):
    logits = torch.full((1, 100_000), -INF, device=backend.device)
    logits[0, 77_777] = -3
    loss, gradient = loss_and_gradient(
        cross_entropy,
        logits,
        backend.tensor([77_777], torch.int64),
        None,
        torch.ones((), device=backend.device),
    )
    assert loss == 0 and not gradient.any()


@pytest.mark.parametrize("smoothing", [0.0, 0.3])
def test_large_logits_lose_nothing(smoothing):
    assert_values(
        cross_entropy(torch.full((2, 9000), -1e7), torch.tensor([0, 8999]), label_smoothing=smoothing),
        math.log(9000),
    )


@pytest.mark.parametrize("smoothing", [0.0, 0.3])
def test_infinities_and_nans_are_pytorchs(smoothing):
    logits = torch.tensor([[0, -INF], [-INF, 0], [INF, 0], [NAN, 0], [-INF, -INF]])
    options = {"target": torch.zeros(5, dtype=torch.int64), "reduction": "none", "label_smoothing": smoothing}
    assert_values(cross_entropy(logits, **options), F.cross_entropy(logits, **options))


def test_ignored_rows_count_for_nothing_even_if_nan():
    logits, target = torch.tensor([[NAN, 0], [0.0, 0]]), torch.tensor([1, 0])
    loss, gradient = loss_and_gradient(cross_entropy, logits, target, None, torch.ones(()), ignore_index=1)
    assert_values(loss, math.log(2))
    assert_values(gradient, [[0, 0], [-0.5, 0.5]])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("rows", [0, 3])
def test_nothing_to_count(poisoned, reduction, rows):
    check(torch.randn(rows, 100), torch.full((rows,), -100), reduction=reduction)


@pytest.mark.parametrize("bad", [-1, 100, 2**62])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_bad_target_raises_on_the_cpu(bad, reduction):
    with pytest.raises(IndexError, match=f"target has {bad}: use classes from 0 to 99"):
        cross_entropy(torch.ones(2, 100), torch.tensor([0, bad]), reduction=reduction)


@on(*ONE_GPU)
def test_a_bad_target_stays_in_bounds_on_a_gpu_and_shows_as_nan(backend):
    logits, target = (
        backend.randn(5, 1000, dtype=torch.bfloat16),
        backend.tensor([3, -1, 1000, 2**62, -(2**63)], torch.int64),
    )
    loss, gradient = loss_and_gradient(
        cross_entropy, logits, target, None, torch.ones_like(logits[:, 0]), reduction="none"
    )
    assert loss.isnan().tolist() == gradient.isnan().all(1).tolist() == [False, True, True, True, True]


def test_nothing_as_large_as_the_logits_is_saved_but_the_logits():
    logits, target, _ = problem((8, 1000))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        cross_entropy(logits.requires_grad_(), target)
    assert [x.data_ptr() for x in saved if x.numel() > 100] == [logits.data_ptr()]


def test_random_shapes_and_strides(poisoned):
    rng = random.Random(0)
    for _ in range(100):
        shape = (
            rng.randint(1, 20),
            rng.randint(2, 200),
            *(rng.randint(1, 6) for _ in range(rng.randint(0, 4))),
        )
        logits, target, weight = problem(shape, weighted=True)
        logits = rng.choice(
            [logits, surrounded_by_nan(logits, 3), logits.movedim(1, -1).contiguous().movedim(-1, 1)]
        )
        weight = weight.repeat_interleave(2)[::2]
        check(
            logits,
            target.transpose(0, -1).contiguous().transpose(0, -1),
            weight,
            reduction="none",
            label_smoothing=0.1,
        )


def test_narrow_integer_targets():
    logits, target, _ = problem((8, 100))
    assert cross_entropy(logits, target.int()) == cross_entropy(logits, target)
