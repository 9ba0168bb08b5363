"""How the CPU divides its work, and what that costs in memory and imports."""

import random

import pytest
import torch

from attention import flash_attn_with_kvcache, reference
from attention.plan import cpu
from benchmarks import scaling
from fused_softmax.runtime.targets import native_cpu
from tests.attention.problems import check_with_gradients, inputs, planner
from tests.support import SIMD_LEVELS, assert_accurate, on, usually


@on(*SIMD_LEVELS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@usually("avx512_bf16|float32-avx2")
def test_a_decode_task_that_takes_several_key_heads(backend, dtype):
    rng, heads_per_task = random.Random(0), set()
    for _ in range(30):
        kv_heads, group, queries = (
            rng.choice([1, 2, 6, 8]),
            rng.choice([1, 3, 4, 7]),
            rng.choice([1, 1, 2, 5]),
        )
        keys, dim = rng.randrange(5, 600), rng.choice([7, 40, 64, 131])
        q, k, v = inputs(backend, queries, keys, dim, kv_heads * group, kv_heads, 2, dtype)
        exact, plain = (
            reference.attention(q, k, v, causal=True, dtype=to)[0] for to in (torch.float64, dtype)
        )
        assert_accurate(flash_attn_with_kvcache(q, k, v, causal=True), exact, plain)
        planned = planner(native_cpu(), q.shape, k.shape, dtype)
        heads_per_task.add(planned.decode_grid(planned.spec("decode"), 0)[0])
    assert len(heads_per_task) > 3


@on("cpu")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"window_size": (70, 9), "learnable_sink": torch.ones(2)}]
)
@usually("options0|options1-torch.float32")
def test_a_backward_that_takes_the_keys_in_chunks(backend, monkeypatch, dtype, options):
    monkeypatch.setattr(cpu, "_splits_to_balance", lambda tasks, threads: 3)
    monkeypatch.setattr(cpu, "_FEWEST_AT_ONCE", 56)
    assert cpu.keys_at_once(333, 3) == 56
    mask = {"attn_mask": backend.randn(1, 1, 1, 333, dtype=dtype)} if not options else {}
    check_with_gradients(*inputs(backend, 300, 333, 40, kv_heads=1, dtype=dtype), **options, **mask)


@pytest.mark.parametrize("threads", [2, 16])
@usually("16")
def test_64k_tokens_need_under_twice_their_tensors(threads):
    """A window saves time, and no memory."""
    assert 0.9 < scaling.growth(65536, left=64, threads=threads)[1] < 2


def test_a_warm_start_imports_no_compiler():
    assert not {"tilelang", "tvm", "torch._dynamo", "transformers"} & set(scaling.start_up()[1])
