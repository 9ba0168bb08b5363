"""An append never writes over what is cached: not through shared memory, a page table or a compiler."""

import itertools
import random
from contextlib import nullcontext

import pytest
import torch

from attention import flash_attn_with_kvcache
from attention.plan.overlap import share_an_element
from tests.attention.problems import int32
from tests.support import exhaustive_except, on, quick

PAGE = 4


def paged_append(table, lengths, new=1, **options):
    """Returns how many tokens of the pool were written, even after an error."""
    table, lengths = (torch.tensor(x, dtype=torch.int32) for x in (table, lengths))
    tokens, pool = torch.ones(len(lengths), new, 1, 8), torch.zeros(2, 6, PAGE, 1, 8)
    try:
        flash_attn_with_kvcache(
            tokens, *pool, tokens, tokens, cache_seqlens=lengths, block_table=table, **options
        )
    except ValueError:
        assert not pool.any()
        raise
    return pool[0, :, :, 0, 0].sum()


@pytest.mark.parametrize(
    ("table", "lengths", "new"),
    [
        ([[3, 3]], [4], 1),  # a page twice
        ([[3, 3]], [2], 3),
        ([[0, 1], [2, 0]], [6, 4], 1),  # an entry that is still 0
        ([[0, 1], [0, 0]], [6, 0], 2),
        ([[1, 0, 4], [2, 0, 5]], [8, 4], 4),  # the same column, after other pages
        ([[0, 1], [0, 2]], [5, 2], 1),  # a fork that has not copied its last page
    ],
)
def test_an_append_over_cached_tokens_is_refused(table, lengths, new):
    with pytest.raises(ValueError, match=r"block_table has sequence \d append to page \d, over cached"):
        paged_append(table, lengths, new)


@pytest.mark.parametrize(
    ("table", "lengths", "new", "options"),
    [
        ([[0, 1], [0, 2]], [4, 6], 1, {}),  # a prefix that both read
        ([[0, 1], [0, 2]], [0, 4], 4, {}),  # a prefix that one appends and the other reads
        ([[3, 3]], [2], 1, {}),  # the second entry is unused
        ([[1, 2, 1]], [8], 1, {"window_size": (3, 0)}),  # a ring of pages
        ([[1, 2, 1]], [8], 1, {"cache_leftpad": torch.tensor([1], dtype=torch.int32)}),
    ],
)
def test_pages_may_be_shared_where_nothing_is_lost(table, lengths, new, options):
    assert paged_append(table, lengths, new, **options) == len(lengths) * new


