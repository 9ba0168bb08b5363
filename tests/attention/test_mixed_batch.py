"""Prefill chunks, decodes, drafts and empty sequences in one call."""

import random

import pytest
import torch

from attention import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache, reference
from tests.attention.engine import MIXED, Step, last_passed
from tests.attention.problems import boundaries, int32, one_by_one, padded, random_gradients, with_gradients
from tests.support import GPUS, NAN, REAL_GPU, Sweep, assert_accurate, exhaustive_except, on


@pytest.mark.parametrize("page", [1, 16, 256])
def test_a_mixed_step(backend, page):
    step = Step(backend, page=page)
    step.check(step.varlen(causal=True), causal=True)


@exhaustive_except(backend=["cpu", "sm_90a"])
def test_a_ragged_append(backend):
    step = Step(backend)
    whole = step.pool.clone()
    step.check(step.kvcache(causal=True, **step.withheld([140, 1, 1, 5, 0, 33, 0])), causal=True)
    assert torch.equal(step.pool.view(torch.uint8), whole.view(torch.uint8))


@pytest.mark.parametrize("causal", [False, True])
@exhaustive_except(backend="cpu")
def test_a_ragged_append_rotates_each_token_to_its_own_position(backend, causal):
    counts, step = [3, 0, 40, 1], Step(backend, [(3, 10), (0, 5), (40, 40), (1, 70)], unowned=0)
    angles, new = torch.randn(100, 16, device=backend.device), step.withheld(counts)
    tables = angles.cos(), angles.sin()
    results = step.kvcache(causal=causal, rotary_cos=tables[0], rotary_sin=tables[1], **new)
    for q, tokens, count in zip(step.q.split(counts), step.tokens, counts, strict=True):
        first, k = len(tokens) - count, tokens[len(tokens) - count :, :, :64]
        q.copy_(reference.rotate(q[None], *tables, first + torch.arange(count)[None] * causal, True)[0])
        k.copy_(reference.rotate(k[None], *tables, first + torch.arange(count)[None], True)[0])
    assert_accurate(
        results[0], *(step.expected(to, None, {"causal": causal})[0] for to in (torch.float64, q.dtype))
    )


@exhaustive_except(backend=["cpu", "sm_90a"])
def test_random_steps(backend):
    rng, judge = random.Random(0), Sweep()
    for _ in range(40 if backend.is_cpu else 8):
        lengths = [
            (rng.choice([0, 1, 1, 1, 4, 16, 17, 32, 33, 70]), rng.choice([0, 3, 64, 200, 1300]))
            for _ in range(rng.choice([1, 2, 7]))
        ]
        kv_heads = rng.choice([1, 2, 3])
        heads = kv_heads * rng.choice([1, 3, 8]), kv_heads
        step = Step(backend, lengths, heads, page=rng.choice([1, 5, 16, 48]))
        options = rng.choice([{}, {"causal": True}, {"window_size": (600, 0)}, {"window_size": (9, 2)}])
        step.check(step.varlen(num_splits=rng.choice([0, 1, 4]), **options), judge=judge, **options)
    judge.check()


@exhaustive_except(backend="cpu")
def test_vllms_call(backend):
    step, ones = Step(backend), torch.ones((), device=backend.device).expand(len(MIXED), 2)
    out, sinks = torch.full_like(step.q, NAN), backend.randn(4)
    options = dict(softmax_scale=0.1, causal=True, alibi_slopes=None, window_size=[127, 0], softcap=0)
    hints = dict(scheduler_metadata=None, fa_version=3, num_splits=32, s_aux=sinks)
    results = step.varlen(out=out, q_descale=ones, k_descale=ones, v_descale=ones, **options, **hints)
    assert results[0] is out
    step.check(results, **options, learnable_sink=sinks)


