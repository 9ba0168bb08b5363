"""`token_log_probs` of logits, and `kl_divergence`."""

import math
import random
from functools import partial

import pytest
import torch

from fused_softmax import emulate, kl_divergence, reference, token_log_probs
from fused_softmax.emulator.program import traffic
from fused_softmax.runtime.targets import SIMD_LEVELS
from tests.fused_softmax.rows.problems import check_with_gradients, on_both, results_of
from tests.support import (
    INF,
    NAN,
    ONE_GPU,
    assert_as_promised,
    assert_values,
    exhaustive,
    exhaustive_except,
    on,
    quick,
    quick_for,
    surrounded_by_nan,
)

every_tile = pytest.mark.parametrize(
    ("shape", "dtype", "scale"),
    [
        ((2, 5, 1001), torch.bfloat16, 1.0),
        ((9, 9000), torch.float32, 1.0),
        ((2, 200_001), torch.float32, 0.5),
        ((300, 7), torch.float32, 1.0),
        ((9, 1000), torch.float16, 0.5),
        ((9, 1000), torch.float64, 1.0),
        ((5000,), torch.bfloat16, -1.0),
    ],
)
entropy_too = partial(token_log_probs, return_entropy=True)


def logits(shape, dtype=torch.float32, device="cpu"):
    """They rise along the row, so that the running maximum does."""
    return (3 * torch.randn(shape) + torch.linspace(0, 6, shape[-1])).to(device, dtype)


def check_log_probs(x, **options):
    target = torch.randint(x.shape[-1], x.shape[:-1], device=x.device)
    sides = (partial(f, target=target, **options) for f in (entropy_too, reference.token_log_probs))
    results = check_with_gradients(*sides, [x])
    wide = torch.promote_types(x.dtype, torch.float32)
    exact, plain = (reference.token_log_probs(x.to(d), target, **options) for d in (torch.float64, wide))
    for sides in zip(results, exact, plain, strict=True):
        assert sides[0].dtype == wide and sides[0].is_contiguous()
        assert wide == torch.float64 or assert_as_promised(*sides) is None


@on_both
@every_tile
@exhaustive_except(dict(backend="sm_80", shape=(2, 5, 1001)), dict(backend="cpu", shape=(9, 9000)))
def test_log_probs_and_entropy(backend, shape, dtype, scale):
    check_log_probs(logits(shape, dtype, backend.device), scale=scale, softcap=5.0 * (scale != 1))


@on_both
@every_tile
@exhaustive_except(dict(backend="sm_80", shape=(2, 5, 1001)), dict(backend="cpu", shape=(9, 9000)))
@quick_for(backend="cpu", shape=(9, 9000))
def test_divergence(backend, shape, dtype, scale):
    pair = [logits(shape, dtype, backend.device) for _ in range(2)]
    sides = (partial(f, scale=scale) for f in (kl_divergence, reference.kl_divergence))
    (divergence,) = check_with_gradients(*sides, pair)
    assert divergence.dtype == torch.promote_types(dtype, torch.float32)


@pytest.mark.parametrize("shape", [(10, 1001), (3, 128_256)])
@exhaustive_except(shape=(10, 1001))
def test_the_forward_passes_read_each_logit_once(shape):
    x = logits(shape, torch.bfloat16)
    with emulate("sm_80"):
        traffic.clear()
        kl_divergence(x, x.clone())
        assert traffic["x"] == traffic["teacher"] == x.nbytes
        traffic.clear()
        entropy_too(x, torch.zeros(len(x), dtype=torch.int64))
        assert (
            x.nbytes < traffic["x"] <= x.nbytes + 32 * len(x)
        )  # the target's, and the sum over rows' totals


@exhaustive
def test_random_shapes_strides_and_dtypes(poisoned):
    rng = random.Random(0)
    for _ in range(30):
        shape = (*(rng.randint(1, 6) for _ in range(rng.randint(0, 3))), rng.choice([2, 17, 300, 4097]))
        x = rng.choice([lambda x: x, surrounded_by_nan])(logits(shape))
        check_log_probs(x)
        teacher = logits(shape[-1:], torch.bfloat16).expand(shape)
        check_with_gradients(
            kl_divergence, lambda x, t: reference.kl_divergence(x, t.to(x.dtype)), [x, teacher]
        )


def test_without_the_entropy():
    x, target = logits((2, 3, 200)), torch.randint(200, (2, 3))
    check_with_gradients(
        partial(token_log_probs, target=target), lambda x: reference.token_log_probs(x, target)[0], [x]
    )


