"""One plan serves a KV cache as it grows, and gives what a fresh plan would, whatever came before."""

import random
from collections import deque
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from attention import flash_attn_func, flash_attn_with_kvcache, reference, scaled_dot_product_attention
from fused_softmax.runtime.launching import background, binding
from fused_softmax.runtime.pytorch import dispatch
from fused_softmax.runtime.targets import Gpu, cpu_stand_in, native_cpu
from tests.attention.problems import counted_plans, inputs, int32
from tests.support import NAN, Sweep, afresh, on, quick

TARGETS = {"cpu": native_cpu, "sm_80": partial(Gpu.named, "sm_80"), "sm_90a": partial(Gpu.named, "sm_90a")}


def by_head(q, k, v, **options):
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    return scaled_dot_product_attention(*heads_first, enable_gqa=True, **options).transpose(1, 2)


def padding(k):
    return (torch.arange(k.shape[1], device=k.device) >= k.shape[1] // 2).repeat(len(k), 1, 1, 1)


def all_but_one(k):
    return torch.full((len(k),), max(k.shape[1] - 1, 0), dtype=torch.int32, device=k.device)


STEPS = {
    "flash_attn_func": lambda q, k, v: flash_attn_func(q, k, v, causal=True),
    "with the LSE": lambda q, k, v: flash_attn_func(q, k, v, window_size=(5, 0), return_lse=True)[0],
    "sdpa": by_head,
    "sdpa with padding": lambda q, k, v: by_head(q, k, v, attn_mask=padding(k)),
    "with the LSE and padding": lambda q, k, v: flash_attn_func(
        q, k, v, attn_mask=padding(k), return_lse=True
    )[0],
    "kvcache": flash_attn_with_kvcache,
    "kvcache with lengths": lambda q, k, v: flash_attn_with_kvcache(q, k, v, cache_seqlens=all_but_one(k)),
    "kvcache with an integer": lambda q, k, v: flash_attn_with_kvcache(q, k, v, cache_seqlens=k.shape[1]),
}


def offset_by_one(x):
    return x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)


# Each returns its argument's values, laid out as some cache has them.
LAYOUTS = {
    "concatenated": lambda x: x.contiguous(),
    "concatenated by head": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "sliced": lambda x: F.pad(x, (0, 0, 0, 0, 0, 5000 - x.shape[1]), value=NAN)[:, : x.shape[1]],
    "with unaligned rows": lambda x: F.pad(x, (0, 1), value=NAN)[..., :-1],
    "with an unaligned start": offset_by_one,
    "with strided rows": lambda x: x.mT.contiguous().mT,
}


@contextmanager
def noting_launches(monkeypatch, target):
    """Gives a list of each launch's kernel and arguments. Nothing is compiled or run."""
    noted = []

    def described(value):
        return (value.dtype, value.shape, value.stride()) if isinstance(value, torch.Tensor) else repr(value)

    def kernel(spec, arguments):
        bound = {name: described(value) for name, value in arguments.items()}
        return lambda tensors: noted.append((spec, bound))

    monkeypatch.setattr(background, "start", lambda *_: None)
    monkeypatch.setattr(binding, "load", lambda _, spec: partial(kernel, spec))
    token = cpu_stand_in.set(TARGETS[target]())
    try:
        yield noted
    finally:
        cpu_stand_in.reset(token)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("layout", ["concatenated", "concatenated by head", "sliced"])
@on("cpu")
def test_a_generation_validates_and_plans_once(backend, monkeypatch, step, layout):
    monkeypatch.setattr(dispatch, "_MAX_BRIEF_KEYS", 4)
    monkeypatch.setattr(dispatch, "_brief_keys", deque())
    q, k, v = inputs(backend, 1, 128, heads=4, batch=2)
    with counted_plans() as count:
        for keys in range(65, 129):
            STEPS[step](q, LAYOUTS[layout](k[:, :keys]), LAYOUTS[layout](v[:, :keys]))
    assert count() == (1, 1) and len(dispatch.plans) <= 2 + 4


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("queries", [1, 4])
@pytest.mark.parametrize("target", TARGETS)
@quick
def test_a_plan_lasts_until_the_length_doubles(monkeypatch, target, queries, step):
    q, k = torch.empty(1, queries, 4, 64).bfloat16(), torch.empty(1, 1024, 2, 64).bfloat16()
    with noting_launches(monkeypatch, target), counted_plans() as count:
        for keys in range(65, 1025, 23):
            STEPS[step](q, k[:, :keys], k[:, :keys])
    assert count()[1] == len([128, 256, 512, 1024])


@pytest.mark.parametrize("context", [torch.profiler.profile, partial(torch.autocast, "cpu")])
@on("cpu")
def test_a_call_that_is_validated_every_time_still_plans_once(backend, context):
    q, k, v = inputs(backend, 1, 32)
    with counted_plans() as count, context():
        outs = [flash_attn_func(q, k[:, :keys], v[:, :keys]) for keys in (17, 32, 20)]
        assert count() == (3, 1)
        assert torch.equal(outs[2], afresh(flash_attn_func, q, k[:, :20], v[:, :20]))


