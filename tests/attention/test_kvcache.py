import random
from contextlib import nullcontext

import pytest
import torch

from attention import flash_attn_func, flash_attn_with_kvcache, reference
from fused_softmax.runtime.launching import binding
from tests.attention.problems import inputs, int32, one_by_one, scalars
from tests.forking import forked
from tests.support import (
    GPUS,
    NAN,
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

CAPACITY = 420
# Between them they have every two of these both together and apart.
LAYOUTS = ["", "paged batch_idx leftpad interleaved options", "paged halves", "batch_idx halves options"]
LAYOUTS += ["leftpad halves", "interleaved", "batch_idx leftpad halves"]
MOVED = "halves moved"  # the rotary positions are not the cache's


class Decoder:
    """A cache in one of the layouts, and beside it each sequence's keys and values in a plain tensor."""

    def __init__(self, backend, words, lengths, heads=(4, 2), dims=(64, 64), dtype=None, page=7):
        self.backend, self.heads, self.dims, self.dtype = backend, heads, dims, dtype
        batch, self.lengths, self.words = len(lengths), lengths, words
        self.slots = torch.randperm(batch + 1)[:batch] if "batch_idx" in words else torch.arange(batch)
        self.pads = [min(3 + 70 * b, n) if "leftpad" in words else 0 for b, n in enumerate(lengths)]
        self.plain = [backend.randn(batch + 1, CAPACITY, heads[1], dim, dtype=dtype) for dim in dims]
        for x in self.plain:
            for slot, pad, length in zip(self.slots, self.pads, lengths, strict=True):
                x[slot, :pad], x[slot, length:] = NAN, NAN
        self.table = torch.randperm((batch + 1) * CAPACITY // page, device=backend.device).int()
        self.caches = [surrounded_by_nan(self._as_cache(x)) for x in self.plain]
        angles = torch.randn(CAPACITY, dims[0] // 4, device=backend.device)
        rotary = {
            "rotary_cos": angles.cos().to(dtype or backend.dtype),
            "rotary_sin": angles.sin().to(dtype or backend.dtype),
        }
        choices = {
            "paged": {"block_table": self.table.view(batch + 1, -1)},
            "batch_idx": {"cache_batch_idx": int32(backend, self.slots)},
            "leftpad": {"cache_leftpad": int32(backend, self.pads)},
            "interleaved": rotary,
            "moved": {"rotary_seqlens": int32(backend, [(n + 300) % 390 for n in lengths])},
            "halves": rotary | {"rotary_interleaved": False},
        }
        self.layout = {name: value for word in words for name, value in choices.get(word, {}).items()}

    def check_step(self, queries, new, num_splits=0, judge=assert_accurate, **options):
        backend, batch = self.backend, len(self.lengths)
        q = backend.randn(batch, queries, self.heads[0], self.dims[0], dtype=self.dtype)
        k, v = (backend.randn(batch, new, self.heads[1], dim, dtype=self.dtype) for dim in self.dims)
        if "options" in self.words:
            options |= {"softcap": 3.0, "alibi_slopes": torch.rand(1, self.heads[0], device=q.device) / 50}
            options |= {"learnable_sink": backend.randn(self.heads[0], dtype=self.dtype)}
            options |= {"attn_mask": backend.randn(batch, self.heads[0], queries, CAPACITY, dtype=self.dtype)}
        where = {"cache_seqlens": int32(backend, self.lengths), "num_splits": num_splits, **self.layout}
        out, lse = flash_attn_with_kvcache(q, *self.caches, k, v, **where, **options, return_softmax_lse=True)

        q = self._rotated(q, advancing="causal" in options or "window_size" in options)
        for plain, cache, appended in zip(self.plain, self.caches, (self._rotated(k), v), strict=True):
            for slot, length, tokens in zip(self.slots, self.lengths, appended, strict=True):
                plain[slot, length : length + new] = tokens
            assert_accurate(cache, self._as_cache(plain).double(), self._as_cache(plain), what="the cache")
        self.lengths = [length + new for length in self.lengths]

        k, v = (self._unpadded(x[self.slots], 0) for x in self.plain)
        options |= {"attn_mask": self._unpadded(options["attn_mask"], -1)} if "attn_mask" in options else {}
        spans = [(queries, length - pad) for length, pad in zip(self.lengths, self.pads, strict=True)]
        exact, plain, single = (
            one_by_one(reference.attention, spans)(q, k, v, **options, dtype=dtype)
            for dtype in (torch.float64, q.dtype, torch.float32)
        )
        judge(out, exact[0], plain[0])
        assert_accurate(lse, exact[1], (plain if "rotary_cos" in self.layout else single)[1], what="lse")

    def _as_cache(self, x):
        return x.view(len(self.table), -1, *x.shape[2:])[self.table.argsort()] if "paged" in self.words else x

    def _unpadded(self, x, axis):
        return torch.stack([row.roll(-pad, axis) for row, pad in zip(x, self.pads, strict=True)])

    def _rotated(self, x, advancing=True):
        if "rotary_cos" not in self.layout:
            return x
        starts = torch.as_tensor(self.layout.get("rotary_seqlens", self.lengths)).cpu()
        positions = starts[:, None] + torch.arange(x.shape[1]) * advancing
        tables = self.layout["rotary_cos"], self.layout["rotary_sin"]
        return reference.rotate(x, *tables, positions, "interleaved" in self.words).to(x.dtype)


@pytest.mark.parametrize("layout", [*LAYOUTS, MOVED])
@exhaustive_except(
    dict(backend="cpu", layout=["", "paged halves", "interleaved", MOVED]),
    dict(backend=["cpu", "sm_80"], layout=[LAYOUTS[1], LAYOUTS[-1]]),
)
def test_decoding(backend, layout):
    decoder = Decoder(backend, layout.split(), [0, 127, 400])
    decoder.check_step(1, 1)
    decoder.check_step(3, 3, num_splits=1, causal=True)
    decoder.check_step(2, 5, num_splits=3)
    decoder.check_step(5, 2, num_splits=9, window_size=(150, 1))


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@exhaustive_except(dict(backend="cpu"), dict(backend="sm_80", layout=""))
def test_a_prompt_takes_the_forward_kernel_or_is_split(backend, layout):
    decoder = Decoder(backend, layout.split(), [0, 90])
    decoder.check_step(140, 140, causal=True)
    decoder.check_step(70, 70, num_splits=2, causal=True)


@pytest.mark.parametrize("page", [1, 60, CAPACITY])
@quick_for(backend="cpu")
def test_any_page_size(backend, page):
    Decoder(backend, ["paged", "halves"], [59, CAPACITY - 2], page=page).check_step(2, 2, causal=True)


@on("cpu", "sm_86")
@pytest.mark.parametrize("dims", [(256, 256), (20, 44)], ids=str)
@exhaustive_except(backend="cpu")
def test_head_dimensions(backend, dims):
    Decoder(backend, [], [5, 300], heads=(7, 1), dims=dims, dtype=torch.float16).check_step(1, 1)


@on("cpu", "avx2", "portable")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@exhaustive_except(backend="cpu")
def test_random_problems(backend, dtype):
    rng = random.Random(0)
    for _ in range(25):
        kv_heads, dims = rng.randint(1, 3), (rng.randint(8, 256), rng.randint(8, 256))
        lengths, heads = [rng.randrange(400) for _ in range(2)], (kv_heads * rng.randint(1, 5), kv_heads)
        decoder = Decoder(backend, ["paged", "halves"], lengths, heads, dims, dtype)
        decoder.check_step(rng.randint(1, 6), rng.randint(1, 6), rng.randrange(5), causal=True)


@pytest.mark.parametrize("num_splits", [0, 1, 4])
@quick
def test_nan_in_unused_slots_has_no_effect(backend, num_splits):
    cache = scalars(backend, [1, 3] + [NAN] * 126)
    out = flash_attn_with_kvcache(scalars(backend, [0]), cache, cache, cache_seqlens=2, num_splits=num_splits)
    assert_values(out, 2)


@on("cpu")
def test_without_lengths_the_whole_cache_counts(backend):
    q, k, v = inputs(backend, 40, 100)
    assert torch.equal(flash_attn_with_kvcache(q, k, v, causal=True), flash_attn_func(q, k, v, causal=True))


@quick
def test_a_sequence_depends_neither_on_its_neighbours_nor_on_strides(backend):
    q, k, v = inputs(backend, 1, 300, batch=3)
    lengths = int32(backend, [300, 200, 7])
    both = flash_attn_with_kvcache(q, spread_out(k, 0), spread_out(v, 1), cache_seqlens=lengths, num_splits=3)
    alone = flash_attn_with_kvcache(q[1:2], k[1:2], v[1:2], cache_seqlens=200, num_splits=3)
    assert torch.equal(both[1:2], alone)


def test_a_decode_loop_compiles_nothing_after_its_first_step(backend):
    decoder = Decoder(backend, ["paged", "halves"], [0, 1])
    decoder.check_step(1, 1)
    loaded = binding.load.cache_info().misses
    for new in (1, 200, 1, 130):
        decoder.check_step(1, new)
    assert binding.load.cache_info().misses == loaded


HOSTILE = [
    ("cache_seqlens", [CAPACITY - 1, 5]),
    ("cache_seqlens", [2**31 - 1, 5]),
    ("cache_seqlens", [-(2**31), 5]),
    ("cache_batch_idx", [3, 1]),
    ("cache_batch_idx", [-1, 1]),
    ("cache_leftpad", [2**31 - 1, -9]),
    ("block_table", [[-1] * 60, [10**6] * 60, [2**31 - 1] * 60]),
]


@pytest.mark.parametrize(("name", "values"), HOSTILE, ids=lambda value: str(value)[:20])
@exhaustive_except(backend=["cpu", "sm_80"])
def test_bad_indices_raise_on_the_cpu_and_give_nan_on_a_gpu(backend, name, values):
    layout = Decoder(backend, LAYOUTS[1].split(), [5, 5]).layout | {"cache_seqlens": int32(backend, [5, 5])}
    memory = backend.tensor(torch.ones(2, 182, 9, 2, 64))
    q, k, v = inputs(backend, 2, 2, heads=4, batch=2)
    arguments = layout | {name: int32(backend, values)}
    if backend.is_cpu:
        with pytest.raises(ValueError, match=f"{name} must hold values from 0 to"):
            flash_attn_with_kvcache(q, *memory[:, 1:-1, 1:-1], k, v, **arguments)
    else:
        assert flash_attn_with_kvcache(q, *memory[:, 1:-1, 1:-1], k, v, **arguments)[0].isnan().all()
        memory[:, 1:-1, 1:-1] = 1
    assert_values(memory, 1)


@on("sm_80")
@pytest.mark.parametrize("paged", [False, True])
def test_a_gpu_drops_the_tokens_that_do_not_fit(backend, paged):
    caches, (q, k, v) = backend.randn(2, 1, 8, 2, 64), inputs(backend, 3, 3)
    expected = caches.clone()
    expected[:, :, 7] = torch.stack([k, v])[:, :, 0]
    table = int32(backend, [[0]]) if paged else None
    flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=int32(backend, [7]), block_table=table)
    assert torch.equal(caches, expected)


def test_a_gradient_is_refused_but_a_model_with_parameters_can_generate():
    x = torch.randn(1, 1, 2, 8, requires_grad=True)
    caches = torch.zeros(2, 1, 4, 2, 8)
    out = flash_attn_with_kvcache(x, *caches, x, x, cache_seqlens=0)
    assert torch.equal(out, x) and not caches.requires_grad
    with pytest.raises(NotImplementedError, match="a KV cache or a block_table has no backward"):
        out.sum().backward()


def test_autograd_notices_an_append_to_a_tensor_that_it_saved():
    caches, new = torch.ones(2, 1, 4, 2, 8), torch.zeros(1, 1, 2, 8)
    product = torch.ones((), requires_grad=True) * caches
    flash_attn_with_kvcache(new, *caches, new, new, cache_seqlens=0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


@on("cpu")
def test_the_page_after_the_last_is_refused(backend):
    q, k, v = inputs(backend, 1, 4)
    with pytest.raises(ValueError, match="block_table must hold values from 0 to 0, not 1"):
        flash_attn_with_kvcache(q, k, v, cache_seqlens=4, block_table=int32(backend, [[1]]))


@on(*GPUS)
def test_left_padding_may_end_inside_a_page(backend):
    Decoder(backend, ["paged", "leftpad"], [200, 333], page=60).check_step(1, 1)


@on(*GPUS)
@pytest.mark.parametrize("lengths", [256, pytest.param(None, marks=exhaustive)])
def test_left_padding_may_end_inside_a_page_of_a_whole_tile(backend, lengths):
    k, v = backend.randn(2, 6, 64, 2, 64)
    q, table = backend.randn(1, 1, 2, 64), int32(backend, [[4, 1, 5, 0]])
    where = dict(cache_seqlens=lengths, block_table=table, cache_leftpad=int32(backend, [3]))
    out = flash_attn_with_kvcache(q, k, v, **where)
    k, v = (x[table[0]].flatten(0, 1)[None, 3:] for x in (k, v))
    assert_accurate(out, *(reference.attention(q, k, v, dtype=t)[0] for t in (torch.float64, q.dtype)))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_an_expanded_cache_takes_no_append(backend, axis):
    q, cache, _ = inputs(backend, 1, 4, batch=2)
    with pytest.raises(ValueError, match="v_cache is expanded"):
        flash_attn_with_kvcache(q, cache, cache.narrow(axis, 0, 1).expand(cache.shape), q, q, cache_seqlens=0)


@on("cpu")
@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ({"cache_batch_idx": [1, 1], "cache_seqlens": [2, 2]}, "cache_batch_idx repeats slot 1"),
        ({"cache_batch_idx": [1, 1], "cache_seqlens": [3, 0]}, "cache_batch_idx repeats slot 1"),
        ({"block_table": [[0, 1], [1, 2]], "cache_seqlens": [6, 2]}, "two tokens appended to one place"),
        ({"block_table": [[0, 1], [0, 2]], "cache_seqlens": [5, 5]}, None),
        ({"cache_batch_idx": [1, 1], "cache_seqlens": [1, 3], "cache_leftpad": [0, 2]}, None),
    ],
)
def test_on_the_cpu_sequences_do_not_append_over_each_other(backend, indices, message):
    new, caches = torch.ones(2, 1, 1, 8), torch.zeros(2, 3, 4, 1, 8)
    with pytest.raises(ValueError, match=message) if message else nullcontext():
        flash_attn_with_kvcache(
            new, *caches, new, new, **{name: int32(backend, x) for name, x in indices.items()}
        )
    assert caches.sum() == (0 if message else 32)


def test_a_first_paged_append_is_silent(tmp_path):
    code = """if True:
        import torch, attention
        x, zero = torch.ones(1, 1, 1, 8), torch.zeros(1, dtype=torch.int32)
        attention.flash_attn_with_kvcache(x, -x, -x, x, x, cache_seqlens=zero, block_table=zero[None])"""
    done = forked("-c", code, FUSED_SOFTMAX_QUIET=1, FUSED_SOFTMAX_CACHE=tmp_path)
    assert done.stdout + done.stderr == ""
