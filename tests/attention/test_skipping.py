"""The survey of a call's masks, and the tiles that kernels skip by it."""

import random

import pytest
import torch
import torch.nn.functional as F

from attention import flash_attn_func, flash_attn_with_kvcache, reference
from attention.kernels.specs import SurveySpec
from attention.problem import CELL_KEYS, CELL_QUERIES, EMPTY, FULL, PARTIAL
from tests.attention.problems import check_with_gradients, inputs, int32
from tests.support import NAN, Backend, Sweep, assert_accurate, exhaustive, exhaustive_except, on

CPU = Backend("cpu")


def documents(ids, reach):
    """`ids` is (batch, heads, tokens). All the tests share this mod's kernels."""
    return lambda b, h, i, j: (ids[b, h, i] == ids[b, h, j]) | ((i - j).abs() < reach)


def equal_documents(backend, length, tokens, batch=1, heads=2):
    ids = torch.arange(tokens, device=backend.device).expand(batch, heads, -1) // length
    return documents(ids, backend.tensor(0, torch.int64))


def random_documents(backend, rng, batch, heads, tokens):
    """Their numbers repeat, so that a tile's keys have gaps."""
    ids = torch.empty(batch * heads, tokens, dtype=torch.int64)
    for row in ids:
        start = 0
        while start < tokens:
            row[start:] = rng.randrange(5)
            start += rng.choice([1, 17, 32, 64, 100, 128, 300])
    reach = backend.tensor(rng.choice([0, 0, 1, 40]), torch.int64)
    return documents(ids.view(batch, heads, tokens).to(backend.device), reach)


def dense_mask(mask_mod, *sizes, device="cpu"):
    places = torch.meshgrid(*(torch.arange(size, device=device) for size in sizes), indexing="ij")
    return mask_mod(*places)


def kinds_of(keeps):
    """What a survey should find."""

    def any_in_cell(flags):
        return F.max_pool2d(flags.cpu().float(), (CELL_QUERIES, CELL_KEYS), ceil_mode=True) > 0

    return torch.where(any_in_cell(keeps), torch.where(any_in_cell(~keeps), PARTIAL, FULL), EMPTY)


def surveyed(launches):
    return [tensors["tile_kinds"].cpu().long() for spec, tensors in launches if isinstance(spec, SurveySpec)]


@exhaustive_except(backend=["cpu", "sm_80"])
def test_the_survey_finds_each_cells_kind(backend, launches):
    mask_mod = random_documents(backend, random.Random(3), 2, 2, 330)
    flash_attn_func(*inputs(backend, 200, 330, batch=2), mask_mod=mask_mod)
    expected = kinds_of(dense_mask(mask_mod, 2, 2, 200, 330, device=backend.device))
    assert set(expected.unique().tolist()) == {EMPTY, PARTIAL, FULL}
    assert torch.equal(*surveyed(launches), expected)


@pytest.mark.parametrize("shape", [(1, 1, 200, 330), (2, 1, 1, 330), (1, 2, 200, 1)])
def test_a_boolean_mask_is_surveyed_once_for_all_that_share_it(shape, launches):
    keeps = dense_mask(lambda b, h, i, j: (i + 100 * h + 70 * b - j) % 400 < 170, *shape)
    check_with_gradients(*inputs(CPU, 200, 330, batch=2), attn_mask=keeps)
    forward, backward = surveyed(launches)
    assert torch.equal(forward, kinds_of(keeps.expand(-1, -1, 200, 330))) and torch.equal(forward, backward)


@exhaustive_except(backend=["cpu", "sm_80"])
def test_empty_tiles_are_never_read(backend):
    q, k, v = inputs(backend, 256, 768)
    ids = backend.tensor([0] * 256 + [1] * 512, torch.int64).expand(1, 2, -1)
    k[:, 256:] = v[:, 256:] = NAN  # a weight of 0 would not hide these
    leaves = [x.requires_grad_() for x in (q, k, v)]
    out = flash_attn_func(*leaves, mask_mod=documents(ids, backend.tensor(0, torch.int64)))
    dq, dk, dv = torch.autograd.grad(out.sum(), leaves)
    assert out.isfinite().all() and dq.isfinite().all()
    assert not dk[:, 256:].any() and not dv[:, 256:].any()


@on("sm_80", "sm_90a")
@exhaustive_except(backend="sm_80")
def test_a_gpu_loads_only_the_kept_tiles_and_asks_the_mod_in_none_that_is_whole(backend, traffic):
    tensors = inputs(backend, 512, 512)

    def moved(length):
        traffic.clear()
        flash_attn_func(*tensors, mask_mod=equal_documents(backend, length, 512))
        (forward,) = (counts for kind, counts in traffic.items() if not issubclass(kind, SurveySpec))
        return forward

    all_kept, half_kept, cut = moved(512), moved(256), moved(250)
    assert half_kept["v"] <= 0.7 * all_kept["v"]  # Hopper's tiles of 192 queries lie across the documents
    assert all_kept["captured0"] == 0 < cut["captured0"]


