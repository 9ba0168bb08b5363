"""Every operation that a mod may use, and its derivative, against PyTorch's."""

import random

import pytest
import torch
import torch.nn.functional as F

from attention import flash_attn_func
from attention.mods import program
from attention.mods.tracing import trace
from fused_softmax.formulas import rewrites, steps
from tests.support import ONE_GPU, exhaustive_except, on, quick

TABLE = torch.tensor([[3, -1, 4], [1, -5, 9]])

# Formulas of a float x and an integer n. Together they use every primitive and every rewrite.
FORMULAS = [
    *(
        lambda x, n, f=f: f(x)
        for f in (torch.exp, torch.expm1, torch.tanh, torch.sigmoid, torch.erf, torch.abs)
    ),
    *(lambda x, n, f=f: f(x / 3) for f in (torch.sin, torch.cos, torch.tan, torch.sinh, torch.cosh)),
    *(lambda x, n, f=f: f(x * x + 1) for f in (torch.log, torch.log2, torch.log10, torch.log1p, torch.rsqrt)),
    *(lambda x, n, f=f: f(x) * x for f in (torch.floor, torch.ceil, torch.round, torch.trunc, torch.sign)),
    *(lambda x, n, f=f: f(x) for f in (F.relu, F.leaky_relu, F.hardtanh, F.silu, F.softplus, F.logsigmoid)),
    lambda x, n: x.atan() + F.elu(x, 0.5) + torch.addcmul(x, x, x, value=2),
    lambda x, n: torch.fmax(x, 1 - x) - 2 * torch.fmin(x, -x) + x.detach().log().nan_to_num(3, neginf=-5),
    lambda x, n: F.gelu(x) - F.gelu(x / 2, approximate="tanh"),
    lambda x, n: x.clamp(-1, 2) + x.clamp_min(0) + x.clamp_max(n) + x.masked_fill(n > 2, 7),
    lambda x, n: torch.maximum(x, n) - 2 * torch.min(x, n.to(x.dtype)),
    lambda x, n: torch.logaddexp(x, n.to(x.dtype)) + torch.lerp(x, x * x, 0.25),
    lambda x, n: torch.xlogy(x * (n > 0), x * x + 1),
    lambda x, n: (1 - x) / (2 + x.square()) + 3 / (x - 9) + torch.add(x, n, alpha=2),
    lambda x, n: 2**x + (x.abs() + 1) ** 0.3 + x**3 + x * x.detach(),
    lambda x, n: (
        x % 0.75 + x.detach() // 0.75 + torch.fmod(x, -0.75) + torch.div(x, 0.75, rounding_mode="trunc")
    ),
    lambda x, n: (
        n // 3 + 2 * (n % -3) + 17 // (2 * n + 1) + 5 % (2 * n + 1) + n.div(-1, rounding_mode="trunc")
    ),
    lambda x, n: ((n << 2) ^ (n >> 1) | 3) & ~n,
    lambda x, n: (n * 2654435761 * 40503 + 2**40) % 101 + 2 ** n.abs() % 11,
    lambda x, n: (n * 50).to(torch.int8) / 9 + x.long() + x.bool() + ((n > 0) + (n > 1)),
    lambda x, n: torch.where((n >= 1) ^ (x <= 0) & ~(n != 2), x, 0.1234567891),
    lambda x, n: torch.logical_xor(torch.logical_and(n, x), torch.logical_or(n < 0, torch.logical_not(x))),
    lambda x, n: (x / x).isnan() + 2 * (1 / x.detach()).isinf() + 4 * ~(x / x > 0) + (x * 99).exp().isinf(),
    lambda x, n: (
        TABLE.to(n.device)[n % 2, n % 3 - 2] + TABLE.to(n.device)[..., 1:][1, n % 2] * n.new_ones(())
    ),
]


def by_head(formulas):
    """A score_mod in which head h computes formula h, so that one kernel tests many."""

    def mod(score, b, h, i, j):
        n = i % 17 - 8
        return sum(
            torch.where(h == number, formula(score, n), 0.0) for number, formula in enumerate(formulas)
        )

    return mod


