"""A call that repeats an earlier one skips its checks, and must give what the long way gives."""

import gc
import random
import weakref

import pytest
import torch

from attention import flash_attn_with_kvcache
from attention.api import repeats
from tests.attention.problems import inputs, int32
from tests.support import on


def the_long_way(*arguments, **options):
    """A list is no key."""
    return flash_attn_with_kvcache(*arguments, **options | {"window_size": list(options["window_size"])})


def test_random_calls_agree_with_the_long_way(backend):
    rng = random.Random(0)
    for _ in range(200 if backend.is_cpu else 12):
        q, k, v = inputs(backend, rng.choice([1, 1, 3]), 40, heads=4, batch=2)
        v = k if rng.random() < 0.3 else v
        k = k.transpose(1, 2).contiguous().transpose(1, 2) if rng.random() < 0.3 else k
        options = {
            "cache_seqlens": rng.choice([7, 30, int32(backend, [rng.randrange(39), rng.randrange(39)])]),
            "window_size": rng.choice([(-1, -1), (5, 0)]),
            "softmax_scale": rng.choice([None, 0.5]),
            "return_lse": True,
        }
        new = backend.randn(2, 2, 1, 2, 64).unbind() if v is not k and rng.random() < 0.5 else ()
        copies = k.clone(), v.clone()
        expected = the_long_way(q, *copies, *new, **options)
        results = flash_attn_with_kvcache(q, k, v, *new, **options)
        assert all(map(torch.equal, (*results, k, v), (*expected, *copies)))
    assert repeats._remembered


@on("cpu")
def test_a_repeat_still_checks_values_and_refuses_a_gradient(backend):
    q, k, v = inputs(backend, 1, 9)
    flash_attn_with_kvcache(q, k, v, cache_seqlens=int32(backend, [9]))
    with pytest.raises(ValueError, match="cache_seqlens"):
        flash_attn_with_kvcache(q, k, v, cache_seqlens=int32(backend, [10]))
    out = flash_attn_with_kvcache(q.requires_grad_(), k, v, cache_seqlens=int32(backend, [9]))
    with pytest.raises(NotImplementedError, match="no backward"):
        out.sum().backward()


@on("cpu")
def test_an_option_that_is_a_tensor_is_read_every_time(backend):
    (q, k, v), causal = inputs(backend, 3, 9), torch.tensor(False)
    flash_attn_with_kvcache(q, k, v, causal=causal)
    out = flash_attn_with_kvcache(q, k, v, causal=causal.fill_(True))
    assert torch.equal(out, flash_attn_with_kvcache(q, k, v, causal=True))


@on("cpu")
def test_no_cache_is_kept_alive(backend):
    q, k, v = inputs(backend, 1, 11)
    flash_attn_with_kvcache(q, k, v, k[:, :1].clone(), v[:, :1].clone(), cache_seqlens=3)
    alive = [weakref.ref(x) for x in (q, k, v)]
    del q, k, v
    gc.collect()
    assert not any(each() is not None for each in alive)
