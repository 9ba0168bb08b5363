import random

import pytest
import torch

import attention
from attention import flash_attn_func, flash_attn_varlen_func
from tests.attention.problems import boundaries, check_with_gradients, inputs, int32, packed
from tests.support import INF, NAN, assert_values, exhaustive_except, on, quick_for, surrounded_by_nan


@quick_for(backend="cpu")
def test_random_lengths(backend):
    rng = random.Random(0)
    for _ in range(4):
        lengths = [[rng.choice([0, 1, 64, 128, rng.randrange(200)]) for _ in "qk"] for _ in range(5)]
        q, k, v = inputs(backend, 200, 200, heads=2, kv_heads=1, batch=6)
        check_with_gradients(q, k, v, [*lengths, (20, 30)], causal=rng.random() < 0.5)


@exhaustive_except(backend=["cpu", "sm_80"])
def test_keys_without_queries_have_no_gradient(backend):
    q, k, v = (x[0].requires_grad_() for x in inputs(backend, 2, 5))
    out = flash_attn_varlen_func(q, k, v, int32(backend, [0, 0, 2]), int32(backend, [0, 3, 5]), 2, 3)
    out.square().sum().backward()
    assert torch.equal(out, flash_attn_func(q[None], k[None, 3:], v[None, 3:])[0])
    for grad in (k.grad, v.grad):
        assert_values(grad[:3], 0)
        assert grad[3:].all()


def test_a_sequence_does_not_see_its_neighbours_nan(backend):
    q, k, v = inputs(backend, 70, 70, batch=3)
    expected = packed([(70, 50)])(q[1:2], k[1:2], v[1:2])[0]
    q[::2], k[::2], v[::2] = NAN, NAN, NAN
    out = packed([(9, 33), (70, 50), (70, 70)])(*(x.requires_grad_() for x in (q, k, v)))[0]
    out[1].sum().backward()
    assert torch.equal(out[1:2], expected)
    assert all(x.grad[1].isfinite().all() for x in (q, k, v))


def test_tokens_outside_every_sequence_get_zeros(backend):
    x, edges = backend.randn(12, 2, 64), int32(backend, [2, 9])
    x[:2], x[9:] = NAN, NAN
    out, lse = flash_attn_varlen_func(x.requires_grad_(), x, x, edges, edges, 7, 7, return_lse=True)
    out.sum().backward()
    for result, value in [(out, 0), (x.grad, 0), (lse.T, -INF)]:
        assert_values(torch.cat([result[:2], result[9:]]), value)
        assert result[2:9].isfinite().all()


@pytest.mark.parametrize("value_dim", [32, 96])
@exhaustive_except(backend="sm_80", value_dim=32)
def test_padding_gets_zeros_where_values_have_another_head_dimension(backend, value_dim):
    x, v = backend.randn(12, 2, 64), backend.randn(12, 2, value_dim).requires_grad_()
    edges = int32(backend, [2, 9])
    flash_attn_varlen_func(x, x, v, edges, edges, 7, 7).sum().backward()
    assert_values(torch.cat([v.grad[:2], v.grad[9:]]), 0)
    assert (v.grad[2:9] > 0).all()


@exhaustive_except(backend=["cpu", "sm_80"])
def test_80000_sequences(backend):
    one = backend.randn(16, 1, 64).requires_grad_()
    x, edges = one.detach().repeat(80_000, 1, 1).requires_grad_(), boundaries([16] * 80_000, backend.device)
    with backend.sampling(sms=80_000):
        out = flash_attn_varlen_func(x, x, x, edges, edges, 16, 16)
        (grad,) = torch.autograd.grad(out, x, x.detach())
    expected = flash_attn_varlen_func(one, one, one, edges[:2], edges[:2], 16, 16)
    assert torch.equal(grad[-16:], torch.autograd.grad(expected, one, one.detach())[0])
    assert torch.equal(out[:16], expected)


@on("sm_80", "sm_90a")
@pytest.mark.parametrize("edges", [[0, 90, 40], [-5, 20, 999], [2**31 - 1, -(2**31), 60]], ids=str)
def test_a_gpu_gives_nan_for_boundaries_that_make_no_sense(backend, edges):
    x = surrounded_by_nan(backend.randn(100, 1, 64)).requires_grad_()
    out = flash_attn_varlen_func(x, x, x, int32(backend, edges), int32(backend, edges[::-1]), 1, 10**6)
    out.sum().backward()
    assert out.isnan().all() and x.grad.isnan().all()


@exhaustive_except(backend=["cpu", "sm_80"])
def test_paged_keys(backend):
    lengths = [(70, 100), (3, 0), (20, 47)]
    q, k, v = inputs(backend, 70, 105, batch=3)
    expected = packed(lengths)(q, k, v, causal=True)[0]
    for b, (_, keys) in enumerate(lengths):
        k[b, keys:], v[b, keys:] = NAN, NAN
    table = torch.randperm(45, device=backend.device).int()
    pools = [x.view(45, 7, 2, 64)[table.argsort()] for x in (k, v)]
    tokens, wanted = (
        torch.cat([row[:n] for row, (n, _) in zip(x, lengths, strict=True)]) for x in (q, expected)
    )
    edges = [boundaries(side, backend.device) for side in zip(*lengths, strict=True)]
    out = flash_attn_varlen_func(
        tokens.requires_grad_(), *pools, *edges, 70, 100, causal=True, block_table=table.view(3, 15)
    )
    assert torch.equal(out, wanted)
    with pytest.raises(NotImplementedError, match="block_table has no backward"):
        out.sum().backward()


def in_each_form(qkv, *options):
    """The outputs for q, k and v apart, all stacked, and with k and v stacked."""
    q, k, v = qkv.unbind(-3)
    varlen = qkv.dim() == 4
    edges, name = boundaries([20, 20], "cpu"), "flash_attn_varlen" if varlen else "flash_attn"
    one, both = ((edges, 20), (edges, edges, 20, 20)) if varlen else ((), ())
    return [
        getattr(attention, f"{name}_func")(q, k, v, *both, *options),
        getattr(attention, f"{name}_qkvpacked_func")(qkv, *one, *options),
        getattr(attention, f"{name}_kvpacked_func")(q, qkv[..., 1:, :, :], *both, *options),
    ]


@pytest.mark.parametrize("tokens", [(2, 20), (40,)], ids=["dense", "varlen"])
def test_the_packed_forms_are_the_plain_one(tokens):
    qkv = torch.randn(*tokens, 3, 2, 8)
    outs = in_each_form(qkv, 0.0, 0.5, True, (3, 0), 4.0, torch.rand(2), True)
    trained = in_each_form(qkv.requires_grad_(), 0.0, 0.5, True, (3, 0))
    grads = [torch.autograd.grad(out.square().sum(), qkv, retain_graph=True)[0] for out in trained]
    assert all(torch.equal(x, results[0]) for results in (outs, grads) for x in results)
