"""`attention_chunk`: a query sees only the chunk of keys that its diagonal is in."""

import random

import pytest
import torch

from attention import flash_attn_func
from fused_softmax.runtime.launching import binding
from tests.attention.engine import Step
from tests.attention.problems import check_with_gradients, inputs, scalars
from tests.support import NAN, assert_as_promised, assert_values, exhaustive, exhaustive_except


@pytest.mark.parametrize(
    ("queries", "causal", "means"),
    [
        (7, False, [1, 1, 1, 4, 4, 4, 6]),
        (7, True, [0, 0.5, 1, 3, 3.5, 4, 6]),
        (3, False, [4, 4, 6]),  # the chunks start at the first key, and the queries end at the last
        (9, False, [0, 0, 1, 1, 1, 4, 4, 4, 6]),  # the first two are before every chunk
    ],
)
def test_each_query_averages_its_chunk(backend, queries, causal, means):
    q, k, v = scalars(backend, [0] * queries), scalars(backend, [0] * 7), scalars(backend, range(7))
    assert_values(flash_attn_func(q, k, v, causal=causal, attention_chunk=3)[0, :, 0, 0], means)


@pytest.mark.parametrize("packed", [False, True])
@exhaustive_except(packed=False)
def test_results_and_gradients_are_the_formulas(backend, packed):
    rng = random.Random(0)
    for chunk in (2, 24, 64, 150, 10**9):
        queries, keys = rng.randint(2, 280), rng.randint(2, 280)
        options = {"causal": rng.random() < 0.5, "window_size": rng.choice([(-1, -1), (-1, -1), (40, 9)])}
        lengths = [(queries, keys), (queries // 2, keys // 2 + 1)] if packed else None
        q, k, v = inputs(backend, queries, keys, kv_heads=1, batch=2 if packed else 1)
        check_with_gradients(q, k, v, lengths, judge=assert_as_promised, attention_chunk=chunk, **options)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("sm_80", marks=exhaustive), "sm_90a"], indirect=True)
def test_an_engine_may_free_the_pages_before_the_chunk(backend):
    rng = random.Random(0)
    for call in (Step.varlen, Step.kvcache) * 2:
        chunk = rng.randint(40, 200)
        step = Step(backend, [(queries, queries + rng.randrange(600)) for queries in (1, 5, 70)])
        for number, (queries, keys) in enumerate(step.lengths):
            unseen = step.tokens[number][: (keys - queries) // chunk * chunk]
            step.write(number, 0, torch.full_like(unseen, NAN))
            step.table[number, : len(unseen) // step.page] = -1
        results = call(step, causal=True, attention_chunk=chunk, num_splits=rng.randrange(4))
        step.check(results, judge=assert_as_promised, causal=True, attention_chunk=chunk)


def test_a_new_chunk_compiles_nothing():
    x = torch.randn(1, 20, 2, 64)
    flash_attn_func(x, x, x, attention_chunk=4)
    loaded = binding.load.cache_info().misses
    flash_attn_func(x, x, x, attention_chunk=9)
    assert binding.load.cache_info().misses == loaded


def test_under_vmap_and_torch_compile():
    def attend(x, chunk):
        return flash_attn_func(x, x, x, attention_chunk=chunk)

    x = torch.randn(3, 1, 20, 2, 64)
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for chunk in (4, 9):
        expected = torch.stack([attend(each, chunk) for each in x])
        assert torch.equal(torch.func.vmap(attend, (0, None))(x, chunk), expected)
        assert torch.equal(compiled(x[0], chunk), expected[0])


@pytest.mark.parametrize(("chunk", "error"), [(-1, ValueError), (2**31, ValueError), (2.5, TypeError)])
def test_a_bad_chunk_is_named(chunk, error):
    x = torch.ones(1, 4, 1, 8)
    with pytest.raises(error, match="attention_chunk must be"):
        flash_attn_func(x, x, x, attention_chunk=chunk)
