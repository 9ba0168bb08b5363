import math
import random

import pytest
import torch

from attention import flash_attn_func, reference
from benchmarks.peers import attention_ref, flash_attention_2
from fused_softmax import emulate
from tests import fake_gpu
from tests.attention.problems import inputs, scalars
from tests.support import (
    INF,
    NAN,
    REAL_GPU,
    assert_accurate,
    assert_values,
    exhaustive,
    exhaustive_except,
    on,
    quick,
    quick_for,
    spread_out,
    surrounded_by_nan,
)


def check(q, k, v, **options):
    out, lse = flash_attn_func(q, k, v, **options, return_lse=True)
    assert (out.dtype, lse.dtype, out.is_contiguous()) == (q.dtype, torch.float32, True)
    exact, exact_lse = reference.attention(q, k, v, **options)
    assert_accurate(out, exact, reference.attention(q, k, v, **options, dtype=q.dtype)[0])
    assert_accurate(
        lse, exact_lse, reference.attention(q, k, v, **options, dtype=torch.float32)[1], what="lse"
    )
    return out


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (128, 256), (257, 257), (130, 700), (400, 21)])
@pytest.mark.parametrize(
    ("causal", "window"),
    [(False, (-1, -1)), (True, (-1, -1)), (True, (130, 5)), (False, (17, 40)), (False, (0, -1))],
)
@quick_for(queries=130)
def test_against_float64_and_flash_attn(backend, queries, keys, causal, window):
    q, k, v = inputs(backend, queries, keys)
    out = check(q, k, v, causal=causal, window_size=window)
    theirs = {
        "causal": causal,
        "window_size": tuple(None if side < 0 else side for side in window),
        "upcast": False,
    }
    exact = attention_ref()(q.double(), k.double(), v.double(), **theirs)[0]
    assert_accurate(out, exact, attention_ref()(q, k, v, **theirs, reorder_ops=True)[0])


@pytest.mark.skipif(not REAL_GPU or fake_gpu.IS_ACTIVE, reason="flash-attn's kernels need a real GPU")
@on("cuda")
@pytest.mark.parametrize("causal", [False, True])
def test_no_worse_than_flash_attns_kernel(backend, causal):
    q, k, v = inputs(backend, 1000, 1500, 128, heads=8)
    exact = reference.attention(q, k, v, causal=causal)[0]
    assert_accurate(flash_attn_func(q, k, v, causal=causal), exact, flash_attention_2(q, k, v, causal))


@pytest.mark.parametrize(
    ("dim", "dtype"),
    [(32, "float16"), (77, "bfloat16"), (128, "bfloat16"), (192, "float16"), (256, "bfloat16")],
)
@exhaustive_except(dict(backend="cpu"), dict(backend="sm_80", dim=77), dict(backend="sm_90a", dim=128))
def test_head_dimensions_and_dtypes(backend, dim, dtype):
    check(*inputs(backend, 140, 300, dim, heads=1, kv_heads=1, dtype=getattr(torch, dtype)), causal=True)


@on("sm_86")
@exhaustive
def test_the_widest_head_fits_a_small_shared_memory(backend):
    check(*inputs(backend, 70, 150, 256, heads=1, kv_heads=1), causal=True)


@on("sm_87", "sm_88", "sm_100", "sm_103", "sm_110", "sm_120", "sm_121")
@exhaustive
def test_other_architectures_get_the_portable_kernel(backend):
    check(*inputs(backend, 140, 150), causal=True)


@pytest.mark.parametrize(("heads", "kv_heads"), [(6, 2), (3, 1)])
def test_grouped_heads(backend, heads, kv_heads):
    check(*inputs(backend, 70, 90, heads=heads, kv_heads=kv_heads, batch=2))


@pytest.mark.parametrize("scale", [0.3, 0.0, -0.2, 1e-40])
@exhaustive_except(backend=["cpu", "sm_80"])
def test_any_scale(backend, scale):
    check(*inputs(backend, 70, 140), softmax_scale=scale, causal=True)


@on("cpu", "avx512_bf16", "avx512", "avx2", "portable")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@exhaustive_except(
    dict(backend="cpu"),
    dict(backend="avx2", dtype=torch.float32),
    dict(backend="portable", dtype=torch.bfloat16),
)
def test_random_problems(backend, dtype):
    rng = random.Random(0)
    for _ in range(40):
        kv_heads, sizes = rng.randint(1, 2), [rng.randint(1, 200) for _ in range(2)] + [rng.randint(8, 256)]
        tensors = inputs(backend, *sizes, kv_heads * rng.randint(1, 3), kv_heads, rng.randint(1, 2), dtype)
        window = [rng.choice([-1, rng.randrange(150)]) for _ in range(2)]
        check(*map(surrounded_by_nan, tensors), causal=rng.random() < 0.5, window_size=window)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_every_schedule_gives_the_same_bits(arch):
    q, k, v = torch.randn(3, 1, 700, 1, 64, dtype=torch.bfloat16)
    results = []
    for schedule in ("forward", "reverse", "random"):
        with emulate(arch, schedule=schedule):
            results.append(flash_attn_func(q[:, :200], k, v, causal=True))
    assert all(torch.equal(result, results[0]) for result in results)


