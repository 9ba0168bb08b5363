"""Scores so large that one rounding of them is a large factor in a probability."""

import pytest
import torch

import fused_softmax
from attention import flash_attn_func, flash_attn_with_kvcache, scaled_dot_product_attention
from tests.attention.problems import inputs
from tests.support import ONE_GPU, assert_values, exhaustive_except, on

OPTIONS = {
    "plain": {},
    "negative": {"softmax_scale": -0.2},
    "identity": {"score_mod": lambda s, *_: s},
    "products": {"score_mod": lambda s, b, h, i, j: s * 0.3 + (i * 1.7) * (s / 7)},
    "softcap": {"softcap": 3e6},
    "alibi": {"alibi_slopes": torch.tensor([3333.3])},
    "bias": {"attn_mask": torch.randn(64, 1) * 1e6},
}


def check_one_key(backend, dtype, options):
    options = {name: x.to(backend.device) if torch.is_tensor(x) else x for name, x in options.items()}
    options = {"softmax_scale": 40**-0.5} | options  # a power of two would round nothing
    for size in (300, 3000):
        q, k, v = inputs(backend, 64, 1, heads=1, kv_heads=1, dtype=dtype)
        flash_attn_func(q * size, k * size, v.requires_grad_(), **options).sum().backward()
        assert_values(v.grad, 64)


@pytest.mark.parametrize("name", OPTIONS)
@exhaustive_except(
    dict(backend="cpu", name=["plain", "negative", "products"]), dict(backend="sm_90a", name="identity")
)
def test_the_backward_finds_the_forwards_scores(backend, name):
    check_one_key(backend, None, OPTIONS[name])


@on(*ONE_GPU)
def test_so_it_does_in_float32_on_a_gpu(backend):
    check_one_key(backend, torch.float32, {})


def test_splits_are_merged_by_their_counts(backend):
    v = backend.tensor(torch.linspace(0, 1, 4200))[None, None, :, None].expand(1, 1, -1, 64)
    mask = backend.tensor([torch.finfo(v.dtype).min]).expand(4200)
    mean = v.double().mean().item()
    out = scaled_dot_product_attention(v[:, :, :1] * 0, v, v, mask)
    torch.testing.assert_close(out, torch.full_like(out, mean))
    ones, v = torch.ones_like(v).transpose(1, 2), v.transpose(1, 2)
    out = flash_attn_with_kvcache(ones[:, :1] * 2**14, ones * 2**14, v, num_splits=5)
    torch.testing.assert_close(out, torch.full_like(out, mean))


@on("cpu", *ONE_GPU)
@exhaustive_except(backend="cpu")
def test_so_are_the_parts_of_a_wide_row(backend):
    x = backend.tensor([[-1e30]], torch.float32).expand(1, 600_000).contiguous().requires_grad_()
    assert_values(fused_softmax.softmax(x), 1 / 600_000)
    loss = fused_softmax.cross_entropy(x, backend.tensor([0], torch.int64))
    assert_values(loss, torch.tensor(600_000.0).log())
    assert_values(torch.autograd.grad(loss, x)[0][:, 1:], 1 / 600_000)


@exhaustive_except(backend="cpu")
def test_a_sink_as_large_as_the_scores_gets_its_share_of_the_gradient(backend):
    x = backend.tensor(torch.full((1, 3, 1, 64), 2.0**12))
    sink = backend.tensor([2.0**27], torch.float32).requires_grad_()
    flash_attn_func(x, x, x, learnable_sink=sink, return_lse=True)[1].sum().backward()
    assert_values(sink.grad, 3 / 4)
