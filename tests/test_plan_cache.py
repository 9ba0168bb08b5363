"""A call with an earlier one's metadata skips validation and planning, and must give the same results."""

import gc
import itertools
import random
import weakref

import pytest
import torch

from attention import flash_attn_func, flash_attn_with_kvcache, ops, scaled_dot_product_attention
from attention.api import checks
from attention.kernels.cpu.specs import CpuMerge
from attention.kernels.gpu.specs import CudaMerge
from fused_softmax import cross_entropy, emulate, reduce, softmax
from fused_softmax.runtime.launching import binding
from fused_softmax.runtime.pytorch import dispatch
from fused_softmax.runtime.targets import target_of
from tests.attention.problems import inputs, int32
from tests.support import afresh, on, quick


def awkward(rng, x):
    """The same values and shape, but perhaps other strides, or another alignment."""
    if rng.random() < 0.3:
        return x.transpose(0, -2).contiguous().transpose(0, -2)
    return x.new_zeros(x.numel() + 1)[1:].view_as(x).copy_(x) if rng.random() < 0.3 else x


def test_random_attention_calls_agree_with_first_calls(backend):
    rng = random.Random(0)
    for _ in range(300 if backend.is_cpu else 12):
        q, k, v = (awkward(rng, x) for x in inputs(backend, rng.choice([1, 1, 3]), 40, heads=4, batch=2))
        v = k if rng.random() < 0.3 else v
        options = {"window_size": rng.choice([(-1, -1), (5, 0)]), "softmax_scale": rng.choice([None, 0.5])}
        if backend.is_cpu:
            assert torch.equal(
                flash_attn_func(q, k, v, **options), afresh(flash_attn_func, q, k, v, **options)
            )
        lengths = rng.choice([7, 30, int32(backend, [rng.randrange(39), rng.randrange(39)])])
        options |= {"cache_seqlens": lengths, "return_lse": True}
        new = backend.randn(2, 2, 1, 2, 64).unbind() if v is not k and rng.random() < 0.5 else ()
        copies = k.clone(), v.clone()
        expected = afresh(flash_attn_with_kvcache, q, *copies, *new, **options)
        results = flash_attn_with_kvcache(q, k, v, *new, **options)
        assert all(map(torch.equal, (*results, k, v), (*expected, *copies)))


def test_random_row_calls_agree_with_first_calls():
    rng = random.Random(0)
    for _ in range(300):
        x, dim = awkward(rng, torch.randn(rng.choice([(6, 6), (6, 40)]))), rng.choice([0, 1])
        function, arguments, options = rng.choice(
            [
                (softmax, (dim,), {"scale": rng.choice([1.0, 2]), "mask": rng.choice([None, x > 0])}),
                (reduce, (rng.choice(["sum", "max"]), dim), {"keepdim": rng.random() < 0.5}),
                (cross_entropy, (torch.randint(6, (6,)),), {"reduction": rng.choice(["mean", "none"])}),
            ]
        )
        assert torch.equal(function(x, *arguments, **options), afresh(function, x, *arguments, **options))


@on("cpu")
def test_a_repeat_neither_validates_nor_plans(backend, monkeypatch):
    (q, k, v), lengths = inputs(backend, 1, 9), int32(backend, [5])
    calls = [
        lambda: flash_attn_func(q, k, v, causal=True),
        lambda: flash_attn_with_kvcache(q, k, v, k[:, :1], v[:, :1], cache_seqlens=lengths),
        lambda: scaled_dot_product_attention(k, k, v),
    ]
    for call in calls:
        call()
    monkeypatch.setattr(checks, "check_heads", None)
    monkeypatch.setattr("attention.plan.backend_for", None)
    for call in calls:
        call()
    with pytest.raises(TypeError, match="not callable"):
        flash_attn_func(q, k, v)


@on("cpu")
@quick
def test_training_validates_and_plans_once_too(backend, monkeypatch):
    q = backend.randn(1, 9, 2, 64).requires_grad_()
    first = torch.autograd.grad(flash_attn_func(q, q, q), q, q)
    monkeypatch.setattr(checks, "check_heads", None)
    monkeypatch.setattr("attention.plan.backend_for", None)
    assert torch.equal(*first, *torch.autograd.grad(flash_attn_func(q, q, q), q, q))


def test_a_repeat_follows_which_tensors_need_a_gradient():
    x, bias = torch.randn(2, 3, 9)
    for needs in itertools.product([False, True], repeat=4):  # each pattern comes twice
        leaves = [each.clone().requires_grad_(need) for each, need in zip((x, bias), needs[2:], strict=True)]
        with torch.set_grad_enabled(needs[1]):
            results = softmax(leaves[0], bias=leaves[1]), (leaves[0] + leaves[1]).softmax(-1)
        assert results[0].requires_grad == results[1].requires_grad
        if results[1].requires_grad:
            wanted = [each for each in leaves if each.requires_grad]
            torch.testing.assert_close(*(torch.autograd.grad(result, wanted, x) for result in results))


