"""The warp-specialised kernels: that calls get them, and what is particular to their pipelines."""

import random
from functools import partial

import pytest
import torch

from attention import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache, reference
from attention.kernels.sm90.specs import HopperSpec
from benchmarks.peers import attention_ref
from fused_softmax.emulator.banks import bank_conflicts
from fused_softmax.runtime.targets import Gpu
from tests.attention.problems import (
    boundaries,
    check_with_gradients,
    dense,
    inputs,
    int32,
    random_gradients,
    with_gradients,
)
from tests.attention.variants import CALLS, DIMS, attention_kernels
from tests.support import (
    NAN,
    Backend,
    assert_accurate,
    emulated,
    exhaustive,
    exhaustive_except,
    processors,
    quick,
    spread_out,
)

HOPPER = Backend("sm_90a")
pytestmark = pytest.mark.usefixtures("poisoned")
every_schedule = pytest.mark.parametrize("schedule", ["forward", "reverse", "random"])


@pytest.mark.parametrize("name", CALLS)
@quick
def test_every_call_gets_them_unless_the_portable_ones_are_asked_for(name, monkeypatch):
    for setting, expected in (("", True), ("1", False)):
        monkeypatch.setenv("FUSED_SOFTMAX_PORTABLE", setting)
        for dims in [*DIMS, (8, 256), (160, 160), (256, 8)]:
            kernels = attention_kernels(name, dims, Gpu.named("sm_90a"))
            assert {isinstance(spec, HopperSpec) for spec in kernels} == {expected}


@quick
def test_a_bad_setting_is_refused(monkeypatch):
    monkeypatch.setenv("FUSED_SOFTMAX_PORTABLE", "yes")
    with pytest.raises(ValueError, match=r"FUSED_SOFTMAX_PORTABLE is 'yes'.*0 or 1"):
        Gpu.named("sm_90a")


@exhaustive
def test_the_portable_kernels_run_on_hopper(monkeypatch):
    monkeypatch.setenv("FUSED_SOFTMAX_PORTABLE", "1")
    with HOPPER.active():
        check_with_gradients(*inputs(HOPPER, 150, 200), causal=True)


def test_forward_and_backward_match_flash_attns_reference():
    tensors = inputs(HOPPER, 200, 300, 128, heads=4)
    upstream = HOPPER.randn(1, 200, 4, 128), torch.zeros(1, 4, 200)

    def theirs(q, k, v, upcast=False):
        return attention_ref()(q, k, v, causal=True, upcast=upcast)[0], q.sum(-1).mT

    def ours(q, k, v):
        return flash_attn_func(q, k, v, causal=True, return_lse=True)

    with HOPPER.active():
        actual = with_gradients(ours, tensors, {}, *upstream)
    exact, plain = (with_gradients(theirs, tensors, {}, *upstream, to) for to in (torch.float64, None))
    for name in ("out", "dq", "dk", "dv"):
        assert_accurate(actual[name], exact[name], plain[name], 2 if name == "out" else 3, name)


@every_schedule
@pytest.mark.parametrize(("dim", "value_dim"), DIMS)
@exhaustive_except(dict(dim=128), dict(dim=256, schedule="random"))
def test_pipelines_wrap_within_and_between_tiles(dim, value_dim, schedule):
    """The causal problem has tiles of queries that see no key."""
    with emulated("sm_90a", schedule):
        for queries, keys, options in [(400, 650, {}), (700, 330, {"causal": True})]:
            q, k, v = inputs(HOPPER, queries, keys, dim, kv_heads=1)
            check_with_gradients(q, k, v[..., :value_dim], **options)


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (5, 129), (129, 5), (256, 256), (20, 500)])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window_size": (40, 7)}], ids=str)
def test_edges(queries, keys, options):
    with HOPPER.active():
        check_with_gradients(*inputs(HOPPER, queries, keys, 128, batch=2), **options)


@every_schedule
@pytest.mark.parametrize("dim", [64, 128, 256])
@exhaustive_except(dim=64)
def test_packed_sequences_with_empty_ones_among_them(dim, schedule):
    lengths = [(0, 0), (70, 3), (0, 9), (330, 650), (7, 0), (128, 128)]
    with emulated("sm_90a", schedule):
        check_with_gradients(
            *inputs(HOPPER, 330, 650, dim, kv_heads=1, batch=6), lengths=lengths, causal=True
        )


@pytest.mark.parametrize("dim", [128, 256])
@pytest.mark.parametrize("lengths", [None, [(100, 900), (0, 0)]], ids=["dense", "packed"])
@exhaustive_except(lengths=None)
def test_deterministic_blocks_take_many_tiles_of_keys(dim, lengths):
    tensors, results = inputs(HOPPER, 100, 900, dim, kv_heads=1, batch=2 if lengths else 1), []
    for schedule in ("forward", "reverse", "random"):
        torch.manual_seed(0)
        with emulated("sm_90a", schedule), processors(1):
            results.append(check_with_gradients(*tensors, lengths, window_size=(400, 0), deterministic=True))
    assert all(torch.equal(result["dq"], results[0]["dq"]) for result in results)


