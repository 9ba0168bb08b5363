"""How work is divided among a GPU's SMs or the CPU's threads, and how many bytes it moves."""

import math
import random
from collections import Counter
from functools import partial

import pytest
import torch

from attention import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache, reference
from attention.kernels.gpu import specs
from attention.kernels.sm90.specs import HopperDecode
from attention.kernels.specs import Scheduled
from attention.plan.gpu import ordering
from fused_softmax.runtime.launching.pages import meta
from fused_softmax.runtime.targets import Gpu, target_of
from tests.attention.engine import Step, last_passed
from tests.attention.problems import boundaries, check_with_gradients, inputs, int32, planned_decode, workload
from tests.support import Backend, assert_accurate, exhaustive_except, on, quick

HOPPER = Backend("sm_90a")


def schedule_of(outer, inner, total, most=2**20):
    """That of a backward pass, whose outer loop is over keys."""
    x, edges = meta((1, total, 1, 64), torch.bfloat16), {"cu_seqlens_q": inner, "cu_seqlens_k": outer}
    with HOPPER.active():
        work = workload((1, 2**31 - 1, 1, 64), x.shape, x.dtype, **edges)
        new_schedule = ordering.DeviceSchedule.of(
            target_of(outer.device),
            work,
            specs.BackwardRule(most),
            tile=128,
            max_tasks=total // 128 + work.batch,
        )
        table = new_schedule(edges | {"q": outer})
    return table[:-1, 0].tolist(), table[:, 1].diff().tolist(), table[-1, :2].tolist()


@pytest.mark.parametrize(("batch", "most"), [(1, 99), (32, 2), (33, 99), (700, 99)])
def test_packed_sequences_go_longest_first_and_get_no_empty_tile(batch, most):
    rng = random.Random(batch)
    queries, keys = ([int(2 ** rng.uniform(-1, 13)) for _ in range(batch)] for _ in range(2))
    order, tiles, last = schedule_of(boundaries(queries, "cpu"), boundaries(keys, "cpu"), sum(queries), most)
    assert order == sorted(range(batch), key=lambda b: -(keys[b] | 1).bit_length())
    assert tiles == [min(math.ceil(queries[b] / 128), most) for b in order]
    assert last == [0, sum(tiles)]


def test_overlapping_sequences_cannot_overflow_the_schedule():
    edges = int32(HOPPER, [0, 2**31 - 1] * 200)
    order, tiles, (_, total) = schedule_of(edges, edges, 2**31 - 1000, 2**30)
    assert sorted(order) == list(range(399)) and min(tiles) == 0 and total == sum(tiles) <= 2**24 + 399


@pytest.mark.parametrize("packed", [False, True])
@exhaustive_except(dict(gpu="sm_80", packed=False), dict(gpu="sm_90a"))
def test_heads_in_unequal_swizzle_groups(gpu, monkeypatch, packed):
    monkeypatch.setattr(ordering, "heads_in_l2", lambda heads, _: 2)
    lengths = [(200, 200)] if packed else None
    check_with_gradients(*inputs(gpu, 200, 200, heads=3, kv_heads=3), lengths=lengths, causal=True)


@quick
def test_swizzle_groups_are_equal_and_fit_the_l2():
    assert ordering.heads_in_l2(32, 2**22) == 8
    assert ordering.heads_in_l2(9, 2**22) == 5
    assert (ordering.heads_in_l2(3, 1), ordering.heads_in_l2(3, 2**30)) == (3, 1)


@pytest.mark.parametrize("sms", [78, 114, 132])
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize(
    ("batch", "kv_heads", "keys"), [(1, 1, 2**17), (1, 8, 2**17), (17, 8, 8192), (256, 8, 1024)]
)
@quick
def test_decode_keeps_every_sm_loading(batch, kv_heads, keys, dim, sms):
    gpu = Gpu("sm_90a", 227 * 1024, 16, processors=sms)
    spec, scalars = planned_decode(
        gpu, (batch, 1, 4 * kv_heads, dim), (batch, keys, kv_heads, dim), torch.bfloat16
    )
    splits = scalars["splits"]
    tasks = batch * kv_heads * splits
    assert tasks / (sms * math.ceil(tasks / sms)) >= 0.85 and (splits == 1 or batch < 256)
    assert (spec.stages - 1) * spec.keys * 2 * dim * 2 >= 96 * 1024  # in flight while one stage is in use


def test_decode_loads_each_key_and_value_once(traffic):
    q, k, v = inputs(HOPPER, 1, 777, heads=8, batch=2)
    with HOPPER.active():
        flash_attn_with_kvcache(q, k, v, cache_seqlens=int32(HOPPER, [700, 130]), num_splits=3)
    assert traffic[HopperDecode]["k"] == traffic[HopperDecode]["v"] == 830 * 2 * 64 * 2


@pytest.mark.parametrize("function", ["varlen", "kvcache"])
@pytest.mark.parametrize("page", [1, 16])
@on("sm_80", "sm_90a")
def test_paged_gqa_decode_loads_each_key_and_value_once(backend, traffic, page, function):
    step = Step(backend, [(1, 1100), (4, 130), (0, 50)], heads=(16, 2), page=page)
    getattr(step, function)(causal=True)
    assert cache_bytes(traffic) == 1230 * 2 * 128 * 2