@pytest.mark.parametrize(
    "seeds", [range(3), pytest.param(range(3, 12), marks=exhaustive)], ids=["few", "more"]
)
@exhaustive_except(backend=["cpu", "sm_80"])
def test_random_masks_with_windows_and_gqa(backend, seeds):
    sweep = Sweep()
    for rng in map(random.Random, seeds):
        queries, keys = (rng.randint(33, 700 if backend.is_cpu else 300) for _ in range(2))
        options = {"window_size": (rng.choice([-1, 45, 200]), rng.choice([-1, 0, 70]))}
        options["mask_mod"] = random_documents(backend, rng, 2, 4, max(queries, keys))
        check_with_gradients(*inputs(backend, queries, keys, heads=4, batch=2), judge=sweep, **options)
    sweep.check()


def test_random_masks_of_both_kinds_on_packed_sequences():
    sweep = Sweep()
    for rng in map(random.Random, range(4)):
        lengths = [(rng.randint(0, 300), rng.randint(0, 400)) for _ in range(3)]
        options = {"mask_mod": random_documents(CPU, rng, 3, 2, 400), "causal": rng.random() < 0.5}
        options["attn_mask"] = dense_mask(random_documents(CPU, rng, 3, 1, 400), 3, 1, 300, 400)
        check_with_gradients(*inputs(CPU, 300, 400, batch=3), lengths, judge=sweep, **options)
    sweep.check()


@exhaustive
def test_a_prefill_on_a_paged_cache(backend):
    q, k, v = inputs(backend, 150, 384, batch=2)
    mask_mod = random_documents(backend, random.Random(1), 2, 2, 384)
    pages = [x.reshape(-1, 32, 2, 64).flip(0) for x in (k, v)]
    where = {"block_table": int32(backend, range(23, -1, -1)).view(2, 12)}
    where["cache_seqlens"] = int32(backend, [300, 300])
    out = flash_attn_with_kvcache(q, *pages, **where, causal=True, mask_mod=mask_mod)
    exact, plain = (
        reference.attention(q, k[:, :300], v[:, :300], causal=True, mask_mod=mask_mod, dtype=dtype)[0]
        for dtype in (torch.float64, q.dtype)
    )
    assert_accurate(out, exact, plain)


def test_a_mask_that_changes_in_place_is_surveyed_again():
    tensors = inputs(CPU, 300, 300)
    ids = (torch.arange(300) // 64).repeat(1, 2, 1)
    mask_mod = documents(ids, torch.tensor(0))
    for _ in range(2):
        check_with_gradients(*tensors, mask_mod=mask_mod)
        ids %= 2


def test_a_sequences_bits_do_not_depend_on_what_its_neighbours_skip():
    tensors = inputs(CPU, 600, 600, batch=8)
    mask_mod = random_documents(CPU, random.Random(0), 8, 2, 600)
    together = flash_attn_func(*tensors, mask_mod=mask_mod)
    assert torch.equal(together[:1], flash_attn_func(*(x[:1] for x in tensors), mask_mod=mask_mod))


@exhaustive_except(backend=["cpu", "sm_80"])
def test_a_bad_index_counts_in_a_tile_that_is_otherwise_empty(backend):
    ids = (torch.arange(511, device=backend.device) // 128 + 1).repeat(1, 2, 1)
    ids[..., 0] = 0  # which a bad index reads instead
    arguments = inputs(backend, 128, 512)
    mask_mod = documents(ids, backend.tensor(0, torch.int64))
    if backend.is_cpu:
        with pytest.raises(IndexError, match="outside a captured tensor"):
            flash_attn_func(*arguments, mask_mod=mask_mod)
        with pytest.raises(IndexError, match="outside a captured tensor"):  # nor does a mask tensor hide it
            flash_attn_func(*arguments, mask_mod=mask_mod, attn_mask=torch.arange(512) < 128)
    else:
        assert flash_attn_func(*arguments, mask_mod=mask_mod).isnan().all()


def test_one_plan_surveys_a_mask_that_grows():
    q, k, v = inputs(CPU, 20, 256)
    for keys in (130, 256, 170):
        keeps = dense_mask(lambda b, h, i, j: (i + j) % 170 < 100, 1, 1, 20, keys)
        check_with_gradients(q, k[:, :keys], v[:, :keys], attn_mask=keeps, causal=True)