@exhaustive_except(backend="cpu")
def test_sglangs_call(backend):
    step, sinks = Step(backend, page=1), backend.randn(4)
    options = dict(softmax_scale=0.1, causal=True, window_size=(-1, -1), softcap=30.0)
    results = step.kvcache(k_descale=None, v_descale=None, num_splits=0, sinks=sinks, ver=3, **options)
    step.check(results, **options, learnable_sink=sinks)


@exhaustive_except(backend="cpu")
def test_unused_queries_are_zero(backend):
    step, used = Step(backend), [100, 0, 1, 2, 0, 7, 1]
    step.q[100:140] = NAN
    step.check(step.varlen(causal=True, seqused_q=int32(backend, used)), used, causal=True)


@exhaustive_except(backend=["cpu", "sm_90a"])
def test_gradients_with_unused_tokens(backend):
    room, lengths = [(70, 140), (9, 9), (5, 40)], [(66, 101), (0, 4), (5, 0)]
    q, (k, v) = backend.randn(3, 70, 4, 64), backend.randn(2, 3, 140, 2, 64)
    upstream = random_gradients(q, v)
    edges = [boundaries(side, backend.device) for side in zip(*room, strict=True)]
    used = {
        f"seqused_{name}": int32(backend, side)
        for name, side in zip("qk", zip(*lengths, strict=True), strict=True)
    }

    def ours(q, k, v):
        def packed(x, side):
            gaps = [x.new_zeros(whole[side], 1, 1) for whole in room]
            for gap, own in zip(gaps, lengths, strict=True):
                gap[own[side] :] = NAN
            return torch.cat([row[: len(gap)] + gap for row, gap in zip(x, gaps, strict=True)])

        out, lse = flash_attn_varlen_func(
            packed(q, 0), packed(k, 1), packed(v, 1), *edges, 70, 140, causal=True, **used, return_lse=True
        )
        return padded(out.split([70, 9, 5]), lse.split([70, 9, 5], 1), 70)

    actual, formula = with_gradients(ours, (q, k, v), {}, *upstream), one_by_one(reference.attention, lengths)
    exact, plain = (
        with_gradients(formula, (q, k, v), {"causal": True, "dtype": to}, *upstream, to)
        for to in (torch.float64, q.dtype)
    )
    for name in ("out", "dq", "dk", "dv"):
        assert_accurate(actual[name], exact[name], plain[name], 3, name)


@on("cpu")
def test_a_cache_without_pages(backend):
    q, (k, v), lengths = backend.randn(21, 4, 64), backend.randn(2, 2, 50, 2, 64), int32(backend, [50, 9])
    out = flash_attn_varlen_func(q, k, v, boundaries([20, 1], "cpu"), seqused_k=lengths, causal=True)
    assert torch.equal(out[:20], flash_attn_func(q[None, :20], k[:1], v[:1], causal=True)[0])
    assert torch.equal(out[20:], flash_attn_with_kvcache(q[None, 20:], k[1:], v[1:], cache_seqlens=9)[0])


@pytest.mark.parametrize("num_splits", [1, 3])
def test_a_sequences_bits_do_not_depend_on_its_neighbours(backend, num_splits):
    step = Step(backend)
    together, _ = step.varlen(causal=True, num_splits=num_splits)
    for number in (0, 1, 3):
        (start, stop), own = step.cu_seqlens_q[number : number + 2].tolist(), slice(number, number + 1)
        alone = dict(q=step.q[start:stop], seqused_k=step.seqused_k[own], block_table=step.table[own])
        alone |= dict(cu_seqlens_q=boundaries([stop - start], backend.device), max_seqlen_q=stop - start)
        assert torch.equal(step.varlen(causal=True, num_splits=num_splits, **alone)[0], together[start:stop])


@on(*GPUS)
def test_max_seqlen_is_only_a_hint_on_a_gpu(backend):
    step = Step(backend)
    step.check(step.varlen(causal=True, max_seqlen_q=1, max_seqlen_k=1), causal=True)