@on("cpu")
def test_an_append_at_an_integer_length_validates_and_plans_once(backend):
    q, k, v = inputs(backend, 1, 9)
    append = partial(flash_attn_with_kvcache, q, k, v, q, q)
    append(cache_seqlens=0)
    with counted_plans() as count:
        for length in range(1, 9):
            append(cache_seqlens=length)
    assert count() == (0, 0) and torch.equal(k, q.expand_as(k))


@pytest.mark.parametrize("target", TARGETS)
@quick
def test_random_steps_launch_what_fresh_plans_do(monkeypatch, target):
    rng = random.Random(0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 12)
    steps = [*STEPS.values(), partial(by_head, is_causal=True)]
    with noting_launches(monkeypatch, target) as noted:
        for _ in range(40):
            step, queries, dim = rng.choice(steps), rng.choice([1, 1, 3]), rng.choice([12, 64])
            longest = rng.choice([2, 16, 4096])
            q = torch.empty(2, queries, 8, dim).bfloat16()
            for _ in range(6):
                k = torch.empty(2, rng.randint(longest // 2 - 1, longest + 1), 2, dim, dtype=q.dtype)
                k, v = (rng.choice([*LAYOUTS.values(), lambda x: x[:1].expand_as(x)])(k) for _ in range(2))
                step(q, k, v)
                launched = noted.copy()
                noted.clear()
                afresh(step, q, k, v)
                assert launched == noted and (noted or not k.shape[1])
                noted.clear()


def test_random_steps_give_the_bits_of_fresh_plans(backend):
    rng, judge = random.Random(0), Sweep()
    lengths = [1, 2, 5, 8, 9, 16, 1030, 1500, 2048, 2049] if backend.is_cpu else [260, 300, 512]
    names = ["flash_attn_func", "sdpa", "kvcache", "kvcache with an integer"]
    for _ in range(150 if backend.is_cpu else 8):
        q, k, v = inputs(backend, 1, rng.choice(lengths), heads=16, kv_heads=1)
        k, v = (rng.choice(list(LAYOUTS.values()))(x) if rng.random() < 0.4 else x for x in (k, v))
        step = STEPS[rng.choice(names)]
        out = step(q, k, v)
        assert torch.equal(out, afresh(step, q, k, v))
        judge(out, *(reference.attention(q, k, v, dtype=to)[0] for to in (torch.float64, q.dtype)))
    judge.check()


@pytest.mark.parametrize("queries", [1, 3, 20])  # the last go to the forward kernel, which skips masked tiles
@pytest.mark.parametrize(
    "options", [{"is_causal": True}, {"attn_mask": padding}], ids=["top left", "padding"]
)
@on("cpu")
def test_masks_follow_the_length(backend, queries, options):
    q, k, v = inputs(backend, queries, 256, batch=2)
    for keys in (130, 256, 200, 129):
        cache = k[:, :keys], v[:, :keys]
        given = {name: value(cache[0]) if callable(value) else value for name, value in options.items()}
        expected = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, *cache)), **given)
        torch.testing.assert_close(by_head(q, *cache, **given), expected.transpose(1, 2))


@pytest.mark.parametrize("context", [nullcontext, torch.profiler.profile])
@pytest.mark.parametrize("target", TARGETS)
@quick
def test_a_bad_step_is_refused_after_a_good_one(monkeypatch, target, context):
    q, k = torch.empty(1, 1, 2, 64).bfloat16(), torch.empty(1, 16, 2, 64).bfloat16()
    short = k[:, :12]
    with noting_launches(monkeypatch, target), context():
        for step in STEPS.values():
            step(q, k, k)
            with pytest.raises(ValueError, match="shape"):
                step(q, k, short)
        flash_attn_func(q, k, k, attn_mask=padding(k))
        with pytest.raises(ValueError, match="must broadcast"):
            flash_attn_func(q, k, k, attn_mask=padding(short))
        with pytest.raises(ValueError, match="cache_seqlens is 13 and 0"):
            flash_attn_with_kvcache(q, short, short, cache_seqlens=13)
        flash_attn_with_kvcache(q, k, k.clone(), q, q, cache_seqlens=15)
        with pytest.raises(ValueError, match="cache_seqlens is 16 and 1"):
            flash_attn_with_kvcache(q, k, k.clone(), q, q, cache_seqlens=16)


@pytest.mark.parametrize("return_lse", [False, True])
@pytest.mark.parametrize(("planned", "given"), [(16, 9), (9, 16)])
@on("cpu")
def test_cache_seqlens_are_checked_against_the_calls_own_cache(backend, planned, given, return_lse):
    q, k, v = inputs(backend, 1, 16)

    def step(keys, length):
        lengths = int32(backend, [length])
        flash_attn_with_kvcache(q, k[:, :keys], v[:, :keys], cache_seqlens=lengths, return_lse=return_lse)

    step(planned, planned)
    step(given, given)
    for length in (given + 1, -1):
        with pytest.raises(ValueError, match=f"cache_seqlens must hold values from 0 to {given} "):
            step(given, length)