def test_random_tables_lose_no_token():
    """Every sequence's own first page sets it apart, so any write to a place that is in use is a loss."""
    rng, outcomes = random.Random(0), set()
    for _ in range(300):
        table = [[first, rng.randrange(6), rng.randrange(6)] for first in range(2)]
        lengths, new = [rng.randint(1, 9) for _ in table], rng.randint(1, 3)
        held, written = [], []
        for pages, length in zip(table, lengths, strict=True):
            places = [(pages[i // PAGE], i % PAGE) for i in range(length + new)]
            held += places[:length]
            written += places[length:]
        loses = len(set(written) - set(held)) < len(written)
        outcomes.add(loses)
        with pytest.raises(ValueError, match="block_table has") if loses else nullcontext():
            assert paged_append(table, lengths, new) == len(written)
    assert outcomes == {False, True}


@quick
def test_overlap_is_found_exactly():
    def addresses(x):
        indices = itertools.product(*map(range, x.shape))
        return {x.storage_offset() + sum(map(int.__mul__, index, x.stride())) for index in indices}

    rng, memory = random.Random(0), torch.empty(400)
    for _ in range(1000):
        a, b = (
            memory.as_strided([rng.randint(1, 3) for _ in "abc"], rng.sample(range(25), 3), rng.randrange(30))
            for _ in "ab"
        )
        distance = b.storage_offset() - a.storage_offset()
        assert share_an_element(a, b, distance) == bool(addresses(a) & addresses(b))


def append_to_a_shifted_pool(pool, table, new):
    """The values of each page are in the next one, as transformers lays them out."""
    table = torch.tensor(table, dtype=torch.int32)
    return flash_attn_with_kvcache(new[0], pool[:-1], pool[1:], *new[1:], cache_seqlens=5, block_table=table)


def test_keys_and_values_may_take_turns_in_a_pool():
    pool, new = torch.randn(6, PAGE, 1, 8), torch.randn(3, 1, 1, 1, 8)
    k, v = (pool[pages].flatten(0, 1)[None] for pages in ([4, 0], [5, 1]))
    expected = flash_attn_with_kvcache(new[0], k, v, *new[1:], cache_seqlens=5)
    torch.testing.assert_close(append_to_a_shifted_pool(pool, [[4, 0]], new), expected)
    assert torch.equal(pool[:2, 1], new[1:, 0, 0])


@pytest.mark.parametrize("table", [[[2, 3]], [[3, 2]]], ids=str)
def test_a_page_that_would_hold_keys_and_values_takes_no_append(table):
    pool = torch.zeros(6, PAGE, 1, 8)
    with pytest.raises(ValueError, match="the values of page 2 are the keys of page 3"):
        append_to_a_shifted_pool(pool, table, torch.ones(3, 1, 1, 1, 8))
    assert not pool.any()


@on("cpu", "sm_80")
@pytest.mark.parametrize("how", ["same", "shifted", "last columns", "rotary"])
def test_caches_that_overlap_take_no_append(backend, how):
    pool, (q, k, v) = backend.randn(1, 9, 2, 64), backend.randn(3, 1, 1, 2, 64)
    angles = backend.randn(9, 8)
    caches, options, message = {
        "same": ((pool, pool, k, v), {}, "k_cache is v_cache"),
        "shifted": ((pool[:, 1:], pool[:, :-1], k, v), {}, "overlap"),
        "last columns": ((pool, pool[..., 32:], k, k[..., 32:]), {}, "overlap"),
        "rotary": (
            (pool, pool[..., :32], k, k[..., :32]),
            dict(rotary_cos=angles, rotary_sin=angles),
            "rotate",
        ),
    }[how]
    before = pool.clone()
    with pytest.raises(ValueError, match=message):
        flash_attn_with_kvcache(q, *caches, cache_seqlens=3, **options)
    assert torch.equal(pool, before)


@on("cpu", "sm_80")
@exhaustive_except(backend="cpu")
def test_a_latent_pool_takes_only_values_that_are_its_keys_first_columns(backend):
    def append(k_cache, v_cache, v):
        return flash_attn_with_kvcache(
            q, k_cache, v_cache, k, v, cache_seqlens=int32(backend, [3, 9, 5])[::2]
        )

    before, (q, k) = backend.randn(2, 9, 2, 64), backend.randn(2, 2, 1, 2, 64)
    keys = before.clone()
    expected = append(keys, before[..., :32].clone(), k[..., :32])
    for v in (k[..., :32], k[..., :32].clone()):
        pool = before.clone()
        assert torch.equal(append(pool, pool[..., :32], v), expected) and torch.equal(pool, keys)
    pool = before.clone()
    with pytest.raises(ValueError, match=r"v must be k\[..., :dim\]") if backend.is_cpu else nullcontext():
        assert append(pool, pool[..., :32], k[..., 32:]).isnan().all()
    assert torch.equal(pool, before)


def test_an_8_bit_latent_pool_takes_one_descale():
    pool, q = torch.zeros(1, 9, 1, 64, dtype=torch.float8_e4m3fn), torch.ones(1, 1, 1, 64)
    with pytest.raises(ValueError, match="with the same descale"):
        flash_attn_with_kvcache(
            q, pool, pool[..., :32], q, q[..., :32], cache_seqlens=0, k_descale=torch.tensor([[0.5]])
        )


VIEWS = {
    "halves": lambda pool: (pool[0, 0], pool[1, 0]),
    "a layer": lambda pool: pool[:, 1].unbind(),
    "interleaved": lambda pool: pool[1].movedim(0, 2).unbind(2),
    "one of two": lambda pool: (pool[0, 0].clone(), pool[1, 1]),
}


@pytest.mark.parametrize("views", VIEWS)
@pytest.mark.parametrize("dynamic", [True, None], ids=["dynamic", "default"])
@pytest.mark.parametrize("where", ["inside", "outside"])
@exhaustive_except(where="inside", dynamic=True, views="halves")
def test_inductor_appends_to_the_right_views_of_a_pool(views, dynamic, where):
    def append(q, k, v, lengths, *caches):
        caches = VIEWS[views](*caches) if where == "inside" else caches
        return flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lengths)

    torch.compiler.reset()
    compiled = torch.compile(append, fullgraph=True, dynamic=dynamic)
    for capacity in (11, 13, 17):
        tokens = [torch.randn(3, 1, 4, 8) for _ in "qkv"]
        before, results = torch.randn(2, 2, 3, capacity, 4, 8), []
        for function in (compiled, append):
            pool = before.clone()
            caches = [pool] if where == "inside" else VIEWS[views](pool)
            with torch.compiler.config.patch(force_disable_caches=True):
                results.append((function(*tokens, torch.tensor([1, 9, 4], dtype=torch.int32), *caches), pool))
        torch.testing.assert_close(*results, rtol=0, atol=0)