@pytest.mark.parametrize("kind", ["contiguous", "strided", "the queries"])
def test_out(backend, launches, kind):
    step = Step(backend)
    expected, _ = step.varlen(causal=True)
    outs = {"contiguous": torch.full_like(step.q, NAN), "strided": step.q.repeat(1, 1, 2)[..., ::2]}
    out, version = outs.get(kind, step.q), outs.get(kind, step.q)._version
    assert (
        step.varlen(causal=True, out=out)[0] is out and torch.equal(out, expected) and out._version > version
    )
    assert (last_passed("out", launches).data_ptr() == out.data_ptr()) == (kind == "contiguous")


@on("cpu")
def test_out_takes_part_in_autograd(backend):
    x, edges = backend.randn(30, 2, 64).requires_grad_(), boundaries([30], "cpu")
    results = [flash_attn_varlen_func(x, x, x, edges, edges, out=out) for out in (None, torch.empty(x.shape))]
    assert torch.equal(*(torch.autograd.grad(result.square().sum(), x)[0] for result in results))


@exhaustive_except(backend=["cpu", "sm_90a"])
def test_a_tree_of_drafts(backend):
    step, parents = Step(backend, [(6, 1100), (6, 40)]), [0, 0, 0, 1, 1, 4]
    tree = torch.eye(6, dtype=torch.bool, device=backend.device)
    for node, parent in enumerate(parents):
        tree[node] |= tree[parent]
    prefix = step.seqused_k - 6

    def ancestors(b, h, i, j):
        return (j < prefix[b]) | tree[i, (j - prefix[b]).clamp(0)]

    mods = {"mask_mod": ancestors, "score_mod": lambda score, b, h, i, j: score + h * (i - j) / 1000}
    step.check(step.kvcache(**mods, **step.withheld([6, 6])), **mods)


@on("cpu")
def test_a_mod_that_indexes_out_of_bounds_in_a_split_raises(backend):
    step, bias = Step(backend, [(1, 1100)]), torch.zeros(1000)
    with pytest.raises(IndexError, match="score_mod or mask_mod indexes outside"):
        step.kvcache(score_mod=lambda score, b, h, i, j: score + bias[j], num_splits=2)


@on("cpu")
def test_a_compiled_step(backend):
    step, slopes = Step(backend), torch.rand(4)
    mod, out = (lambda score, b, h, i, j: score - slopes[h] * j / 100), torch.full_like(step.q, NAN)
    new = step.withheld([140, 1, 1, 5, 0, 33, 0])

    def attend(q, k_cache, v_cache, out):
        where = dict(page_table=step.table, cu_seqlens_q=step.cu_seqlens_q, max_seqlen_q=140)
        return flash_attn_with_kvcache(
            q, k_cache, v_cache, **new, **where, out=out, score_mod=mod, return_lse=True
        )

    results = torch.compile(attend, fullgraph=True, backend="aot_eager")(step.q, step.k, step.v, out)
    step.check((out, results[1]), score_mod=mod)
    step.check(step.varlen())  # the cache has taken the new tokens


@pytest.mark.skipif(not REAL_GPU, reason="CUDA graphs need a GPU")
@on("cuda")
def test_a_graph_is_replayed_with_new_lengths(backend):
    step, graph = Step(backend), torch.cuda.CUDAGraph()
    step.varlen(causal=True)
    with torch.cuda.graph(graph):
        results = step.varlen(causal=True)
    step.lengths = [(1, 290), (100, 1100), (1, 1), (40, 100), (3, 77), (0, 0), (2, 0)]
    step.tokens = [tokens[:keys] for tokens, (_, keys) in zip(step.tokens, step.lengths, strict=True)]
    step.cu_seqlens_q.copy_(boundaries([queries for queries, _ in step.lengths], "cuda"))
    step.seqused_k.copy_(int32(backend, [keys for _, keys in step.lengths]))
    graph.replay()
    step.check(results, causal=True)


