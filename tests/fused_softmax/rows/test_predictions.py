"""`return_predictions` in the losses, and `ignore_index` and `linear_bias` in `token_log_probs`."""

import random

import pytest
import torch
import torch.nn.functional as F

from fused_softmax import cross_entropy, linear_cross_entropy, reference, token_log_probs
from tests.fused_softmax.rows.problems import check_with_gradients, on_both, results_of
from tests.support import INF, NAN, exhaustive, exhaustive_except, quick


def expected(logits, target, dim=-1, scale=1.0):
    sign = (scale > 0) - (scale < 0)
    return (logits * sign).argmax(dim).masked_fill(target == -100, -1)


def hostile(shape, dtype, device):
    """Logits along dimension 1 whose highest and lowest values tie, with rows of NaNs and infinities."""
    rng = random.Random(0)
    logits = (2 * torch.randn(shape)).round().clamp(-6, 6)
    classes = shape[1]
    logits[0] = -INF
    logits[2, rng.sample(range(classes), 2)] = NAN
    logits[2, rng.randrange(classes)] = INF
    logits[3, rng.sample(range(classes), 2)] = INF
    logits[4, -1] = 7
    target = torch.randint(classes, shape[:1] + shape[2:])
    target[1::4] = -100
    return logits.to(device, dtype), target.to(device)


@on_both
@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((9, 1001), torch.bfloat16, {}),
        ((9, 9000), torch.float32, dict(scale=-1.5, softcap=0.5, label_smoothing=0.1)),
        ((5, 200_001), torch.float32, {}),
        ((5, 200_001), torch.bfloat16, dict(scale=-1.0, label_smoothing=0.1)),
        ((300, 7), torch.float32, {}),
        ((5, 100, 40), torch.float16, dict(scale=0.0)),
        ((9, 1001), torch.float64, dict(scale=-2.0)),
    ],
)
@exhaustive_except(dict(shape=(9, 1001), dtype=torch.bfloat16), dict(backend="cpu", shape=(9, 9000)))
def test_ties_and_nans_follow_argmax_and_the_loss_is_unchanged(backend, shape, dtype, options):
    logits, target = hostile(shape, dtype, backend.device)
    loss, predictions = cross_entropy(logits, target, reduction="none", return_predictions=True, **options)
    assert predictions.dtype == torch.int64
    assert torch.equal(predictions, expected(logits, target, 1, options.get("scale", 1.0)))
    alone = cross_entropy(logits, target, reduction="none", **options)
    torch.testing.assert_close(loss, alone, equal_nan=True)


@exhaustive
def test_a_class_that_float32_cannot_hold():
    logits = torch.zeros(3, 2**24 + 4, dtype=torch.bfloat16)
    classes = torch.tensor([2**24 - 1, 2**24, 2**24 + 1])
    logits[range(3), classes] = 1
    assert torch.equal(cross_entropy(logits, classes, return_predictions=True)[1], classes)


@exhaustive
@pytest.mark.parametrize("scale", [2.0, -2.0, 0.0])
def test_a_target_of_probabilities(scale):
    logits, _ = hostile((5, 30, 4), torch.float32, "cpu")
    _, predictions = cross_entropy(logits, torch.rand_like(logits), scale=scale, return_predictions=True)
    assert torch.equal(predictions, expected(logits, torch.zeros(5, 4), 1, scale))


def test_random_hidden_states_keep_their_loss_and_gradients(poisoned):
    rng = random.Random(0)
    for _ in range(20):
        rows = tuple(rng.randint(1, 12) for _ in range(rng.randint(0, 2)))
        classes = rng.randint(130, 900)
        tensors = [torch.randn(shape).round() for shape in ((*rows, 5), (classes, 5), (classes,))]
        target = torch.randint(classes, rows)
        target.view(-1)[1::3] = -100
        reduction = rng.choice(["mean", "sum", "none"])

        def loss(x, w, b, target=target, reduction=reduction, **options):
            return linear_cross_entropy(x, w, target, linear_bias=b, reduction=reduction, **options)

        _, predictions = loss(*tensors, return_predictions=True)
        assert torch.equal(predictions, expected(F.linear(*tensors), target))
        beside = results_of(lambda *leaves, loss=loss: loss(*leaves, return_predictions=True)[0], tensors)
        torch.testing.assert_close(beside, results_of(loss, tensors), rtol=0, atol=0)


@on_both
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@exhaustive_except(backend="cpu", dtype=torch.float32)
def test_log_probs_with_a_bias_and_ignored_rows(backend, dtype):
    tensors = [
        (torch.randn(shape).round() / 2).to(backend.device, dtype)
        for shape in ((3, 5, 8), (1001, 8), (1001,))
    ]
    target = torch.randint(1001, (3, 5), device=backend.device)
    target[:, 3:] = -100

    def ours(x, w, b):
        x = x.masked_fill(target[..., None] < 0, NAN)
        options = dict(ignore_index=-100, return_entropy=True, return_predictions=True)
        *results, predictions = token_log_probs(x, target, linear_weight=w, linear_bias=b, **options)
        assert torch.equal(predictions, expected(F.linear(x, w, b), target))
        return tuple(results)

    def formula(x, w, b):
        results = reference.token_log_probs(F.linear(x, w, b), target.clamp(min=0))
        return tuple(each.masked_fill(target < 0, 0) for each in results)

    check_with_gradients(ours, formula, tensors)


def test_log_probs_ignore_no_row_unless_asked():
    logits, target = torch.randn(3, 200), torch.tensor([5, -100, 0])
    with pytest.raises(IndexError, match="target has -100"):
        token_log_probs(logits, target)
    log_probs, predictions = token_log_probs(logits, target.abs(), ignore_index=0, return_predictions=True)
    assert (log_probs == 0).tolist() == (predictions == -1).tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("name", "value"), [("return_predictions", "yes"), ("ignore_index", 1.5), ("linear_bias", torch.zeros(4))]
)
@quick
def test_a_bad_option_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name}"):
        token_log_probs(torch.zeros(2, 4), torch.tensor([0, 1]), **{name: value})
