"""Keys and values that no query of a call sees have no effect, even if they are NaN."""

import random

import pytest
import torch

from attention import flash_attn_with_kvcache, scaled_dot_product_attention
from tests.attention.engine import CACHES, Step
from tests.attention.problems import dense, inputs, int32, packed, random_gradients, with_gradients
from tests.support import NAN, assert_as_promised, exhaustive_except


def first_seen(queries, keys, left):
    return max(keys - queries - left, 0)


def free_behind_the_window(step, left, rng):
    """Does what an engine may: the tokens behind the window become NaN, and their pages point anywhere."""
    for number, (queries, keys) in enumerate(step.lengths):
        behind = step.tokens[number][: first_seen(queries, keys, left)]
        step.write(number, 0, torch.full(behind.shape, NAN, device=behind.device).to(behind.dtype))
        for page in range(len(behind) // step.page):
            step.table[number, page] = rng.choice([-1, 0, len(step.pool) - 1, 2**31 - 1])


def assert_same_results(actual, expected):
    for name, result in actual.items():
        assert torch.equal(result, expected[name]), name


@pytest.mark.parametrize("queries", [1, 5, 40])
@pytest.mark.parametrize("paged", [False, True])
@exhaustive_except(dict(backend="cpu"), dict(paged=True, queries=[1, 5]))
def test_a_cache_may_hold_nan_behind_the_window(backend, queries, paged):
    q, k, v = inputs(backend, queries, 208)
    options = {"cache_seqlens": int32(backend, [200]), "window_size": (70, 0)}
    caches = (k.view(13, 16, 2, 64), v.view(13, 16, 2, 64)) if paged else (k, v)
    table = int32(backend, [range(13)]) if paged else None
    expected = flash_attn_with_kvcache(q, *caches, block_table=table, **options)
    behind = first_seen(queries, 200, left=70)
    k[:, :behind], v[:, :behind] = NAN, NAN
    if paged:
        table[:, : behind // 16] = 0
    assert torch.equal(flash_attn_with_kvcache(q, *caches, block_table=table, **options), expected)


@pytest.mark.parametrize("cache", CACHES)
@exhaustive_except(cache=["plain", "odd pages"])
def test_an_engine_may_free_the_pages_behind_the_window(backend, cache):
    rng = random.Random(0)
    for _ in range(4):
        lengths = [(queries, queries + rng.randrange(400)) for queries in (1, rng.randint(2, 9), 70)]
        step, left = Step(backend, lengths, **CACHES[cache]), rng.randrange(200)
        free_behind_the_window(step, left, rng)
        results = step.varlen(window_size=(left, 0), num_splits=rng.randrange(4))
        step.check(results, judge=assert_as_promised, window_size=(left, 0))


@pytest.mark.parametrize("layout", ["dense", "packed", "float32"])
@exhaustive_except(layout=["dense", "packed"])
def test_nan_behind_the_window_changes_no_gradient(backend, layout):
    rng = random.Random(0)
    for _ in range(4):
        queries, keys = rng.choice([1, 30, 140]), rng.randint(200, 400)
        options = {"window_size": (rng.randrange(60), rng.choice([0, 9])), "deterministic": True}
        q, k, v = inputs(backend, queries, keys, dtype=torch.float32 if layout == "float32" else None)
        attend = packed([(queries, keys)]) if layout == "packed" else dense
        upstream = random_gradients(q, v)
        expected = with_gradients(attend, (q, k, v), options, *upstream)
        behind = first_seen(queries, keys, options["window_size"][0])
        k[:, :behind], v[:, :behind] = NAN, NAN
        assert_same_results(with_gradients(attend, (q, k, v), options, *upstream), expected)


@pytest.mark.parametrize(("queries", "keys"), [(3, 50), (70, 100), (130, 300)])
def test_nan_after_a_top_left_diagonal_changes_nothing(backend, queries, keys):
    """As in the prefill of a static cache."""

    def results():
        leaves = [x.transpose(1, 2).requires_grad_() for x in (q, k, v)]
        out = scaled_dot_product_attention(*leaves, is_causal=True)
        gradients = torch.autograd.grad(out, leaves, leaves[0].detach())
        return dict(zip(("out", "dq", "dk", "dv"), (out, *gradients), strict=True))

    q, k, v = inputs(backend, queries, keys)
    expected = results()
    k[:, queries:], v[:, queries:] = NAN, NAN
    assert_same_results(results(), expected)