@on("cpu")
def test_a_repeat_still_checks_values_and_refuses_a_gradient(backend):
    q, k, v = inputs(backend, 1, 9)
    flash_attn_with_kvcache(q, k, v, cache_seqlens=int32(backend, [9]))
    with pytest.raises(ValueError, match="cache_seqlens"):
        flash_attn_with_kvcache(q, k, v, cache_seqlens=int32(backend, [10]))
    out = flash_attn_with_kvcache(q.requires_grad_(), k, v, cache_seqlens=int32(backend, [9]))
    with pytest.raises(NotImplementedError, match="no backward"):
        out.sum().backward()


@pytest.mark.parametrize("bad", [{"dim": True}, {"dim": 1.0}, {"causal": 0}, {"scale": True}])
def test_an_option_of_the_wrong_type_is_refused_after_an_equal_one(bad):
    x = torch.ones(2, 3)
    softmax(x, dim=1)
    with pytest.raises(TypeError, match=next(iter(bad))):
        softmax(x, **{"dim": 1} | bad)


@on("cpu")
def test_what_can_change_is_read_every_time(backend):
    (q, k, v), causal, window, factors = inputs(backend, 3, 9), torch.tensor(False), [-1, -1], [2.0]
    options = [{"causal": causal}, {"window_size": window}, {"score_mod": lambda s, *_: s * factors[0]}]
    before = [flash_attn_func(q, k, v, **each) for each in options]
    causal.fill_(True)
    window[0], factors[0] = 2, 3.0
    for each, earlier in zip(options, before, strict=True):
        assert not torch.equal(flash_attn_func(q, k, v, **each), earlier)


@on("cpu")
def test_dropout_draws_again(backend):
    q, k, v = inputs(backend, 9, 9)
    assert not torch.equal(*(flash_attn_func(q, k, v, 0.5) for _ in range(2)))


def test_the_emulator_does_not_get_the_cpus_plan(launches):
    x = torch.ones(2, 8)
    softmax(x)
    with emulate("sm_80"):
        softmax(x)
    assert [type(spec).__name__ for spec, _ in launches] == ["CpuRows", "CudaRows"]


@on("cpu")
def test_no_tensor_is_kept_alive(backend):
    q, k, v = inputs(backend, 1, 11)
    table = backend.randn(22, 11)
    flash_attn_with_kvcache(q, k, v, k[:, :1].clone(), v[:, :1].clone(), cache_seqlens=3)
    flash_attn_func(k.repeat(1, 2, 1, 1), k, v, score_mod=lambda s, b, h, i, j, table=table: s + table[i, j])
    flash_attn_func(q.requires_grad_(), k, v).sum().backward()
    flash_attn_with_kvcache(q, k, v)
    softmax(k)
    alive = [weakref.ref(x) for x in (q, k, v, table)]
    del q, k, v, table
    gc.collect()
    assert dispatch.plans and not any(each() is not None for each in alive)


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(dispatch, "_MAX_PLANS", 8)
    for length in range(1, 30):
        assert reduce(torch.ones(length), "sum") == length and len(dispatch.plans) <= 8


def test_an_argument_that_is_not_declared_is_an_error(backend):
    outs, lses = backend.randn(2, 1, 1, 1, 8), backend.randn(2, 1, 1, 1, dtype=torch.float32)
    with pytest.raises(TypeError, match=r"\['scale'\] are not declared"):
        ops.merge(outs=outs, lses=lses, scale=2.0)

    dtype = str(backend.dtype).removeprefix("torch.")
    spec, more = (CpuMerge(dtype, dtype), {"threads": 1}) if backend.is_cpu else (CudaMerge(dtype, dtype), {})
    arguments = {"outs": outs, "lses": lses, "out": outs[0].clone(), "batch": 1, "query_workers": 1, **more}
    with pytest.raises(TypeError, match=r"\['LSE'\] are not declared, and \['lse'\] are missing"):
        binding.bind(target_of(outs.device), spec)(arguments | {"LSE": lses[0].clone()})


def test_a_negated_view_does_not_get_the_plain_tensors_plan():
    x = torch.randn(3, 9)
    assert torch.equal(reduce(x, "max"), x.amax(-1))
    assert torch.equal(reduce(torch._neg_view(x), "max"), -x.amin(-1))


def test_a_dispatched_call_is_planned_for_its_own_alignment(gpu):
    memory = gpu.randn(4 * 256 + 1, dtype=torch.float32)
    with torch.profiler.profile():
        for x in (memory[:-1].view(4, 256), memory[1:].view(4, 256)):
            torch.testing.assert_close(softmax(x), x.softmax(-1))


def test_expanded_keys_and_values(backend, launches):
    q, k, v = inputs(backend, 70, 1, kv_heads=1)
    k, v = (x.expand(1, 70, 2, 64) for x in (k, v))
    assert torch.equal(flash_attn_func(q, k, v), flash_attn_func(q, k.contiguous(), v.contiguous()))
    assert backend.is_cpu or not any(0 in tensors["k"].stride() for _, tensors in launches)  # TMA takes none