@on(*GPUS)
@exhaustive_except(backend="sm_90a")
def test_bad_indices_stay_in_bounds_on_a_gpu(backend, guards):
    rng = random.Random(0)
    for _ in range(6):
        step = Step(backend, [(40, 50), (1, 1100), (3, 9)])
        new = step.withheld([40, 1, 3])
        for x in (step.table, step.cu_seqlens_q, new["cache_seqlens"], new["cu_seqlens_k_new"]):
            for _ in range(2):
                x.view(-1)[rng.randrange(x.numel())] = rng.choice([-(2**31), -1, 0, 20, 5000, 2**31 - 1])
        step.kvcache(causal=True, num_splits=rng.choice([0, 3]), **new)
        guards.check()


def spoiled(x, index, value):
    return x.index_put((*map(torch.tensor, index),), x.new_tensor(value))


@on("cpu")
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda s: {"seqused_k": None}, ValueError, "pass cu_seqlens_k or seqused_k"),
        (
            lambda s: {"seqused_k": s.seqused_k + 2000},
            ValueError,
            "seqused_k must hold values from 0 to 1120",
        ),
        (lambda s: {"seqused_k": s.seqused_k[1:]}, ValueError, "seqused_k must have q's batch size 7"),
        (lambda s: {"seqused_q": s.seqused_k}, ValueError, "seqused_q must hold values from 0 to 140"),
        (
            lambda s: {"max_seqlen_k": 1099},
            ValueError,
            "max_seqlen_k must be at least the longest sequence, 1100",
        ),
        (
            lambda s: {"block_table": spoiled(s.table, (1, 68), 999)},
            ValueError,
            "block_table must hold values",
        ),
        (lambda s: {"out": s.q[1:]}, ValueError, r"out must have the result's shape \(185, 4, 64\)"),
        (lambda s: {"out": s.q.double()}, TypeError, "out is torch.float64"),
        (lambda s: {"out": s.q[:1].expand_as(s.q)}, ValueError, "out is expanded"),
        (lambda s: {"num_splits": -1}, ValueError, "num_splits must be from 0"),
        (lambda s: {"k_descale": torch.ones(3)}, ValueError, "k_descale must broadcast to"),
        (lambda s: {"v_descale": 2.0}, TypeError, "v_descale must be a torch.Tensor"),
        (lambda s: {"scheduler_metadata": s.table}, ValueError, "scheduler_metadata .* pass None"),
        (lambda s: {"fa_version": 1}, ValueError, "version must be 2, 3 or 4"),
        (lambda s: {"s_aux": s.q[0, :, 0], "learnable_sink": s.q[0, :, 0]}, TypeError, "the same argument"),
        (lambda s: {"dropout_p": 0.1}, ValueError, "dropout_p must be 0"),
    ],
)
def test_bad_arguments(backend, change, error, message):
    step = Step(backend)
    with pytest.raises(error, match=message):
        step.varlen(**change(step))


@on("cpu")
@pytest.mark.parametrize(
    ("name", "index", "value", "message"),
    [
        ("cache_seqlens", (1,), 1120, "the cache holds 1120 and 1 are appended"),
        ("cu_seqlens_k_new", (7,), 181, "cu_seqlens_k_new must end at or before k's 180 tokens"),
        ("cu_seqlens_k_new", (2,), 0, "cu_seqlens_k_new must hold running totals"),
        ("page_table", (5, 2), -1, "block_table must hold values from 0"),
    ],
)
def test_a_refused_append_writes_nothing(backend, name, index, value, message):
    step = Step(backend)
    arguments = step.withheld([140, 1, 1, 5, 0, 33, 0]) | {"page_table": step.table}
    before = step.pool.clone()
    with pytest.raises(ValueError, match=message):
        step.kvcache(**arguments | {name: spoiled(arguments[name], index, value)})
    assert torch.equal(step.pool.view(torch.uint8), before.view(torch.uint8))
