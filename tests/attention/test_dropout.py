"""test_options.py checks results and gradients under dropout; this checks who is dropped."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from attention import flash_attn_func
from tests.attention.problems import inputs
from tests.support import assert_accurate, assert_values, on

X = torch.zeros(4, 256, 4, 8)


def survivors(dropout_p):
    return flash_attn_func(X, X, X, dropout_p, return_attn_probs=True)[2] > 0


@pytest.mark.parametrize("dropout_p", [0.001, 0.1, 0.5, 0.9])
def test_the_rate(dropout_p):
    kept = survivors(dropout_p).double()
    assert abs(1 - kept.mean() - dropout_p) < 4 * (dropout_p * (1 - dropout_p) / kept.numel()) ** 0.5


def test_neighbours_and_successive_calls_are_uncorrelated():
    signs, later = (survivors(0.5).double() * 2 - 1 for _ in range(2))
    shifted = [signs.roll(shift, axis) for axis in range(4) for shift in (1, 3)]
    corners = signs.roll(1, 2) * signs.roll(1, 3) * signs.roll((1, 1), (2, 3))
    for other in [later, signs.mT, signs.transpose(0, 1), signs.roll((1, -1), (0, 1)), corners, *shifted]:
        differing = ~torch.eye(256, dtype=torch.bool) & ~torch.eye(4, dtype=torch.bool)[..., None, None]
        products = (signs * other)[differing]
        assert abs(products.mean()) < 6 / len(products) ** 0.5


def test_it_follows_manual_seed():
    first, again, other = (torch.manual_seed(seed) and survivors(0.5) for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_without_dropout_the_generator_is_left_alone():
    state = torch.get_rng_state()
    assert flash_attn_func(X, X, X, return_attn_probs=True)[2].numel() == 0
    assert torch.equal(torch.get_rng_state(), state)


@on("cpu", "sm_80")
def test_the_returned_probabilities_are_signed_and_give_the_output(backend):
    q, k, v = inputs(backend, 70, 140, 32)
    out, _, signed = flash_attn_func(q, k, v, 0.25, return_attn_probs=True)
    scores = torch.einsum("bqhd,bkhd->bhqk", q.double(), k.double()) * 32**-0.5
    exact, plain = scores.softmax(-1), scores.to(q.dtype).softmax(-1)
    assert_accurate(signed.abs(), exact, plain)
    outs = [torch.einsum("bhqk,bkhd->bqhd", p * (signed > 0) / 0.75, v.to(p.dtype)) for p in (exact, plain)]
    assert_accurate(out, *outs)


def test_everything_can_be_dropped():
    assert_values(flash_attn_func(X, X, X + 1, 1.0), 0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_it(reentrant):
    x = torch.randn(2, 70, 2, 8, requires_grad=True)

    def gradient(wrap):
        torch.manual_seed(1)
        x.grad = None
        wrap(lambda x: flash_attn_func(x, x, x, 0.5), x).square().sum().backward()
        return x.grad

    expected = gradient(lambda function, x: function(x))
    assert torch.equal(gradient(lambda *call: checkpoint(*call, use_reentrant=reentrant)), expected)