@every_schedule
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("page", [1, 16, 24, 256])
@exhaustive_except(dim=64)
def test_paged_decode_with_empty_sequences_and_splits(page, dim, schedule):
    lengths, capacity = [1400, 0, 5, 256], 1536
    q, k, v = inputs(HOPPER, 1, capacity, dim, heads=4, kv_heads=1, batch=4)
    table, pools = torch.randperm(4 * capacity // page, dtype=torch.int32), []
    for x in (k, v):
        unused = (torch.arange(capacity) >= torch.tensor(lengths)[:, None])[..., None, None]
        pools.append(x.masked_fill(unused, NAN).view(-1, page, 1, dim)[table.argsort()])
    with emulated("sm_90a", schedule):
        out = flash_attn_with_kvcache(
            q, *pools, cache_seqlens=int32(HOPPER, lengths), block_table=table.view(4, -1), num_splits=2
        )
    for b, length in enumerate(lengths):
        own = q[b, None], k[b, None, :length], v[b, None, :length]
        assert_accurate(
            out[b, None], *(reference.attention(*own, dtype=to)[0] for to in (torch.float64, q.dtype))
        )


@pytest.mark.parametrize("climb", [0.5, 5.4, 5.7, 60.0, -60.0, 3000.0])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@exhaustive_except(dtype=torch.bfloat16)
def test_scores_that_climb_from_tile_to_tile(climb, dtype):
    """In every other row: by less and by more than the headroom, into huge values and out of them."""
    q, k, v = inputs(HOPPER, 40, 640, 128, heads=1, kv_heads=1, dtype=dtype)
    q /= 8
    q[0, :, 0, 0], k[0, :, 0, 0] = (
        torch.arange(40) % 2,
        (torch.arange(640) // 128 - 4 * (climb < 0)) * abs(climb),
    )
    with HOPPER.active():
        check_with_gradients(q, k, v, softmax_scale=1.0)


def test_a_row_does_not_depend_on_whether_its_neighbours_rescale():
    q, k, v = inputs(HOPPER, 16, 500, 128, heads=1, kv_heads=1)
    wild = q * torch.tensor([1, 300] * 8)[:, None, None].to(q.dtype)
    with HOPPER.active():
        assert torch.equal(flash_attn_func(q, k, v)[:, ::2], flash_attn_func(wild, k, v)[:, ::2])


def test_a_nan_stays_in_its_own_sequence():
    clean, edges = HOPPER.randn(4, 150, 1, 64), boundaries([50, 30, 70], "cpu")
    dirty = clean.index_fill(1, torch.arange(50, 80), NAN)

    def results(dout, *qkv):
        leaves = [x.requires_grad_() for x in qkv]
        out = flash_attn_varlen_func(*leaves, edges, edges, 70, 70)
        return torch.stack([out, *torch.autograd.grad(out, leaves, dout)])[:, [*range(50), *range(80, 150)]]

    with HOPPER.active():
        assert torch.equal(results(*dirty), results(*clean))


@pytest.mark.parametrize("dim", [64, 96, 128, 256])
@exhaustive_except(dim=[128, 256])
def test_no_access_to_shared_memory_has_a_bank_conflict(dim):
    with HOPPER.active(), bank_conflicts() as conflicts:
        check_with_gradients(*inputs(HOPPER, 130, 130, dim), causal=True)
    assert conflicts and conflicts.total() == 0, conflicts


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool, torch.float16, torch.float32], ids=str)
@exhaustive_except(dtype=torch.bfloat16)
def test_a_mask_may_have_any_strides_and_broadcasts(dtype):
    def results(attn_mask):
        attend = partial(dense, attn_mask=attn_mask, deterministic=True)
        return with_gradients(attend, tensors, {}, *upstream)

    rng = random.Random(0)
    layouts = [lambda x: x.mT.contiguous().mT, lambda x: spread_out(x, 2), lambda x: spread_out(x, 3)]
    for number in range(6):
        queries, keys = rng.randint(2, 150), rng.randint(2, 150)
        tensors = inputs(HOPPER, queries, keys, batch=2)
        upstream = random_gradients(tensors[0], tensors[2])
        shape = [rng.choice([1, size, size]) for size in (2, 2, queries, keys)]
        mask = torch.randn(shape) > -1 if dtype == torch.bool else torch.randn(shape).to(dtype)
        whole = mask.expand(2, 2, queries, keys)
        with HOPPER.active():
            actual = results(mask)
            torch.testing.assert_close(results(layouts[number % 3](whole)), actual, rtol=0, atol=0)
        exact, plain = (
            with_gradients(partial(reference.attention, attn_mask=mask, dtype=to), tensors, {}, *upstream, to)
            for to in (torch.float64, torch.bfloat16)
        )
        for name in ("out", "dq", "dk", "dv"):
            assert_accurate(actual[name], exact[name], plain[name], 2 if name == "out" else 3, name)