@pytest.mark.parametrize("cache", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
@on("sm_80", "sm_90a")
@exhaustive_except(backend="sm_90a", cache=torch.bfloat16)
def test_latent_decode_loads_each_byte_once_for_64_heads(backend, traffic, cache):
    Step(backend, [(1, 130), (1, 70)], (64, 1), (576, 512), 64, cache=cache, latent=True).varlen()
    assert cache_bytes(traffic) == 200 * 576 * cache.itemsize


def cache_bytes(traffic):
    return sum(moved["k"] + moved["v"] for moved in traffic.values())


@pytest.mark.parametrize("num_splits", [0, 8])
def test_only_the_long_sequences_of_a_step_are_split(backend, launches, num_splits):
    Step(backend, [(1, 300), (2, 4200), (100, 4200), (1, 600)], heads=(2, 1)).varlen(num_splits=num_splits)
    rows = [Scheduled(*row) for row in last_passed("schedule", launches)[:-1].tolist()]
    splits = {row.sequence: row.splits for row in rows}
    assert splits[0] == splits[2] == splits[3] == 1 and 2 < splits[1] <= 8


def test_scratch_memory_does_not_grow_with_the_capacity(backend, launches):
    step, sizes = Step(backend), set()
    for columns in (2**15, 2**19):
        step.varlen(block_table=torch.nn.functional.pad(step.table, (0, columns)))
        sizes.add(last_passed("outs", launches).numel())
    assert len(sizes) == 1


@pytest.mark.parametrize("packed", [False, True])
def test_the_steps_around_the_backward_move_no_more_than_flash_attention_4s(traffic, packed):
    """It reads out, dout and the LSE, writes two floats a row, zeroes and reads dq's sums, and writes dq."""
    x, edges = HOPPER.randn(1, 256, 2, 64).requires_grad_(), boundaries([128, 128], "cpu")
    with HOPPER.active():
        out = (
            flash_attn_varlen_func(*[x[0]] * 3, edges, edges, 128, 128)
            if packed
            else flash_attn_func(x, x, x)
        )
        out.backward(torch.ones_like(out))
    steps = sum(
        (
            traffic.get(kind, Counter())
            for kind in (specs.Preprocess, specs.Postprocess, specs.CudaFinishPacked)
        ),
        Counter(),
    )
    boundary_bytes = steps["cu_seqlens_q"] + steps["boundaries"] + steps["other_boundaries"]
    assert steps.total() - boundary_bytes == 14 * x.numel() + 12 * 256 * 2


def test_short_sequences_take_a_band_of_dq_each_and_not_a_tile(traffic):
    x, edges = HOPPER.randn(20, 1, 64).requires_grad_(), boundaries([2] * 10, "cpu")
    with HOPPER.active():
        flash_attn_varlen_func(x, x, x, edges, edges, 2, 2).backward(x.detach())
    assert traffic[specs.Preprocess]["dq_sums"] == 10 * 16 * 64 * 4


@on("cpu", "sm_80")
def test_a_few_queries_are_decoded_only_on_many_keys(backend, launches):
    def kernels(queries, keys):
        q, k, v = inputs(backend, queries, keys, batch=2)
        launches.clear()
        out = flash_attn_func(q, k, v, causal=True)
        names = [type(spec).__name__ for spec, _ in launches]
        assert_accurate(out, *exact_and_plain(q, k, v, causal=True))
        assert torch.equal(flash_attn_func(q[1:], k[1:], v[1:], causal=True), out[1:])
        return names

    (decode,) = kernels(4, 513)
    assert "Decode" in decode
    assert ["Forward" in name for name in kernels(4, 512) + kernels(33, 513)] == [True, True]


@on("cpu")
@pytest.mark.parametrize("group", [1, 2, 3, 7])
def test_the_layout_of_a_cache_changes_no_bit(backend, group):
    q, k, v = inputs(backend, 1, 4000, heads=3 * group, kv_heads=3)
    by_head = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in (k, v)]
    out = flash_attn_with_kvcache(q, k, v)
    assert torch.equal(flash_attn_with_kvcache(q, *by_head), out)
    assert_accurate(out, *exact_and_plain(q, k, v))


@on("cpu")
@pytest.mark.parametrize(("group", "kv_heads"), [(1, 4), (2, 3), (3, 3), (5, 4), (7, 3)])
def test_the_heads_that_share_a_task_change_no_bit(backend, request, group, kv_heads):
    """A larger batch gives a task more heads, and so moves a row between a loop's vector and scalar parts."""
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    tensors = inputs(backend, 1, 1500, heads=group * kv_heads, kv_heads=kv_heads, batch=4)
    decode = partial(flash_attn_with_kvcache, num_splits=1, return_softmax_lse=True)
    together = decode(*tensors)
    for sequence in range(4):
        alone = decode(*(x[sequence, None] for x in tensors))
        assert all(torch.equal(x[0], y[sequence]) for x, y in zip(alone, together, strict=True))


def exact_and_plain(q, k, v, **options):
    exact, _ = reference.attention(q, k, v, **options)
    plain, _ = reference.attention(q, k, v, dtype=q.dtype, **options)
    return exact, plain
