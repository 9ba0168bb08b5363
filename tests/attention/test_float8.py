"""KV caches of 8-bit floats."""

import pytest
import torch

from attention import flash_attn_func, flash_attn_with_kvcache
from attention.problem import FLOAT8
from fused_softmax.runtime.targets import SIMD_LEVELS
from tests.attention.engine import MIXED, Step
from tests.support import BACKENDS, GPUS, assert_values, exhaustive, exhaustive_except, on

for_both_formats = pytest.mark.parametrize("float8", FLOAT8, ids=["e4m3", "e5m2"])


def descales(backend, names="kv"):
    return {f"{name}_descale": torch.rand(len(MIXED), 2, device=backend.device) + 0.5 for name in names}


@for_both_formats
@exhaustive_except(backend=["cpu", "sm_90a"], float8=torch.float8_e4m3fn)
def test_a_mixed_step(backend, float8):
    step = Step(backend, dtype=torch.bfloat16, cache=float8)
    options = descales(backend) | {"causal": True}
    step.check(step.varlen(**options), **options)


@exhaustive
@on(*BACKENDS, "sm_86")
@pytest.mark.parametrize(
    ("dims", "dtype"),
    [
        ((128, 128), torch.float16),
        ((256, 256), torch.bfloat16),
        ((192, 128), torch.bfloat16),
        ((24, 40), torch.float32),
        ((96, 96), torch.bfloat16),
    ],
    ids=str,
)
def test_head_dimensions_and_dtypes(backend, dims, dtype):
    step = Step(backend, dims=dims, page=5, dtype=dtype, cache=FLOAT8[0])
    options = descales(backend, "qkv") | {"causal": True, "softcap": 5.0}
    step.check(step.kvcache(**options), **options)


@on(*SIMD_LEVELS, *GPUS)
@for_both_formats
@exhaustive_except(
    dict(backend=["amx", "avx512_bf16", "neon_bf16", "sm_90a"]),
    dict(backend="sm_80", float8=torch.float8_e4m3fn),
)
def test_every_code_is_read_exactly(backend, float8):
    """With one key, the result is its value."""
    v = torch.arange(256, device=backend.device).to(torch.uint8).view(float8).view(4, 1, 1, 64)
    q, k = backend.randn(4, 1, 1, 64, dtype=torch.bfloat16), torch.zeros_like(v)
    out = flash_attn_with_kvcache(q, k, v)
    torch.testing.assert_close(out, v.bfloat16(), rtol=0, atol=0, equal_nan=True)


@on("cpu", "sm_90a", *GPUS[2:])
@for_both_formats
def test_an_append_rounds_to_the_nearest_and_saturates(backend, float8):
    every = (
        torch.arange(-(2**15), 2**15, device=backend.device).short().view(torch.bfloat16).view(2, 256, 2, 64)
    )
    factors = backend.tensor([[1, 0.25], [3, 1e-3]], torch.float32)
    k, v = torch.zeros(2, *every.shape, device=backend.device).to(float8)
    q = backend.randn(2, 0, 2, 64, dtype=torch.bfloat16)  # no queries, so no attention kernel
    flash_attn_with_kvcache(q, k, v, every, every, cache_seqlens=0, v_descale=factors)
    largest = torch.finfo(float8).max
    for cache, expected in ((k, every.float()), (v, every / factors[:, None, :, None])):
        expected = expected.clamp(-largest, largest).to(float8)
        torch.testing.assert_close(cache.float(), expected.float(), rtol=0, atol=0, equal_nan=True)


@on("cpu")
def test_8_bit_queries_and_tokens_are_taken_as_they_are(backend):
    step, options = Step(backend, dtype=torch.bfloat16, cache=FLOAT8[0]), descales(backend, "qkv")
    step.q = step.q.to(FLOAT8[0]).bfloat16()
    results = step.kvcache(q=step.q.to(FLOAT8[0]), **step.withheld([140, 1, 1, 5, 0, 33, 0]), **options)
    assert results[0].dtype == torch.bfloat16
    step.check(results, **options)


@on("cpu")
def test_an_append_rotates_before_it_rounds(backend):
    q, k = backend.randn(2, 1, 5, 1, 64)
    angles, caches = (
        torch.randn(9, 32),
        [torch.zeros(2, 1, 9, 1, 64).to(dtype) for dtype in (q.dtype, FLOAT8[0])],
    )
    for cache in caches:
        flash_attn_with_kvcache(q[:, :0], *cache, k, k, angles.cos(), angles.sin(), cache_seqlens=2)
    assert torch.equal(caches[1].float(), caches[0].to(FLOAT8[0]).float())


@on("cpu")
def test_a_descale_of_zero_gives_equal_weights(backend):
    q, (k, v) = backend.randn(1, 1, 1, 64), torch.randn(2, 1, 2, 1, 64).to(FLOAT8[0])
    out = flash_attn_with_kvcache(q, k, v, k_descale=torch.zeros(1, 1))
    assert_values(out, v.double().mean(1, keepdim=True))


def test_what_8_bits_cannot_do_is_refused():
    q, (e4m3, e5m2) = torch.ones(1, 1, 1, 16), (torch.ones(1, 4, 1, 16).to(dtype) for dtype in FLOAT8)
    with pytest.raises(TypeError, match=r"v_cache is torch.float8_e5m2 but k_cache is torch.float8_e4m3fn"):
        flash_attn_with_kvcache(q, e4m3, e5m2)
    with pytest.raises(TypeError, match=r"k is torch.float8_e5m2: convert k and v to q's"):
        flash_attn_with_kvcache(q, e4m3, e4m3, e5m2, e5m2, cache_seqlens=0)
    with pytest.raises(TypeError, match="rotating would round it again"):
        flash_attn_with_kvcache(q, e4m3, e4m3, e4m3, e4m3, *torch.ones(2, 4, 8), cache_seqlens=0)
    with pytest.raises(TypeError, match=r"k is torch.float8_e4m3fn: use one of"):
        flash_attn_func(q, e4m3, e4m3)
    with pytest.raises(NotImplementedError, match="has no backward"):
        flash_attn_with_kvcache(q.requires_grad_(), e4m3, e4m3, k_descale=torch.ones(1, 1)).sum().backward()
