import math
import random
from unittest import mock

import pytest
import torch

from attention import flash_attn_func
from attention.api.arguments import Options, dense_op
from fused_softmax import emulate
from fused_softmax.runtime.pytorch.dispatch import call
from fused_softmax.runtime.targets import Cpu
from tests.attention.problems import (
    check_with_gradients,
    dense,
    inputs,
    int32,
    random_gradients,
    scalars,
    with_gradients,
)
from tests.support import (
    INF,
    NAN,
    assert_values,
    exhaustive,
    exhaustive_except,
    on,
    quick,
    quick_for,
    spread_out,
    surrounded_by_nan,
)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize(("queries", "keys"), [(2, 2), (128, 256), (130, 400), (400, 21)])
@pytest.mark.parametrize("band", [{}, {"causal": True}, {"window_size": (70, 3)}], ids=str)
@quick_for(queries=130)
def test_against_float64(backend, queries, keys, band):
    check_with_gradients(*inputs(backend, queries, keys), **band)


@pytest.mark.parametrize(
    ("dim", "value_dim", "dtype"),
    [(1, 3, "bfloat16"), (40, 136, "float16"), (128, 128, "bfloat16"), (256, 256, "bfloat16")],
)
@exhaustive_except(dict(backend="cpu"), dict(backend="sm_80", dim=40))
def test_head_dimensions_and_dtypes(backend, dim, value_dim, dtype):
    dtype = getattr(torch, dtype)
    q, k, _ = inputs(backend, 140, 150, dim, heads=1, kv_heads=1, dtype=dtype)
    check_with_gradients(q, k, backend.randn(1, 150, 1, value_dim, dtype=dtype), causal=True)


@on("sm_86")
@exhaustive
def test_the_widest_head_fits_a_small_shared_memory(backend):
    check_with_gradients(*inputs(backend, 70, 90, 256, heads=1, kv_heads=1), causal=True)


def check_random_problems(backend, dtype):
    rng = random.Random(0)
    for _ in range(25):
        kv_heads, batch = rng.randint(1, 2), rng.randint(1, 2)
        sizes = rng.randint(8, 200), rng.randint(8, 200), rng.randint(8, 256)
        q, k, _ = inputs(backend, *sizes, kv_heads * rng.randint(1, 3), kv_heads, batch, dtype)
        v = backend.randn(*k.shape[:3], rng.randint(8, 256), dtype=dtype)
        band = {"causal": rng.random() < 0.5, "window_size": (rng.choice([-1, rng.randint(5, 150)]), -1)}
        check_with_gradients(*map(surrounded_by_nan, (q, k, v)), **band)


@on("cpu", "avx512_bf16", "avx2", "portable")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@exhaustive_except(dict(backend="cpu"), dict(backend="avx2", dtype=torch.float32))
def test_random_problems(backend, dtype):
    check_random_problems(backend, dtype)


@on("cpu")
def test_the_bfloat16_dot_product_path_on_any_processor(backend):
    with mock.patch.object(Cpu, "matmul_instructions", return_value="dot"):
        check_random_problems(backend, torch.bfloat16)


@on("cpu")
@pytest.mark.parametrize("count", [1, 3, 7])
def test_any_number_of_threads(backend, threads, count):
    threads(count)
    q, k, v = inputs(backend, 500, 130, 32, heads=2, kv_heads=1)
    learned = {"attn_mask": backend.randn(1, 1, 1, 130), "learnable_sink": backend.randn(2)}
    first, second = (torch.manual_seed(1) and check_with_gradients(q, k, v, **learned) for _ in range(2))
    assert all(map(torch.equal, first.values(), second.values()))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("mask", [(1, 1, 1, 1), (1, 1, 70, 1), (1, 1, 70, 400)], ids=str)
