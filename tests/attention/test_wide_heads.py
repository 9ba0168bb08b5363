"""Heads of more than 256 elements, and latent attention, whose values are part of its keys."""

import pytest
import torch

from attention import flash_attn_func
from attention.problem import FLOAT8
from tests.attention.engine import Step
from tests.attention.problems import check_with_gradients, inputs
from tests.support import BACKENDS, assert_as_promised, exhaustive, exhaustive_except, on

LATENT = dict(lengths=[(1, 1100), (2, 70), (0, 5), (35, 99)], heads=(5, 1), dims=(576, 512), latent=True)


@on(*BACKENDS, "sm_86")
@pytest.mark.parametrize("dims", [(512, 512), (264, 300), (576, 512), (320, 64), (40, 384)], ids=str)
@exhaustive_except(dict(backend="cpu"), dict(backend="sm_90a", dims=(512, 512)))
def test_forward_and_backward(backend, dims):
    q, k, _ = inputs(backend, 70, 100, dims[0], kv_heads=1)
    check_with_gradients(q, k, backend.randn(1, 100, 1, dims[1]), causal=True)


@exhaustive
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_packed_with_options(backend, dtype):
    q, k, v = inputs(backend, 70, 100, 512, batch=2, dtype=dtype)
    options = dict(softcap=9.0, window_size=(50, 3), attn_mask=backend.randn(1, 2, 70, 100, dtype=dtype))
    check_with_gradients(q, k, v, [(70, 100), (3, 41)], judge=assert_as_promised, **options)


@on(*BACKENDS, "sm_86")
@pytest.mark.parametrize("kind", ["latent", "apart", "float8", "float8 apart", "narrower"])
@exhaustive_except(backend=["cpu", "sm_90a"], kind="latent")
def test_latent_attention(backend, launches, kind):
    changes = {"latent": "apart" not in kind, "cache": FLOAT8[0] if "float8" in kind else None}
    changes |= {"dims": (288, 256)} if kind == "narrower" else {}
    step = Step(backend, **LATENT | changes, page=64)
    step.check(step.varlen(causal=True), causal=True)
    loads_once = {spec.variant.latent for spec, _ in launches if hasattr(spec, "variant")}
    assert loads_once == {changes["latent"] and not backend.is_cpu}


@on("cpu")
def test_flash_attention_3s_form_of_latent_attention(backend):
    step = Step(backend, **LATENT)
    new = step.withheld([1, 2, 0, 35])
    apart = dict(
        q=step.q[..., 512:], qv=step.q[..., :512], k_cache=step.pool[..., 512:], k=new["k"][..., 512:]
    )
    step.check(step.kvcache(**new | apart, causal=True), causal=True)
    with pytest.raises(ValueError, match=r"with qv, v_cache and k_cache must be pool\[..., :dim\]"):
        step.kvcache(**new | apart | {"k_cache": step.pool.clone()[..., 512:]})


@on("sm_86")
def test_a_gpu_with_too_little_shared_memory_says_so(backend):
    q, k, v = inputs(backend, 70, 70, 576, dtype=torch.float32)
    with pytest.raises(
        RuntimeError, match=r"sm_86 has too little shared memory .* float32 heads of 576: use"
    ):
        flash_attn_func(q, k, v[..., :512].clone())