@on_both
@pytest.mark.parametrize("width", [9000, 200_001])
@exhaustive_except(backend="cpu", width=9000)
def test_masked_classes_add_nothing(backend, width):
    """Whole tiles and splits are masked too."""
    kept = torch.tensor([width // 2, width // 2 + 1, width - 1], device=backend.device)
    few = [backend.randn(9, 3, dtype=torch.float32) - 200 for _ in range(2)]
    target = backend.tensor([0, 1, 2] * 3, torch.int64)

    def spread(x):
        return x.new_full((9, width), -INF).index_copy(1, kept, x)

    check_with_gradients(lambda x, t: kl_divergence(spread(x), spread(t)), reference.kl_divergence, few)
    check_with_gradients(
        lambda x: entropy_too(spread(x), kept[target]),
        partial(reference.token_log_probs, target=target),
        few[:1],
    )
    for function in (kl_divergence, lambda x, t: entropy_too(x + t, kept[target])):
        for gradient in results_of(function, list(map(spread, few)))[1]:
            assert not gradient.index_fill(1, kept, 0).any()


def test_a_class_that_only_one_side_masks():
    def rows(*firsts):
        return torch.nn.functional.pad(torch.tensor(firsts), (0, 200), value=-INF)

    model = rows([0, 0.0], [0, -INF], [-INF, -INF], [0, 0], [-INF, -INF], [NAN, 0], [0, 0])
    teacher = rows([0, -INF], [0, 0], [-INF, -INF], [-INF, -INF], [0, 0], [0, 0], [0, NAN])
    (divergence,), gradients = results_of(kl_divergence, [model, teacher])
    assert_values(divergence, [math.log(2), INF, 0, 0, INF, NAN, NAN])
    assert not any(x[2:4].any() for x in gradients) and all(x[0].isfinite().all() for x in gradients)


def test_equal_logits_have_no_divergence_and_large_ones_lose_nothing():
    x = logits((9, 9000))
    assert not kl_divergence(x, x).any()
    level, target = torch.full((9, 9000), -1e7), torch.zeros(9, dtype=torch.int64)
    assert_values(torch.stack(entropy_too(level, target), 1), [-math.log(9000), math.log(9000)])
    assert not kl_divergence(level, -level).any()


@on("cpu", *SIMD_LEVELS, *ONE_GPU)
@pytest.mark.parametrize("classes", [1000, 7, 200_001])
@exhaustive_except(backend="cpu", classes=1000)
def test_a_certain_target_has_log_probability_0(backend, classes):
    """Its score is computed twice, in vector code and in scalar code, which must round it alike."""
    target = torch.randint(classes, (4 if classes > 1000 else 300, 1), device=backend.device)
    x = backend.randn(len(target), classes, dtype=torch.float32) - 200
    x.scatter_(1, target, 40 * torch.rand(target.shape, device=backend.device))
    log_probs = token_log_probs(x, target[:, 0], scale=1 / 0.7, softcap=50.0)
    assert not log_probs.any()


@pytest.mark.parametrize("shape", [(0, 5), (2, 0, 5)])
def test_no_rows(shape):
    x = torch.ones(shape)
    outs, _ = results_of(lambda x: (kl_divergence(x, x), *entropy_too(x, x.sum(-1).long())), [x])
    assert [each.shape for each in outs] == [shape[:-1]] * 3


@pytest.mark.parametrize("bad", [-100, 200])
def test_a_bad_target_raises_on_the_cpu(bad):
    with pytest.raises(IndexError, match=f"target has {bad}: use classes from 0 to 199$"):
        entropy_too(torch.ones(2, 200), torch.tensor([0, bad]))


@on(*ONE_GPU)
def test_a_bad_target_shows_as_nan_on_a_gpu(backend):
    target = backend.tensor([3, -100, 1001, 2**62, -(2**63)], torch.int64)
    log_probs, _ = entropy_too(backend.randn(5, 1001), target)
    assert log_probs.isnan().tolist() == [False, True, True, True, True]


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda x: kl_divergence(x, x[:1]), "teacher_logits"),
        (lambda x: kl_divergence(x, x.long()), "teacher_logits"),
        (lambda x: kl_divergence(x[0, 0], x[0, 0]), "logits"),
        (lambda x: kl_divergence(x, x, scale=NAN), "scale"),
        (lambda x: token_log_probs(x, x[0].long()), "target"),
        (lambda x: token_log_probs(x, x[:, 0]), "target"),
        (lambda x: token_log_probs(x, x[:, 0].long(), return_entropy=1), "return_entropy"),
    ],
)
@quick
def test_a_bad_argument_is_named(call, name):
    with pytest.raises((TypeError, ValueError), match=f"^{name}"):
        call(torch.ones(2, 5))
