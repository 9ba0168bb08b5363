"""score_mod and mask_mod, inside the flash-attn functions."""

import math

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from attention import flash_attn_func, flash_attn_varlen_func, flex_attention
from fused_softmax.formulas.steps import MAX_STEPS
from fused_softmax.runtime.launching import binding
from tests.attention.problems import check_with_gradients, inputs, scalars
from tests.support import (
    INF,
    NAN,
    ONE_GPU,
    Backend,
    assert_values,
    exhaustive,
    exhaustive_except,
    on,
    quick,
    quick_for,
)

CPU = Backend("cpu")


@exhaustive_except(backend=["cpu", "sm_80"])
@quick_for(backend="cpu")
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
        indices, divisors = (backend.tensor(each, torch.int64) for each in ([0, index, -2], [divisor]))
        return flash_attn_func(q, k, k, score_mod=lambda s, b, h, i, j: s + table[indices[i] // divisors])

    assert_values(attend(1), 2)
    for arguments in [(2,), (-3,), (2**32,), (-(2**63), -1), (0, 0)]:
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
@quick
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        flash_attn_func(*inputs(CPU, 2, 2), **options)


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

    with pytest.raises(NotImplementedError, match=f"over {MAX_STEPS} operations"):
        flash_attn_func(*inputs(CPU, 2, 2), score_mod=mod)


def test_changing_a_captured_tensor_before_backward_is_an_error():
    (q, k, v), bias = inputs(CPU, 20, 30), torch.randn(20, 30)
    out = flash_attn_func(q.requires_grad_(), k, v, score_mod=lambda s, b, h, i, j: s + bias[i, j])
    bias += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("function", ["dense", "packed", "flex"])
@exhaustive_except(function="dense")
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
