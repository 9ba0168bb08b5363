"""The CPU's tiles of many short rows, with vectors along them."""

import random

import pytest
import torch
import torch.nn.functional as F

import fused_softmax
from tests.fused_softmax.rows.problems import (
    REDUCTIONS,
    assert_matches,
    check_with_gradients,
    ours,
    sample,
)
from tests.support import INF, NAN, assert_values, exhaustive_except, on, surrounded_by_nan


def shapes(count):
    """Whole and partial vectors, strips and tiles."""
    generator = random.Random(0)
    drawn = [(generator.randint(8, 200), generator.randint(64, 512)) for _ in range(count)]
    return [(8, 80), (16, 64), (17, 65), (300, 79), (33, 512), *drawn]


@on("cpu", "avx2", "portable")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("op", ["softmax", "log_softmax", *REDUCTIONS])
@exhaustive_except(
    dict(backend="cpu", op=["softmax", "sum", "var", "argmax"], dtype=torch.float32),
    dict(backend=["cpu", "portable"], op="softmax", dtype=torch.bfloat16),
)
def test_any_short_rows(backend, op, dtype):
    for shape in shapes(12):
        x = surrounded_by_nan(sample(op, shape, dtype))
        plan = fused_softmax.plan(op, x.shape, dtype, "cpu")
        assert plan.vectors == "along" and plan.tile[0] > 1
        assert_matches(ours(op, x), op, x)
    strided = sample(op, (3, 20, 200), dtype)[..., ::2]
    assert_matches(ours(op, strided), op, strided)


def test_a_row_does_not_affect_its_neighbours():
    x = torch.randn(40, 70)
    spoiled = x.clone()
    spoiled[3, 69] = NAN
    spoiled[16] = -INF
    spoiled[39, 0] = INF
    expected = fused_softmax.softmax(x)
    expected[[3, 16, 39]] = NAN
    assert_values(fused_softmax.softmax(spoiled), expected)


def test_each_row_has_its_own_mask_and_target():
    x, bias = torch.randn(2, 2, 37, 90)
    seen = torch.rand(37, 90) < 0.8
    seen[:, 0] = True
    hidden = ~(seen & torch.ones_like(seen).tril(90 - 37))
    check_with_gradients(
        lambda x, bias: fused_softmax.softmax(x, mask=seen, bias=bias, causal=True),
        lambda x, bias: (x + bias).masked_fill(hidden, -INF).softmax(-1),
        [x, bias],
    )
    target = torch.randint(90, (37,))
    check_with_gradients(
        lambda x: fused_softmax.cross_entropy(x, target, reduction="none"),
        lambda x: F.cross_entropy(x, target, reduction="none"),
        [x[0]],
    )
