"""In every loss, a row whose incoming gradient is 0 has no effect on any gradient, whatever it holds."""

import random

import pytest
import torch

from fused_softmax import cross_entropy, kl_divergence, linear_cross_entropy, token_log_probs
from tests.fused_softmax.rows.problems import on_both
from tests.support import INF, NAN, exhaustive_except

ROWS, CLASSES = 9, 1001

# Each takes two tensors of (ROWS, CLASSES), a weight of (CLASSES, CLASSES) and the targets.
LOSSES = {
    "kl_divergence": lambda x, other, w, target: kl_divergence(x, other),
    "kl_reversed": lambda x, other, w, target: kl_divergence(other, x),
    "cross_entropy": lambda x, other, w, target: cross_entropy(x, target, reduction="none"),
    "options": lambda x, other, w, target: cross_entropy(
        x, target, reduction="none", scale=1.5, softcap=4.0, z_loss=0.01, label_smoothing=0.1
    ),
    "log_probs": lambda x, other, w, target: token_log_probs(x, target),
    "entropy": lambda x, other, w, target: token_log_probs(x, target, return_entropy=True)[1],
    "linear": lambda x, other, w, target: linear_cross_entropy(x, w, target, reduction="none"),
    "linear_entropy": lambda x, other, w, target: sum(
        token_log_probs(x, target, linear_weight=w, return_entropy=True)
    ),
}


def problem(backend, dtype):
    x, other = (backend.randn(ROWS, CLASSES, dtype=dtype) for _ in range(2))
    weight = backend.randn(CLASSES, CLASSES, dtype=dtype) / 32
    return [x, other, weight], torch.randint(CLASSES, (ROWS,), device=backend.device)


def gradients(total, tensors):
    leaves = [x.clone().requires_grad_() for x in tensors]
    return torch.autograd.grad(total(*leaves), leaves, materialize_grads=True)


@on_both
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", LOSSES)
@exhaustive_except(
    dict(
        backend="cpu",
        dtype=torch.float32,
        name=["kl_divergence", "kl_reversed", "cross_entropy", "entropy", "linear", "linear_entropy"],
    ),
    dict(backend="sm_80", dtype=torch.bfloat16, name="linear"),
)
def test_a_row_that_is_not_kept(backend, name, dtype):
    rng = random.Random(0)
    for poison in (-INF, INF, NAN):
        tensors, target = problem(backend, dtype)
        keep = torch.ones_like(target, dtype=torch.bool)
        some_classes, all_classes = rng.sample(range(ROWS), 2)
        keep[[some_classes, all_classes]] = False

        def total(*leaves, target=target, keep=keep):
            return LOSSES[name](*leaves, target)[keep].sum()

        expected = gradients(total, tensors)
        tensors[0][some_classes, rng.sample(range(CLASSES), 3)] = poison
        tensors[0][all_classes] = poison
        actual = gradients(total, tensors)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
        assert actual[0][keep].any(-1).all() and not actual[0][~keep].any()


@on_both
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@exhaustive_except(backend="cpu", dtype=torch.float32, reduction="mean")
def test_a_whole_loss_that_is_not_kept(backend, reduction, dtype):
    (x, _, weight), target = problem(backend, dtype)
    x[0, 0] = weight[1, 1] = NAN

    def total(x, weight):
        of_logits = cross_entropy(x, target, reduction=reduction)
        return (of_logits + linear_cross_entropy(x, weight, target, reduction=reduction)).nan_to_num()

    assert not any(gradient.any() for gradient in gradients(total, [x, weight]))


def test_a_nan_shows_in_a_row_that_is_kept_and_in_an_incoming_gradient():
    x, other = torch.randn(2, 3, CLASSES)
    x[0, 0], incoming = NAN, torch.tensor([1, NAN, 1])
    for name in ("kl_divergence", "entropy", "linear"):

        def total(*leaves, name=name):
            return LOSSES[name](*leaves, torch.arange(3)) @ incoming

        of_x, *_ = gradients(total, [x, other, torch.eye(CLASSES)])
        assert of_x.isnan().all(-1).tolist() == [True, True, False]
