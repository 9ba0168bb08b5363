"""`learnable_sink` in the shape of the LSE gives each query a sink of its own."""

import random

import pytest
import torch

from attention import flash_attn_func, flash_attn_varlen_func, sparse_attention
from tests.attention.engine import Step
from tests.attention.problems import boundaries, check_with_gradients, inputs
from tests.attention.test_sparse import check, random_indices
from tests.support import assert_as_promised, exhaustive, exhaustive_except, quick


def sinks_for(backend, q):
    """They take much of the weight, and are a transposed view, as a projection of the tokens gives them."""
    return (backend.randn(*q.shape[:-1], dtype=torch.float32) * 2 + 3).mT


@pytest.mark.parametrize("packed", [False, True])
@exhaustive_except(backend=["cpu", "sm_90a"], packed=False)
def test_results_and_gradients_are_the_formulas(backend, packed):
    rng = random.Random(0)
    for causal in (False, True):
        queries, keys = rng.randint(130, 200), rng.randint(2, 120)  # if causal, the first queries see no key
        lengths = [(queries, keys), (queries // 2, 0)] if packed else None
        q, k, v = inputs(backend, queries, keys, heads=4, batch=2)
        sinks = sinks_for(backend, q)
        check_with_gradients(q, k, v, lengths, judge=assert_as_promised, causal=causal, learnable_sink=sinks)


@exhaustive
def test_a_step_of_an_engine_counts_each_sink_once(backend):
    step = Step(backend)
    sinks = sinks_for(backend, step.q)
    for call, num_splits in ((Step.varlen, 1), (Step.kvcache, 3)):
        results = call(step, causal=True, learnable_sink=sinks, num_splits=num_splits)
        step.check(results, judge=assert_as_promised, causal=True, learnable_sink=sinks)


@exhaustive
def test_sparse_attention(backend):
    q, k, v = inputs(backend, 4, 200, heads=32, batch=2)
    indices, sinks = random_indices(q, 200, 90), sinks_for(backend, q)
    indices[0, 1] = -1
    out = check(q, k, v, indices, judge=assert_as_promised, learnable_sink=sinks)["out"]
    packed = sparse_attention(
        *(x.flatten(0, 1) for x in (q, k, v, indices)),
        cu_seqlens_q=boundaries([4, 4], q.device),
        cu_seqlens_k=boundaries([200, 200], q.device),
        learnable_sink=sinks.transpose(0, 1).flatten(1),
    )
    assert torch.equal(packed, out.flatten(0, 1))


@quick
def test_with_no_keys_the_lse_is_the_sink():
    q, k, sinks = torch.randn(2, 5, 3, 8), torch.randn(2, 0, 3, 8), torch.randn(2, 3, 5, requires_grad=True)
    _, lse = flash_attn_func(q, k, k, learnable_sink=sinks, return_lse=True)
    assert torch.equal(lse, sinks)
    assert torch.equal(torch.autograd.grad(lse.sum(), sinks)[0], torch.ones_like(sinks))


@pytest.mark.parametrize("shape", [(), (3, 5), (1, 3, 5), (2, 5, 3), (2, 3, 1), (2, 3, 5, 1)], ids=str)
@quick
def test_another_shape_is_named(shape):
    x, edges = torch.ones(2, 5, 3, 8), boundaries([5, 5], "cpu")
    with pytest.raises(ValueError, match="learnable_sink must be"):
        flash_attn_func(x, x, x, learnable_sink=torch.ones(shape))
    with pytest.raises(ValueError, match="learnable_sink must be"):
        flash_attn_varlen_func(*[x.flatten(0, 1)] * 3, edges, edges, learnable_sink=torch.ones(shape))