@on("cpu", *ONE_GPU)
@pytest.mark.parametrize("part", range(2))
@exhaustive_except(backend="cpu")
def test_each_operation_and_its_derivative(backend, part):
    """With one key, the LSE is the modified score."""
    formulas = FORMULAS[part::2]
    xs = torch.arange(-12, 13).repeat_interleave(17) / 4  # ties and kinks too
    q = F.pad(
        backend.tensor(xs)[None, :, None, None].repeat(1, 1, len(formulas), 1), (0, 31)
    ).requires_grad_()
    k = F.pad(backend.tensor([[[[1]]]]), (0, 31))
    lse = flash_attn_func(q, k, k, softmax_scale=1, score_mod=by_head(formulas), return_lse=True)[1]
    # A GPU would round these to 16 bits, and its formulas are the same.
    slopes = torch.autograd.grad(lse.sum(), q)[0][0, :, :, 0].T if backend.is_cpu else None
    n = torch.arange(len(xs)) % 17 - 8
    for number, formula in enumerate(formulas):
        x = xs.clone().requires_grad_()
        expected = formula(x, n) + 0 * x
        close = {"rtol": 2e-6, "atol": 2e-6, "msg": lambda text, number=number: f"{number}: {text}"}
        torch.testing.assert_close(lse[0, number].cpu(), expected, **close)
        if slopes is not None:
            torch.testing.assert_close(slopes[number], torch.autograd.grad(expected.sum(), x)[0], **close)


@quick
def test_the_formulas_leave_nothing_out(monkeypatch):
    used = set()
    for name, rewrite in rewrites.REWRITES.items():
        monkeypatch.setitem(
            rewrites.REWRITES, name, lambda *a, n=name, f=rewrite, **k: used.add(n) or f(*a, **k)
        )
    used |= {
        step.op for step in program.decode(trace("score_mod", by_head(FORMULAS), torch.device("cpu"), []))
    }
    assert used >= {
        *rewrites.REWRITES,
        *steps.REAL,
        *steps.ARITHMETIC,
        *steps.BITWISE,
        *steps.COMPARISONS,
    }


@pytest.mark.parametrize("part", range(4))
@exhaustive_except(backend="cpu", part=0)
def test_each_operation_in_float64(backend, part):
    """A formula's float64 result is subtracted inside the mod, so what is left is its error."""
    formulas, xs = FORMULAS[part::4], torch.arange(-12, 13).repeat_interleave(17).double() / 4 + 1e-9
    n = torch.arange(len(xs)) % 17 - 8
    exact = torch.stack([formula(xs, n).double() for formula in formulas]).to(backend.device)
    in_double = [formula(xs, n).dtype == torch.float64 for formula in formulas]
    xs, mod = xs.to(backend.device), by_head(formulas)
    q, k = backend.randn(1, len(xs), len(formulas), 32), backend.randn(1, 1, 1, 32)
    lse = flash_attn_func(
        q, k, k, score_mod=lambda s, b, h, i, j: mod(xs[i], b, h, i, j) - exact[h, i], return_lse=True
    )[1]
    errors = (lse[0] / exact.abs().clamp_min(1)).abs().amax(1)
    assert errors[in_double].max() < 1e-13 and errors.max() < 2e-6, errors


def test_random_integer_formulas():
    rng = random.Random(0)
    operations = [torch.add, torch.sub, torch.mul, torch.maximum, torch.bitwise_xor, torch.bitwise_and]
    operations += [lambda a, b: a // (b | 1), lambda a, b: a % (b | 1), lambda a, b: (a < b) * b - a]

    def formula(depth):
        if depth == 0:
            factor, offset = rng.choice([1, -3, 70001, 2**31]), rng.choice([0, 5, -(2**31), 2**31 - 9])
            return lambda n: n * factor + offset
        operation, a, b = rng.choice(operations), formula(depth - 1), formula(depth - 1)
        return lambda n: operation(a(n), b(n))

    formulas = [lambda x, n, f=f: f(n) % 1009 for f in map(formula, [2] * 12)]
    q, k = torch.zeros(1, 17, len(formulas), 8), torch.zeros(1, 1, 1, 8)
    lse = flash_attn_func(q, k, k, score_mod=by_head(formulas), return_lse=True)[1]
    assert lse[0].tolist() == [f(None, torch.arange(-8, 9)).tolist() for f in formulas]
