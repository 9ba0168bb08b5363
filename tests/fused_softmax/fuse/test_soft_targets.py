"""`cross_entropy` with probabilities as its target."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from fused_softmax import cross_entropy
from tests.fused_softmax.fuse.formulas import evaluate
from tests.support import assert_as_promised, exhaustive, exhaustive_except, quick


def assert_matches(ours, theirs, *arguments):
    results = (
        evaluate(ours, arguments),
        evaluate(theirs, arguments, torch.float64),
        evaluate(theirs, arguments),
    )
    for index, (actual, exact, plain) in enumerate(zip(*results, strict=True)):
        assert (actual.shape, actual.dtype) == (plain.shape, plain.dtype)
        assert_as_promised(actual, exact, plain, 3 if index else 2)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("shape", [(5, 300), (300,), (2, 9, 3, 20)], ids=str)
@exhaustive_except(backend="cpu", shape=(5, 300))
def test_it_is_pytorchs(backend, shape, reduction):
    classes = min(len(shape) - 1, 1)
    logits, target, weight = (
        backend.randn(*shape),
        backend.randn(*shape).softmax(classes),
        backend.randn(shape[classes]),
    )
    sides = (partial(f, reduction=reduction, label_smoothing=0.1) for f in (cross_entropy, F.cross_entropy))
    assert_matches(*sides, logits, target, weight.abs())


@exhaustive
def test_a_scale_a_cap_and_a_z_loss(backend):
    def formula(logits, target):
        scores = 3 * (logits * 2 / 3).tanh()
        return F.cross_entropy(scores, target) + 0.1 * scores.logsumexp(1).square().mean()

    ours = partial(cross_entropy, scale=2.0, softcap=3.0, z_loss=0.1)
    assert_matches(ours, formula, backend.randn(5, 300), backend.randn(5, 300).softmax(1))


@exhaustive
def test_under_autocast_and_torch_compile():
    logits, target = torch.randn(5, 300).bfloat16(), torch.randn(5, 300).softmax(1).bfloat16()
    compiled = torch.compile(cross_entropy, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch.autocast("cpu"):
        for function in (cross_entropy, compiled):
            torch.testing.assert_close(function(logits, target), F.cross_entropy(logits, target))


@quick
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"target": torch.ones(2)}, ValueError, "holds probabilities, but is \\(2,\\)"),
        ({"weight": torch.ones(2)}, ValueError, "a value for each of 3 classes"),
        ({"ignore_index": 0}, ValueError, "ignore_index needs class indices"),
        ({"label_smoothing": 2.0}, ValueError, "label_smoothing"),
        ({"reduction": "all"}, ValueError, "reduction must be one of"),
    ],
)
def test_a_bad_call_is_an_error(change, error, message):
    with pytest.raises(error, match=message):
        cross_entropy(**{"logits": torch.ones(2, 3), "target": torch.ones(2, 3), **change})