@exhaustive_except(arch="sm_80", mask=(1, 1, 70, 400))
def test_deterministic_gradients_do_not_depend_on_the_order_of_blocks(launches, arch, mask):
    q, k, v = torch.randn(3, 3, 400, 2, 32, dtype=torch.bfloat16)
    tensors, upstream = (q[:, :70], k, v), random_gradients(q[:, :70], v)
    learned = {"attn_mask": torch.randn(mask).bfloat16(), "learnable_sink": torch.randn(2)}

    def sums(schedule, **options):
        """Before they are rounded to bfloat16, which would hide most differences."""
        with emulate(arch, schedule=schedule):
            results = with_gradients(dense, tensors, learned | options, *upstream)
        return [launches[-1][1]["dq_sums"], *results.values()]

    expected = sums("forward", deterministic=True)
    assert all(map(torch.equal, sums("reverse", deterministic=True), expected))
    assert not all(map(torch.equal, sums("forward"), sums("reverse")))
    torch.use_deterministic_algorithms(True)
    try:
        assert all(map(torch.equal, sums("random"), expected))
    finally:
        torch.use_deterministic_algorithms(False)


def test_the_gradient_of_the_lse_alone(backend):
    q, k = scalars(backend, [0]).requires_grad_(), scalars(backend, [1, 3])
    dense(q, k, k, softmax_scale=1)[1].sum().backward()
    assert_values(q.grad, 2)


@exhaustive_except(backend=["cpu", "sm_80"])
def test_one_key_beside_a_sink(backend):
    q, v = scalars(backend, [0], 32), scalars(backend, [2], 32)
    sink, bias = backend.tensor([0]).requires_grad_(), backend.tensor([0]).requires_grad_()
    out, lse = dense(q, q, v, learnable_sink=sink, attn_mask=bias)
    out[..., 0].sum().backward()
    assert_values(out, 1)
    assert_values(lse, math.log(2))
    assert_values(sink.grad, -0.5)
    assert_values(bias.grad, 0.5)


@quick
def test_queries_that_see_no_key_have_no_gradient_and_give_none(backend):
    q, k, v = inputs(backend, 150, 10)
    dout, dlse = random_gradients(q, v)
    dlse[..., :140] = NAN  # as log(0) gives
    results = with_gradients(dense, (q, k, v), {"causal": True}, dout, dlse)
    assert_values(results["dq"][:, :140], 0)
    assert results["dk"].isfinite().all() and results["dv"].isfinite().all()


def test_huge_scores_have_finite_gradients(backend):
    x = scalars(backend, [133120, 133120]).bfloat16()
    v = scalars(backend, [1, 3]).bfloat16().requires_grad_()
    flash_attn_func(x, x, v).sum().backward()
    assert_values(v.grad, 1)


def test_any_strides_of_dout_give_the_same_bits(backend):
    tensors = inputs(backend, 70, 70, batch=2)
    dout, dlse = random_gradients(tensors[0], tensors[2])
    expected = with_gradients(dense, tensors, {"deterministic": True}, dout, dlse)
    views = [
        surrounded_by_nan,
        lambda x: x.mT.contiguous().mT,
        lambda x: spread_out(x, 0),
        lambda x: spread_out(x, 1),
    ]
    for view in views:
        actual = with_gradients(dense, map(view, tensors), {"deterministic": True}, view(dout), view(dlse))
        assert all(map(torch.equal, actual.values(), expected.values()))


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_dimensions(backend, batch, queries, keys):
    tensors = q, _, v = inputs(backend, queries, keys, batch=batch)
    results = with_gradients(dense, tensors, {}, *random_gradients(q, v))
    assert_values(results.pop("lse"), -INF)
    assert [x.shape for x in results.values()] == [x.shape for x in (q, *tensors)]
    assert not any(x.any() for x in results.values())


def test_the_unused_part_of_a_static_cache_gets_zeros(backend):
    q, k, v = (x.requires_grad_() for x in inputs(backend, 3, 300))
    out = call(dense_op, dict(q=q, k=k, v=v, cache_seqlens=int32(backend, [5])), Options())[0]
    for grad in torch.autograd.grad(out, (k, v), out):
        assert grad[:, :5].all() and (grad[:, 5:] == 0).all()
