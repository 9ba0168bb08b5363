"""How the CPU divides its work, and what that costs in memory and imports."""

import random
from functools import partial

import pytest
import torch

from attention import flash_attn_func, flash_attn_with_kvcache, reference
from attention.kernels.cpu.specs import Blocking, CpuForward
from attention.plan.cpu import blocking, gradients
from benchmarks import scaling
from fused_softmax import softmax
from fused_softmax.runtime.launching import background, binding
from fused_softmax.runtime.pytorch.dispatch import plans
from fused_softmax.runtime.targets import native_cpu
from tests.attention.problems import check_with_gradients, inputs, planned_decode, workload
from tests.support import SIMD_LEVELS, assert_accurate, assert_as_promised, exhaustive_except, on, quick


@on(*SIMD_LEVELS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@exhaustive_except(
    dict(backend=["amx", "avx512_bf16", "neon_bf16"], dtype=torch.bfloat16),
    dict(backend=["avx2", "neon"], dtype=torch.float32),
)
def test_a_decode_task_that_takes_several_key_heads(backend, dtype):
    rng, heads_per_task = random.Random(0), set()
    for _ in range(30):
        kv_heads, group, queries = (
            rng.choice([1, 2, 6, 8]),
            rng.choice([1, 3, 4, 7, 19]),
            rng.choice([1, 1, 2, 5]),
        )
        keys, dim = rng.randrange(5, 600), rng.choice([7, 40, 64, 131])
        q, k, v = inputs(backend, queries, keys, dim, kv_heads * group, kv_heads, 2, dtype)
        exact, plain = (
            reference.attention(q, k, v, causal=True, dtype=to)[0] for to in (torch.float64, dtype)
        )
        assert_accurate(flash_attn_with_kvcache(q, k, v, causal=True), exact, plain)
        _, scalars = planned_decode(native_cpu(), q.shape, k.shape, dtype)
        heads_per_task.add(scalars["heads_per_task"])
    assert len(heads_per_task) > 3


@on("cpu")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"window_size": (70, 9), "learnable_sink": torch.ones(2)}]
)
@exhaustive_except(dict(options={"causal": True}), dict(options={}, dtype=torch.float32))
def test_a_backward_that_takes_the_keys_in_chunks(backend, monkeypatch, dtype, options):
    monkeypatch.setattr(gradients, "splits_to_balance", lambda tasks, threads: 3)
    monkeypatch.setattr(gradients, "_MIN_CHUNK_KEYS", 56)
    assert gradients.keys_per_chunk(333, 3) == 56
    mask = {"attn_mask": backend.randn(1, 1, 1, 333, dtype=dtype)} if not options else {}
    check_with_gradients(*inputs(backend, 300, 333, 40, kv_heads=1, dtype=dtype), **options, **mask)


@on(*SIMD_LEVELS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@exhaustive_except(
    dict(backend=["amx", "neon_bf16"], dtype=torch.bfloat16),
    dict(backend=["avx512_bf16", "neon"], dtype=torch.float32),
)
def test_any_blocking_gives_right_gradients_and_the_same_forward_bits(backend, monkeypatch, dtype):
    rng = random.Random(0)
    for _ in range(12):
        queries, keys, dim = rng.randrange(17, 400), rng.randrange(1, 500), rng.choice([7, 40, 64, 131])
        window = rng.choice([(-1, -1), (-1, 0), (rng.randrange(200), rng.randrange(50))])
        q, k, v = inputs(backend, queries, keys, dim, dtype=dtype)
        step, outs = rng.choice([96, 128, 256]), []
        monkeypatch.setattr(blocking, "_keys_per_step", lambda *_, step=step: step)
        for tiles in (1, rng.randint(2, 7)):
            monkeypatch.setattr(blocking, "_tiles_per_task", lambda *_, tiles=tiles: tiles)
            plans.clear()
            outs.append(flash_attn_func(q, k, v, window_size=window))
        assert torch.equal(*outs)
        check_with_gradients(q, k, v, window_size=window, judge=assert_as_promised)


@pytest.mark.parametrize(
    ("caches", "keys", "tiles"),
    [((2**15, 2**18), 96, 2), ((48 * 2**10, 2**20), 128, 8), ((2**17, 2**22), 256, 9)],
)
@quick
def test_the_blocking_follows_the_caches(monkeypatch, caches, keys, tiles):
    monkeypatch.setattr(blocking, "cache_bytes", lambda: caches)
    work = workload(*[(8, 8192, 16, 128)] * 2, torch.float32)
    spec = CpuForward(work.variant, queries=64, keys=256, instructions="fma")
    assert blocking.forward_blocking(work, spec) == Blocking(tiles_per_task=tiles, keys_per_step=keys)


LONG, WIDE = torch.empty(1, 16384, 1, 64), torch.empty(2**22)
FOR_64_CORES = {
    "one head": lambda: flash_attn_func(*[LONG.detach().requires_grad_()] * 3, causal=True).backward(LONG),
    "decode": lambda: flash_attn_with_kvcache(torch.empty(1, 1, 32, 128), *torch.empty(2, 1, 8192, 8, 128)),
    "decode of one KV head": lambda: flash_attn_with_kvcache(LONG[:, :8].transpose(1, 2), LONG, LONG),
    **{f"{rows} rows": lambda rows=rows: softmax(WIDE.expand(rows, -1)) for rows in (1, 3, 9)},
}


@pytest.mark.parametrize("name", FOR_64_CORES)
@quick
def test_there_are_tasks_for_64_cores(monkeypatch, name):
    counts = []

    def count(spec, given):
        if spec.title != "CpuMerge":
            counts.append(min(given["threads"], tasks_of(spec, given)))
        return lambda tensors: None

    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(background, "start", lambda *_: None)
    monkeypatch.setattr(binding, "load", lambda _, spec: partial(count, spec))
    FOR_64_CORES[name]()
    assert set(counts) == {64}


def tasks_of(spec, given):
    if spec.title == "CpuForward":
        return given["q"].shape[1] // (spec.queries * given["tiles_per_task"])
    if spec.title == "CpuBackward":
        return min(given["splits"], given["q"].shape[1] // (spec.queries * given["tiles_per_task"]))
    return given["tasks"] if spec.title == "CpuDecode" else given["rows"] * given["copies"]


@pytest.mark.parametrize("threads", [2, 16])
@exhaustive_except(threads=16)
def test_64k_tokens_need_under_twice_their_tensors(threads):
    """A window saves time, and no memory."""
    assert 0.9 < scaling.growth(65536, left=64, threads=threads)[1] < 2


def test_a_warm_start_imports_no_compiler():
    assert not {"tilelang", "tvm", "torch._dynamo", "transformers"} & set(scaling.start_up()[1])