@quick
def test_queries_that_see_no_key(backend):
    v = scalars(backend, [1, 2])
    out, lse = flash_attn_func(scalars(backend, [0] * 5), v, v, causal=True, return_lse=True)
    assert_values(out[0, :, 0].T, [0, 0, 0, 1, 1.5])
    assert_values(lse, [-INF, -INF, -INF, 0, math.log(2)])


def test_causal_aligns_bottom_right(backend):
    v = scalars(backend, [1, 2, 3, 4, 5])
    assert_values(flash_attn_func(scalars(backend, [0, 0]), v, v, causal=True)[0, :, 0].T, [2.5, 3])


def test_huge_scores_do_not_overflow(backend):
    x = scalars(backend, [133120]).bfloat16()
    assert_values(flash_attn_func(x, x, x), 133120)


def test_very_negative_scores_are_not_masked(backend):
    q, k, v = scalars(backend, [1]), scalars(backend, [-25000] * 2), scalars(backend, [1, 3])
    assert_values(flash_attn_func(q, k, v), 2)


def test_nan_beyond_the_length_has_no_effect(backend):
    cache = scalars(backend, [1, 3] + [NAN] * 126)
    assert_values(flash_attn_func(scalars(backend, [0]), cache[:, :2], cache[:, :2]), 2)


@quick
def test_a_masked_nan_score_has_no_effect_and_a_visible_one_shows(backend):
    q, k, v = scalars(backend, [0, 0]), scalars(backend, [1, NAN]), scalars(backend, [5, 7])
    assert_values(flash_attn_func(q, k, v, causal=True)[0, :, 0].T, [5, NAN])


def test_tiles_outside_the_window_are_not_read(backend):
    q, k, v = inputs(backend, 100, 900)
    expected = flash_attn_func(q, k, v, window_size=(100, 0))
    v[:, :640] = NAN
    assert torch.equal(flash_attn_func(q, k, v, window_size=(100, 0)), expected)


def test_any_strides_give_the_same_bits(backend):
    q, k, v = tensors = inputs(backend, 70, 70, batch=2)
    expected = flash_attn_func(q, k, v)
    views = [
        surrounded_by_nan,
        lambda x: surrounded_by_nan(x, 3),
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        lambda x: x.transpose(1, 3).contiguous().transpose(1, 3),
        lambda x: spread_out(x, 0),
        lambda x: spread_out(x, 1),
    ]
    for view in views:
        assert torch.equal(flash_attn_func(*map(view, tensors)), expected)
    check(q[:, :1].expand_as(q), k[:1].expand_as(k), v[:, :, :1].expand_as(v))
    check(q[:1, :1].as_strided((1, 1, 2, 64), (3, 5, 64, 1)), k[:1], v[:1])


def test_a_sequence_does_not_depend_on_its_neighbours(backend):
    q, k, v = inputs(backend, 70, 200, batch=3)
    assert torch.equal(flash_attn_func(q, k, v)[1:2], flash_attn_func(q[1:2], k[1:2], v[1:2]))


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "heads"), [(0, 3, 3, 2), (2, 0, 3, 2), (2, 3, 0, 2), (2, 3, 3, 0)]
)
@quick
def test_empty_dimensions(backend, batch, queries, keys, heads):
    out, lse = flash_attn_func(*inputs(backend, queries, keys, 64, heads, heads, batch), return_lse=True)
    assert torch.equal(out.cpu(), torch.zeros(batch, queries, heads, 64))
    assert torch.equal(lse.cpu(), torch.full((batch, heads, queries), -INF))


@pytest.mark.parametrize(("batch", "length", "heads"), [(80_000, 16, 1), (1, 1, 70_000)])
def test_more_than_65535_batches_or_heads(backend, batch, length, heads):
    x = backend.randn(1, length, 1, 64).repeat(batch, 1, heads, 1)
    with backend.sampling():
        out = flash_attn_func(x, x, x)
    assert torch.equal(out[-1:, :, -1:], flash_attn_func(*[x[:1, :, :1]] * 3))
