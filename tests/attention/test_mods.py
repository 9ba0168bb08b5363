"""score_mod and mask_mod, inside the flash-attn functions."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask

from attention import flash_attn_func, flash_attn_varlen_func, flex_attention
from attention.mods import program, rewrites
from attention.mods.tracing import trace
from fused_softmax.runtime.launching import binding
from tests.attention.problems import check_with_gradients, inputs, scalars
from tests.support import INF, NAN, ONE_GPU, Backend, assert_values, exhaustive, exhaustive_except, on

CPU = Backend("cpu")


@exhaustive_except(backend=["cpu", "sm_80"])
def test_mods_with_captured_tensors(backend):
    slopes, relative = backend.randn(4, dtype=torch.float32) / 20, backend.randn(4, 400, dtype=torch.bfloat16)
    documents = torch.arange(170, device=backend.device) // backend.tensor([[50], [99]], torch.int64)
    check_with_gradients(
        *inputs(backend, 150, 170, heads=4, batch=2),
        score_mod=lambda s, b, h, i, j: 5 * torch.tanh(s / 5) + slopes[h] * (j - i) + relative[h, i - j],
        mask_mod=lambda b, h, i, j: (documents[b, i] == documents[b, j]) | ((i - j) % 7 == 0),
    )


@on("cpu", *ONE_GPU)
@exhaustive_except(backend="cpu")
def test_mods_compose_with_every_option_on_packed_sequences(backend):
    q, k, v = inputs(backend, 70, 90, heads=4, batch=2)
    options = {"causal": True, "window_size": (50, 0), "softcap": 4.0}
    options |= {"score_mod": lambda s, b, h, i, j: s * s.abs() / (1 + b) - (j - i).abs() / 9}
    options |= {"mask_mod": lambda b, h, i, j: (i + j + h) % 3 > 0}
    sink = backend.randn(4, dtype=torch.float32)
    check_with_gradients(q, k, v, [(70, 90), (33, 20)], learnable_sink=sink, **options)


@exhaustive
def test_mods_compose_with_dropout_and_biases():
    q, k, v = inputs(CPU, 70, 90)
    options = {"score_mod": lambda s, b, h, i, j: s.sin(), "mask_mod": lambda b, h, i, j: i % 9 != j % 4}
    options |= {"dropout_p": 0.3, "attn_mask": torch.randn(70, 90), "alibi_slopes": torch.rand(2) / 9}
    torch.manual_seed(0)
    survivors = flash_attn_func(q, k, v, return_attn_probs=True, **options)[2] > 0
    check_with_gradients(q, k, v, survivors=survivors, **options)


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
@pytest.mark.parametrize("part", range(4))
@exhaustive_except(backend="cpu")
def test_each_operation_and_its_derivative(backend, part):
    """With one key, the LSE is the modified score."""
    formulas = FORMULAS[part::4]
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
        *program.REAL,
        *program.ARITHMETIC,
        *program.BITWISE,
        *program.COMPARISONS,
    }


def test_a_changed_closure_is_seen_and_new_values_compile_nothing():
    q, k, v = inputs(CPU, 20, 30)
    bias = torch.randn(20, 30)

    def attend():
        return flash_attn_func(q, k, v, score_mod=lambda s, b, h, i, j: s + bias[i, j])

    attend()
    kernels = binding.load.cache_info().currsize
    bias.mul_(2)
    results = [(attend(), bias)]
    bias = torch.randn(99, 50).T
    results.append((attend(), bias[:20, :30]))
    assert binding.load.cache_info().currsize == kernels
    for out, values in results:
        torch.testing.assert_close(out, flash_attn_func(q, k, v, attn_mask=values))


def test_indexing_in_steps_and_through_slices():
    (q, k, v), bias = inputs(CPU, 20, 30), torch.randn(30, 2, 21)
    out = flash_attn_func(q, k, v, score_mod=lambda s, b, h, i, j: s + bias[:, h][..., 1:][j][i])
    torch.testing.assert_close(out, flash_attn_func(q, k, v, attn_mask=bias.permute(1, 2, 0)[:, 1:]))


def test_in_place_operators_and_scalar_tensors():
    weight, prefix = torch.tensor(0.5), torch.tensor([3])

    def score_mod(score, b, h, i, j):
        score *= weight * 3
        score += j < prefix
        return score

    check_with_gradients(*inputs(CPU, 20, 30), score_mod=score_mod)


def test_what_is_masked_may_be_nan_or_out_of_range():
    q, k, v = inputs(CPU, 70, 70)
    table = torch.rand(35)

    def careless(s, b, h, i, j):
        return s * (i - j + 1).sqrt() + table[i - j]

    def careful(s, b, h, i, j):
        return s * (i - j + 1).clamp_min(0).sqrt() + table[(i - j).clamp(0, 34)]

    results = []
    for mod in (careless, careful):
        out = flash_attn_func(q.requires_grad_(), k.requires_grad_(), v, window_size=(34, 0), score_mod=mod)
        results.append((out, *torch.autograd.grad(out.sum(), (q, k))))
    torch.testing.assert_close(*results)


@on("cpu", *ONE_GPU)
def test_an_index_out_of_range_raises_on_the_cpu_and_is_nan_on_a_gpu(backend):
    q, k = scalars(backend, [0, 0, 0]), scalars(backend, [1, 3])
    table = backend.tensor([0, 0], torch.float32)

    def attend(index, divisor=1):
        indices, divisors = (backend.tensor(each, torch.int64) for each in ([0, index, -2], divisor))
        return flash_attn_func(q, k, k, score_mod=lambda s, b, h, i, j: s + table[indices[i] // divisors])

    assert_values(attend(1), 2)
    for arguments in [(2,), (-3,), (2**32,), (-(2**63), -1), (0, [0])]:
        if backend.is_cpu:
            with pytest.raises(IndexError, match="outside a captured tensor"):
                attend(*arguments)
        else:
            assert attend(*arguments)[0, 1].isnan().all()
    table[1] = NAN
    assert_values(attend(1)[0, :, 0, 0], [2, NAN, 2])


def test_a_mod_can_empty_a_row():
    q, k = scalars(CPU, [0, 0]).requires_grad_(), scalars(CPU, [1, 3])
    out, lse = flash_attn_func(
        q, k, k, score_mod=lambda s, b, h, i, j: torch.where(i > 0, s, -INF), return_lse=True
    )
    assert_values(out[0, :, 0, 0], [0, 2])
    assert_values(lse[0, 0], [-INF, math.log(2)])
    assert_values(torch.autograd.grad(out.sum(), q)[0][0, 0], 0)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"score_mod": lambda s, b, h, i, j: s.lgamma()}, NotImplementedError, "the operation lgamma"),
        ({"score_mod": lambda s, b, h, i, j: s + torch.rand_like(s)}, NotImplementedError, "rand_like"),
        ({"score_mod": lambda s, b, h, i, j: s + TABLE[i].sum()}, NotImplementedError, "the operation sum"),
        ({"score_mod": lambda s, b, h, i, j: s + TABLE[i]}, NotImplementedError, r"shape \(3,\)"),
        ({"score_mod": lambda s, b, h, i, j: s if i > j else -s}, NotImplementedError, "use torch.where"),
        ({"score_mod": lambda s, b, h, i, j: s + math.exp(h)}, NotImplementedError, "Python number"),
        ({"score_mod": lambda s, b, h, i, j: s + TABLE[i / 2, 0]}, NotImplementedError, "no integer"),
        ({"score_mod": lambda s, b, h, i, j: TABLE[0, 0].add_(i)}, NotImplementedError, "into a tensor"),
        ({"score_mod": lambda s, b, h, i, j: None}, TypeError, "score_mod must return a number"),
        ({"mask_mod": lambda b, h, i, j: i - j}, TypeError, "mask_mod must return a boolean"),
        ({"mask_mod": "causal"}, TypeError, "mask_mod must be a function"),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        flash_attn_func(*inputs(CPU, 2, 2), **options)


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


@exhaustive_except(backend="cpu")
def test_times_in_float64_are_not_rounded(backend):
    times = 1.7e9 + backend.tensor(torch.rand(70) * 200, torch.float64)
    check_with_gradients(
        *inputs(backend, 70, 70), mask_mod=lambda b, h, i, j: (times[i] - times[j]).abs() <= 30
    )


def test_a_mod_that_would_compile_for_minutes_is_refused():
    def mod(score, *_):
        for _ in range(5000):
            score = score.sin()
        return score

    with pytest.raises(NotImplementedError, match=f"over {program.MAX_STEPS} operations"):
        flash_attn_func(*inputs(CPU, 2, 2), score_mod=mod)


def test_changing_a_captured_tensor_before_backward_is_an_error():
    (q, k, v), bias = inputs(CPU, 20, 30), torch.randn(20, 30)
    out = flash_attn_func(q.requires_grad_(), k, v, score_mod=lambda s, b, h, i, j: s + bias[i, j])
    bias += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("function", ["dense", "packed", "flex"])
def test_under_torch_compile(function):
    def attend(q, bias):
        mod = {"score_mod": lambda s, b, h, i, j: s + bias[i, j]}
        if function == "flex":
            return flex_attention(*[q.transpose(1, 2)] * 3, **mod, block_mask=blocks).sin()
        if function == "packed":
            return flash_attn_varlen_func(q[0], q[0], q[0], cu_seqlens, cu_seqlens, 20, 20, **mod).sin()
        return flash_attn_func(q, q, q, **mod).sin()

    cu_seqlens = torch.tensor([0, 20], dtype=torch.int32)
    blocks = create_block_mask(lambda b, h, i, j: i >= j, None, None, 20, 20, "cpu")
    graph = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        q, bias = torch.randn(1, 20, 2, 64, requires_grad=True), torch.randn(20, 20)
        torch.testing.assert_close(*(torch.autograd.grad(f(q, bias).sum(), q) for f in (graph, attend)))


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
