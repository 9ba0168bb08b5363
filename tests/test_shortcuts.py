"""A shortcut gives what the general way gives, and takes no call that it does not wholly understand."""

import inspect
import random
from unittest import mock

import pytest
import torch

from attention import flash_attn_func, flash_attn_with_kvcache, scaled_dot_product_attention
from fused_softmax import log_softmax, softmax
from fused_softmax.runtime.pytorch import dispatch
from tests.support import on

Q = torch.randn(2, 1, 4, 64)
K, V = torch.randn(2, 2, 9, 4, 64)
CALLS = {
    softmax: (K,),
    log_softmax: (K,),
    flash_attn_func: (Q, K, V),
    flash_attn_with_kvcache: (Q, K, V),
    scaled_dot_product_attention: tuple(x.transpose(1, 2) for x in (Q, K, V)),
}
each_function = pytest.mark.parametrize("function", CALLS, ids=lambda function: function.__name__)
# flash_attn_with_kvcache reads these only for packed queries or an append.
UNUSED = ("cu_seqlens_k_new", "max_seqlen_q", "rotary_interleaved")


def by_shortcut(function, *arguments, **options):
    with mock.patch.object(dispatch, "_plan_key", side_effect=AssertionError("it went the general way")):
        return function(*arguments, **options)


def generally(function, *arguments, **options):
    with torch.profiler.profile():
        return function(*arguments, **options)


def refuse_all_plans():
    dispatch.plans.update(
        dict.fromkeys(dispatch.plans, lambda *_: pytest.fail("it ran an earlier call's plan"))
    )


@each_function
@on("cpu")
def test_a_plain_call_has_a_shortcut(backend, function):
    first = function(*CALLS[function])
    again = by_shortcut(function, *CALLS[function])
    assert torch.equal(first, again) and again.is_contiguous() and again.data_ptr() != first.data_ptr()
    assert torch.equal(again, generally(function, *CALLS[function]))


@each_function
def test_a_shortcut_ignores_no_argument(function):
    function(*CALLS[function])
    refuse_all_plans()
    for name in list(inspect.signature(function).parameters)[len(CALLS[function]) :]:
        if name not in UNUSED:
            with pytest.raises(Exception):  # noqa: B017 (any but `pytest.fail`'s)
                function(*CALLS[function], **{name: Unusable()})


class Unusable:
    def __bool__(self):
        raise LookupError


@each_function
@pytest.mark.parametrize("place", range(3))
def test_a_shortcut_takes_no_tensor_that_needs_more(function, place):
    arguments = list(CALLS[function])
    expected = function(*arguments)
    place %= len(arguments)
    x = arguments[place]

    def given(tensor):
        return function(*arguments[:place], tensor, *arguments[place + 1 :])

    assert torch.equal(given(torch._neg_view(-x)), expected)
    assert given(x.clone().requires_grad_()).requires_grad
    freed = x.clone()
    freed.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        given(freed)
    with pytest.raises(TypeError):
        given(x.int())


@pytest.mark.parametrize("function", [flash_attn_func, scaled_dot_product_attention])
def test_dropout_draws_one_seed_for_a_call(function):
    outs = []
    for _ in range(2):
        torch.manual_seed(0)
        outs.append(function(*CALLS[function], dropout_p=0.5))
    assert torch.equal(*outs) and not torch.equal(outs[0], function(*CALLS[function], dropout_p=0.5))


@on("cpu")
def test_random_steps_agree_with_the_general_way(backend):
    rng = random.Random(0)
    for _ in range(200):
        batch, keys = rng.choice([1, 3]), rng.randint(5, 8)
        q = backend.randn(batch, 2, 4, 64)[:, :1] if rng.random() < 0.5 else backend.randn(batch, 1, 4, 64)
        k, v = (backend.randn(batch, 8, 2, dim)[:, :keys] for dim in (64, rng.choice([32, 64])))
        lengths = torch.randint(keys + 1, (batch, 2), dtype=torch.int32)
        wide = torch.rand(batch, 4, 1, 2 * keys) > 0.3
        mask = wide[..., :keys]
        options = {
            "cache_seqlens": rng.choice([None, rng.randint(0, keys), lengths[:, 1], lengths[:, 0].clone()]),
            "attn_mask": rng.choice([None, mask, mask[:1, :1], mask[..., :1], wide[..., ::2]]),
            "softmax_scale": rng.choice([None, 0.5]),
            "window_size": rng.choice([(-1, -1), [2, 0]]),
        }
        expected, _ = flash_attn_with_kvcache(q, k, v, **options, return_lse=True)
        assert torch.equal(flash_attn_with_kvcache(q, k, v, **options), expected)
        assert torch.equal(by_shortcut(flash_attn_with_kvcache, q, k, v, **options), expected)


def test_sdpa_still_broadcasts_a_step():
    query, key, value = CALLS[scaled_dot_product_attention]
    for arguments in [(query[:1], key, value), (query, key[:1], value), (query[:, :1], key, value)] * 2:
        expected = torch.nn.functional.scaled_dot_product_attention(*arguments)
        torch.testing.assert_close(scaled_dot_product_attention(*arguments), expected)
