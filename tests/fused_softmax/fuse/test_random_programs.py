"""Seeded random functions agree with float64, in their values, gradients and tangents."""

import random

import pytest
import torch

from fused_softmax import fuse_rows
from tests.fused_softmax.fuse.formulas import assert_fuses, evaluate, with_tangents
from tests.support import assert_as_promised, exhaustive_except

# All are smooth and keep their values moderate, so that a long chain of them stays well conditioned.
UNARY = [
    torch.tanh,
    torch.sigmoid,
    torch.sin,
    torch.nn.functional.softplus,
    lambda x: (x * x + 1).log(),
    lambda x: (x * x + 1).rsqrt(),
    lambda x: (-x * x).exp(),
    lambda x: (x * x + 0.5) ** 0.3,
    lambda x: 0.7 * x - 0.2,
]
BINARY = [torch.add, torch.sub, torch.mul, torch.logaddexp, lambda a, b: a / (b * b + 1)]
ALONG_ROWS = [
    lambda x: 3 * x.softmax(-1),
    lambda x: x.log_softmax(-1) / 3,
    lambda x: x.logsumexp(-1, keepdim=True) / 3,
    lambda x: x.sum(-1)[..., None] / x.shape[-1],
    lambda x: x.mean(-1, keepdim=True),
    lambda x: x.var(-1, keepdim=True),
    lambda x: x.amax(-1, keepdim=True),
    lambda x: x.amin(-1).unsqueeze(-1),
]


def random_function(seed):
    """Takes two tensors by element, one by row, one by column, a single value, a mask and an index."""

    def function(x, y, by_row, by_column, single, mask, index):
        rng = random.Random(seed)
        elements = [x, y + by_column, torch.where(mask, x, y)]
        values = [*elements, by_row[..., None], single]
        for _ in range(7):
            latest = elements[-1]
            kind = rng.choice(["unary", "binary", "binary", "row", "row", "gather"])
            if kind == "unary":
                new = rng.choice(UNARY)(values[-1])
            elif kind == "binary":
                new = rng.choice(BINARY)(rng.choice(elements[-2:]), rng.choice(values[-4:]))
            elif kind == "row":
                new = rng.choice(ALONG_ROWS)(latest + y)  # with y, no two elements tie
            else:
                new = latest.gather(-1, index[..., None])
            values.append(new)
            elements.append(new if new.shape == x.shape else latest * new.tanh() + x)
        return elements[-1], (elements[-2] * y).mean(-1) + by_row

    return function


def arguments(backend, rows, columns, dtype):
    floats = [backend.randn(*shape, dtype=dtype) for shape in [(*rows, columns)] * 2 + [rows, (columns,)]]
    single = backend.randn(1, dtype=dtype)[0]
    mask = backend.randn(rows[-1], columns) > 0
    return *floats, single, mask, torch.randint(columns, rows, device=backend.device)


SHAPES = [((2, 3), 300), ((37,), 9), ((3,), 5000), ((2, 2), 2), ((2,), 20000)]


@pytest.mark.parametrize("seed", range(15))
@exhaustive_except(dict(backend="cpu", seed=[1, 2]), dict(backend="sm_80", seed=0))
def test_in_float64_a_program_is_its_function(backend, seed):
    """Here rounding hides nothing."""
    function = random_function(seed)
    given = arguments(backend, *SHAPES[seed % len(SHAPES)], torch.float64)
    for ours, theirs in zip(evaluate(fuse_rows(function), given), evaluate(function, given), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-12 * max(theirs.abs().max().item(), 1))


@pytest.mark.parametrize("seed", range(15))
@exhaustive_except(backend="cpu", seed=1)
def test_in_float64_a_program_has_its_functions_tangents(backend, seed):
    function = random_function(seed)
    given = arguments(backend, *SHAPES[seed % len(SHAPES)], torch.float64)
    for ours, theirs in zip(*(with_tangents(f, given) for f in (fuse_rows(function), function)), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-12 * max(theirs.abs().max().item(), 1))


@pytest.mark.parametrize("seed", range(15, 30))
@exhaustive_except(dict(backend="cpu", seed=15))
def test_a_program_is_as_accurate_as_promised(backend, seed):
    dtype = [torch.float32, torch.bfloat16, torch.float16][seed % 3]
    given = arguments(backend, *SHAPES[seed % len(SHAPES)], dtype)
    assert_fuses(random_function(seed), *given, judge=assert_as_promised)
