"""Where the CPU refuses a length, slot, page or offset, a GPU gives NaN for that sequence and no other."""

import random

import pytest
import torch

from attention import flash_attn_varlen_func, flash_attn_with_kvcache
from tests.attention.engine import CACHES, Step
from tests.attention.problems import inputs, int32
from tests.support import Backend, exhaustive, exhaustive_except, on


def assert_nan_only_in(rows, results, expected):
    """`rows` indexes the first dimension of each result."""
    for result, right in zip(results, expected, strict=True):
        assert not right.isnan().any()
        right = right.detach().clone()
        right[rows] = torch.nan
        torch.testing.assert_close(result, right, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("num_splits", [1, 3])
@pytest.mark.parametrize(("queries", "paged"), [(1, True), (1, False), (40, False)])
@exhaustive_except(paged=True)
def test_an_append_to_a_full_cache(gpu, queries, paged, num_splits):
    def results(lengths):
        pools = caches.clone().view(2, -1, 16 if paged else 208, 2, 64)
        options = {"cache_seqlens": int32(gpu, lengths), "block_table": table, "num_splits": num_splits}
        return flash_attn_with_kvcache(q, *pools, k, v, **options, return_lse=True)

    q, k, v = inputs(gpu, queries, queries, batch=3)
    caches = gpu.randn(2, 3, 208, 2, 64)
    table = int32(gpu, range(39)).view(3, 13) if paged else None
    room = 208 - queries
    assert_nan_only_in(1, results([5, room + 1, room]), results([5, room, room]))


def refuses_on_the_cpu(call, indices):
    with Backend("cpu").active() as cpu:
        try:
            call(indices, cpu)
        except ValueError:
            return True
    return False


@pytest.mark.parametrize("queries", [2, pytest.param(140, marks=exhaustive)])
def test_a_gpu_gives_nan_just_where_the_cpu_refuses(gpu, queries):
    """One index of sequence 1 is moved to the edge of its range or beyond."""

    def call(indices, backend):
        tensors = [x.to(backend.device, backend.dtype, copy=True) for x in (q, *caches, k, v)]
        indices = {name: x.to(backend.device) for name, x in indices.items()}
        return flash_attn_with_kvcache(*tensors, **indices, **options, return_lse=True)

    rng, outcomes = random.Random(0), []
    q, k, v = inputs(gpu, queries, 30, batch=2)
    caches = gpu.randn(2, 180, 4, 2, 64)
    edges = {
        "cache_seqlens": [-1, 8, 9, 210, 211, 240, 2**31 - 1],
        "cache_batch_idx": [-1, 1, 3],
        "cache_leftpad": [-1, 0, 150, 151, 181],
        "block_table": [-1, 180],
    }
    for _ in range(40):
        options = {"window_size": (rng.choice([-1, 5, 60]), 0), "num_splits": rng.choice([1, 3])}
        good = {"cache_seqlens": [50, 150], "cache_batch_idx": [0, 2], "cache_leftpad": [0, 9]}
        good = {name: int32(gpu, values) for name, values in good.items()}
        good["block_table"] = int32(gpu, range(180)).view(3, 60)
        name = rng.choice([*edges, "block_table", "block_table"])
        place = (2, rng.choice([1, 2, 28, 29, 36, 37, 44, 45])) if name == "block_table" else 1
        changed = good | {name: good[name].clone()}
        changed[name][place] = rng.choice(edges[name])
        results, expected = call(changed, gpu), call(good, gpu)
        outcomes.append(refuses_on_the_cpu(call, changed))
        if outcomes[-1]:
            assert_nan_only_in(1, results, expected)
        else:
            assert results[0].isfinite().all() and torch.equal(results[0][0], expected[0][0])
    assert set(outcomes) == {False, True}


@pytest.mark.parametrize("cache", CACHES)
@exhaustive_except(cache="plain")
def test_a_bad_page_or_length_in_a_mixed_batch(gpu, cache):
    def results(**changed):
        out, lse = step.varlen(causal=True, num_splits=2, **changed)
        return out, lse.T

    step = Step(gpu, [(140, 200), (1, 1100), (3, 40)], **CACHES[cache])
    expected = results()
    for number, (_, keys) in enumerate(step.lengths):
        rows = slice(*step.cu_seqlens_q[number : number + 2].tolist())
        table, lengths = step.table.clone(), step.seqused_k.clone()
        table[number, (keys - 1) // step.page] = len(step.pool)
        assert_nan_only_in(rows, results(block_table=table), expected)
        lengths[number] = -1
        assert_nan_only_in(rows, results(seqused_k=lengths), expected)


PACKED = {"cu_seqlens_q": [0, 30, 70, 100], "cu_seqlens_k": [0, 30, 70, 100]}
USED = {"seqused_q": [30, 40, 30], "seqused_k": [30, 40, 30]}


def packed_results(gpu, tensors, indices, **options):
    """O, the LSE and the gradients, with the tokens first."""
    leaves = [x.detach().requires_grad_() for x in tensors]
    indices = {name: int32(gpu, values) for name, values in indices.items()}
    options = {"max_seqlen_q": 100, "max_seqlen_k": 100} | options
    out, lse = flash_attn_varlen_func(*leaves, **indices, **options, return_lse=True)
    return out, lse.T, *torch.autograd.grad(out, leaves, tensors[0])


@pytest.mark.parametrize(
    ("name", "values", "rows"),
    [
        *((name, [-1, 30, 70, 100], slice(0, 30)) for name in PACKED),
        *((name, [0, 30, 70, 101], slice(70, 100)) for name in PACKED),
        *((name, [30, count, 30], slice(30, 70)) for name in USED for count in (-1, 41)),
    ],
)
@exhaustive_except(name=["cu_seqlens_q", "cu_seqlens_k"])
def test_a_packed_sequence_that_leaves_its_room(gpu, name, values, rows):
    tensors, good = gpu.randn(3, 100, 2, 64), PACKED if name in PACKED else PACKED | USED
    results = packed_results(gpu, tensors, good | {name: values})
    assert_nan_only_in(rows, results, packed_results(gpu, tensors, good))


def test_boundaries_that_fall_leave_no_token_an_owner(gpu):
    tensors = gpu.randn(3, 100, 2, 64)
    for result in packed_results(gpu, tensors, PACKED | {"cu_seqlens_q": [0, 30, 10, 100]}):
        assert result.isnan().all()
    out, _, _, dk, dv = packed_results(gpu, tensors, PACKED | {"cu_seqlens_k": [0, 30, 10, 100]})
    assert out.isnan().flatten(1).all(1).tolist() == [30 <= row < 70 for row in range(100)]
    assert dk.isnan().all() and dv.isnan().all()


@exhaustive
def test_new_tokens_whose_boundaries_are_bad(gpu):
    def results(edges):
        return step.kvcache(**new | {"cu_seqlens_k_new": int32(gpu, edges)})[:1]

    step = Step(gpu, [(2, 50), (2, 20), (2, 30)], unowned=0)
    new = step.withheld([2, 2, 2])
    expected = results([0, 2, 4, 6])
    assert_nan_only_in(slice(4, 6), results([0, 2, 4, 7]), expected)
    assert_nan_only_in(slice(0, 6), results([0, 2, 1, 6]), expected)


@exhaustive
def test_a_packed_sequence_that_is_longer_than_its_mask(gpu):
    def results(size):
        edges = int32(gpu, PACKED["cu_seqlens_q"])
        return [flash_attn_varlen_func(x, x, x, edges, edges, size, size, attn_mask=mask[..., :size, :size])]

    x, mask = gpu.randn(100, 2, 64), gpu.randn(1, 1, 40, 40)
    assert_nan_only_in(slice(30, 70), results(39), results(40))


@exhaustive_except(gpu="sm_80")
def test_a_position_past_the_rotary_tables(gpu):
    def results(positions):
        tables = angles[:positions].cos(), angles[:positions].sin()
        return flash_attn_with_kvcache(q, *caches.clone(), k, v, *tables, int32(gpu, [5, 9]), return_lse=True)

    q, k, v = inputs(gpu, 1, 1, batch=2)
    caches, angles = gpu.randn(2, 2, 16, 2, 64), gpu.randn(10, 16)
    assert_nan_only_in(1, results(9), results(10))


def rotated_from(backend, starts):
    torch.manual_seed(0)
    q, k, v = inputs(backend, 1, 1, batch=2)
    caches, angles = backend.randn(2, 2, 16, 2, 64), backend.randn(10, 16)
    where = dict(cache_seqlens=12, rotary_seqlens=int32(backend, starts))
    return flash_attn_with_kvcache(q, *caches, k, v, angles.cos(), angles.sin(), **where, return_lse=True)


@pytest.mark.parametrize("start", [-1, 10, 2**31 - 1])
@exhaustive
def test_rotary_seqlens_outside_the_tables(gpu, start):
    assert_nan_only_in(1, rotated_from(gpu, [5, start]), rotated_from(gpu, [5, 9]))


@pytest.mark.parametrize(("start", "message"), [(-1, "rotary_seqlens"), (10, "extend it to 11")])
@on("cpu")
def test_the_cpu_refuses_rotary_seqlens_outside_the_tables(backend, start, message):
    with pytest.raises(ValueError, match=message):
        rotated_from(backend, [5, start])
