"""`select_keys`. Small integers give exact scores and many ties, so the indices must be the reference's."""

import random
from functools import partial
from itertools import accumulate, pairwise

import pytest
import torch

from attention import ops, reference, select_keys, sparse_attention
from attention.kernels.specs import KeyScoresSpec
from attention.options import UNBOUNDED
from attention.plan.cpu import key_scores as cpu_plan
from attention.plan.sm80 import key_scores as gpu_plan
from benchmarks.memory import peak_bytes
from benchmarks.sass import assemble
from fused_softmax.runtime.targets import SIMD_LEVELS
from tests.support import (
    GPUS,
    INF,
    NAN,
    ONE_GPU,
    emulated,
    exhaustive,
    exhaustive_except,
    on,
    opcheck,
    quick,
    quick_for,
    spread_out,
)

HEADS, DIM = 20, 32  # a GPU pads the heads to 32, and then has two queries in a tile
PAGE = 24
F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2

two_backends = on("cpu", *ONE_GPU)  # every GPU runs the same kernels


def integers(backend, *shape, dtype=None, reach=2):
    return backend.tensor(torch.randint(-reach, reach + 1, shape).float(), dtype)


def problem(backend, batch, queries, keys, heads=HEADS, dim=DIM, dtype=None, reach=2):
    shapes = (batch, queries, heads, dim), (batch, keys, dim), (batch, queries, heads)
    return [integers(backend, *shape, dtype=dtype, reach=reach) for shape in shapes]


def random_problem(backend, batch, queries, keys, dtype=None):
    shapes = (batch, queries, HEADS, DIM), (batch, keys, DIM), (batch, queries, HEADS)
    return [backend.randn(*shape, dtype=dtype) for shape in shapes]


def assert_same(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0)


def check(*arguments, **options):
    assert_same(select_keys(*arguments, **options), reference.select_keys(*arguments, **options))


def int32(backend, values):
    return backend.tensor(values, torch.int32)


@pytest.fixture
def small_scratch(monkeypatch):
    """A call of a few queries then takes several chunks."""
    for plan in (cpu_plan, gpu_plan):
        monkeypatch.setattr(plan, "_SCRATCH_FLOATS", 1500)


@quick_for(backend="cpu")
@exhaustive_except(backend=["cpu", "sm_80"])
def test_random_lengths_counts_and_strides(backend, guards):
    rng = random.Random(0)
    for _ in range(40 if backend.is_cpu else 10):
        keys = rng.choice([1, 2, 63, 64, 65, 128, 129, 300, 1025, 2100])
        tensors = problem(backend, rng.randint(1, 3), rng.randint(1, 5), keys, reach=rng.choice([1, 2]))
        count = rng.choice([1, 7, keys // 2, keys - 1, keys, keys + 600])
        options = dict(causal=rng.random() < 0.5, softmax_scale=rng.choice([1.0, 0.25, -2.0]))
        check(*(guards.scattered(x, rng) for x in tensors), count, **options)
        guards.check()


@two_backends
def test_rows_of_several_tiles_and_tasks_of_many_queries(backend):
    check(*problem(backend, 1, 2, 17000), 2048)
    check(*problem(backend, 2, 70, 140), 9, causal=True)


@two_backends
@exhaustive
def test_operands_past_2_to_the_31(backend):
    q, k, weights = problem(backend, 2, 2, 130)
    for axis in (0, 1):
        indices = select_keys(spread_out(q, axis), spread_out(k, axis), weights, 9)
        assert_same(indices, reference.select_keys(q, k, weights, 9))


@two_backends
def test_chunks_may_end_inside_a_sequence(backend, small_scratch, launches):
    check(*problem(backend, 3, 7, 300), 20, causal=True)
    assert len(launches) > 4


@on("cpu", *GPUS)
@pytest.mark.parametrize(
    ("dtype", "k_dtype", "heads", "dim"),
    [
        (BF16, BF16, 64, 128),
        (F16, F16, 1, 5),
        (F32, F32, 4, 40),
        (BF16, E4M3, 100, 128),
        (F16, E5M2, 32, 24),
        (F32, E4M3, 12, 64),
        (BF16, BF16, 256, 256),
        (F32, F32, 33, 256),
    ],
)
@exhaustive_except(dict(backend=["cpu", "sm_80"], heads=100), dict(backend="sm_80", heads=4))
def test_dtypes_heads_and_dimensions(backend, dtype, k_dtype, heads, dim):
    q, k, weights = problem(backend, 2, 11, 400, heads, dim, dtype)
    scales = integers(backend, 2, 400, dtype=F32, reach=4) / 4 if k_dtype != dtype else None
    check(q, k.to(k_dtype), weights, 30, causal=True, key_scales=scales)


@exhaustive
@on(*SIMD_LEVELS, "sm_86")
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_other_processors(backend, dtype):
    check(*problem(backend, 1, 9, 1100, 33, 255, dtype), 30, causal=True)


@on("cpu")
def test_8_bit_queries_and_any_number_of_heads(backend):
    for heads, dim in [(1, 1), (3, 256), (97, 17), (256, 31)]:
        check(*problem(backend, 1, 40, 200, heads, dim), 30)
    q, k, weights = problem(backend, 1, 3, 200, dtype=E4M3)
    check(q, k, weights.float(), 30, key_scales=torch.ones(1, 200))


@two_backends
def test_on_real_numbers_only_a_near_tie_can_differ_from_float64(backend):
    q, k, weights = random_problem(backend, 2, 3, 3000)
    indices = select_keys(q, k, weights, 200)[:, :, 0].long().cpu()
    assert (indices.diff() > 0).all() and (indices >= 0).all()
    scores = reference.key_scores(q, k, weights).cpu()
    worst_chosen = scores.gather(2, indices).amin(2)
    best_left = scores.scatter(2, indices, -INF).amax(2)
    assert (best_left - worst_chosen).max() <= 2**-20 * scores.abs().max()


@two_backends
def test_among_ties_the_lower_index_wins(backend):
    q, k, weights = random_problem(backend, 1, 3, 1200)
    first = torch.arange(50, dtype=torch.int32).expand(1, 3, 1, 50)
    assert_same(
        select_keys(q, k[:, :1].expand_as(k), weights, 50), first
    )  # no key's bits depend on its place
    assert_same(select_keys(q.abs(), -k.abs(), weights, 50), first)  # zeros of both signs
    assert_same(select_keys(q, k, weights, 50, softmax_scale=0), first)


@two_backends
def test_a_score_that_is_not_finite_ranks_above_all_others(backend):
    q, k, weights = problem(backend, 1, 4, 200)
    bad_keys = [17, 80, 199]
    clean = reference.select_keys(
        q, k.index_fill(1, backend.tensor(bad_keys, torch.int64), 0), weights.abs(), 7
    )
    k[0, bad_keys, 3] = backend.tensor([NAN, INF, -INF])
    q[0, 2, 5, 0] = NAN
    weights[0, 3, 0] = -INF
    chosen = select_keys(q, k, weights.abs(), 10)[0, :, 0].tolist()
    assert chosen[:2] == [sorted(own + bad_keys) for own in clean[0, :2, 0].tolist()]
    assert chosen[2:] == [list(range(10))] * 2


@two_backends
def test_scores_of_any_magnitude(backend):
    q, k, weights = problem(backend, 1, 3, 300)
    for factor in (2.0**-100, 2.0**100):
        check(q, k, weights.float() * factor, 20)
    check(q, k * 2.0 ** integers(backend, 1, 300, 1, reach=60), weights, 150)


@two_backends
def test_a_query_s_result_does_not_depend_on_its_neighbours(backend):
    """The keys differ in their last bits, so another order of summing would choose others."""
    q, k, weights = random_problem(backend, 3, 9, 300)
    k[:, :, 1:] = k[:, :1, 1:].clone()
    k[:, :, 0] *= 2.0**-18
    together = select_keys(q, k, weights, 100)
    for sequence, query in [(0, 0), (1, 3), (2, 8)]:
        own = slice(sequence, sequence + 1), slice(query, query + 1)
        assert_same(select_keys(q[own], k[own[0]], weights[own], 100), together[own])


@two_backends
@pytest.mark.parametrize("sizes", [(0, 3, 5, 2), (2, 0, 5, 2), (2, 3, 0, 2), (2, 3, 5, 0)])
def test_empty_inputs(backend, sizes, launches):
    batch, queries, keys, count = sizes
    indices = select_keys(*problem(backend, batch, queries, keys), count)
    assert_same(indices, torch.full((batch, queries, 1, count), -1, dtype=torch.int32))
    assert not launches


class Batch:
    """Sequences of different lengths, in each way of storing them. All unused memory holds NaN."""

    def __init__(self, backend, queries, keys):
        self.backend = backend
        self.sequences = [problem(backend, 1, *lengths) for lengths in zip(queries, keys, strict=True)]
        self.scales = [integers(backend, 1, length, dtype=F32) for length in keys]
        self.keys = keys
        self.edges = list(accumulate(queries, initial=1))  # a token before the sequences, and two after

    def queries(self):
        q, weights = (torch.cat([own[i][0] for own in self.sequences]) for i in (0, 2))
        q, weights = (torch.cat([x[:1] * NAN, x, x[:2] * NAN]) for x in (q, weights))
        return dict(q=q, weights=weights, cu_seqlens_q=int32(self.backend, self.edges))

    def packed(self):
        k = torch.cat([own[1][0] for own in self.sequences])
        edges = int32(self.backend, list(accumulate(self.keys, initial=0)))
        return dict(k=k, cu_seqlens_k=edges, key_scales=torch.cat(self.scales, 1)[0])

    def cached(self):
        capacity = (max(self.keys) // PAGE + 2) * PAGE
        k = self.backend.tensor(torch.full((len(self.keys), capacity, DIM), NAN))
        scales = k[..., 0].float().clone()
        for number, length in enumerate(self.keys):
            k[number, :length] = self.sequences[number][1][0]
            scales[number, :length] = self.scales[number][0]
        return dict(k=k, seqused_k=int32(self.backend, self.keys), key_scales=scales)

    def paged(self):
        cached = self.cached()
        k, scales = cached["k"].view(-1, PAGE, DIM), cached["key_scales"].view(-1, PAGE)
        order = torch.randperm(len(k))
        table = order.argsort().view(len(self.keys), -1)
        for number, length in enumerate(self.keys):
            table[number, -(-length // PAGE) :] = -7  # an unused entry may be anything
        return cached | dict(k=k[order], key_scales=scales[order], block_table=int32(self.backend, table))

    def paged_with_boundaries(self):
        return self.paged() | dict(seqused_k=None, cu_seqlens_k=self.packed()["cu_seqlens_k"])

    def expected(self, count, **options):
        indices = torch.full((self.edges[-1] + 2, 1, count), -1, dtype=torch.int32)
        for (start, stop), own, scales in zip(pairwise(self.edges), self.sequences, self.scales, strict=True):
            indices[start:stop] = reference.select_keys(*own, count, key_scales=scales, **options)[0]
        return indices


@on("cpu", *GPUS)
@pytest.mark.parametrize("storage", [Batch.packed, Batch.cached, Batch.paged, Batch.paged_with_boundaries])
@exhaustive_except(
    dict(backend="cpu", storage=Batch.packed), dict(backend=["cpu", "sm_80"], storage=Batch.paged)
)
def test_random_packed_queries_with_any_keys(backend, storage, small_scratch):
    rng = random.Random(1)
    for _ in range(12 if backend.is_cpu else 3):
        queries = [3, *(rng.choice([0, 1, 1, 2, 9]) for _ in range(rng.randint(0, 5)))]
        keys = [rng.choice([0, 1, 5, PAGE, 130, 270]) for _ in queries]
        batch = Batch(backend, queries, keys)
        causal = rng.random() < 0.7
        bounds = rng.choice([{}, dict(max_seqlen_q=max(queries), max_seqlen_k=max(keys))])
        indices = select_keys(**batch.queries(), **storage(batch), count=12, causal=causal, **bounds)
        assert_same(indices, batch.expected(12, causal=causal))


@two_backends
@exhaustive_except(backend="cpu")
def test_dense_queries_with_paged_keys(backend):
    batch = Batch(backend, [2, 2, 2], [100, 0, 1100])
    q, weights = (torch.cat([own[i] for own in batch.sequences]) for i in (0, 2))
    indices = select_keys(q, weights=weights, count=40, causal=True, **batch.paged())
    assert_same(indices.flatten(0, 1), batch.expected(40, causal=True)[1:-2])


@two_backends
@pytest.mark.parametrize(
    ("name", "place", "value"),
    [
        ("seqused_k", 1, -1),
        ("seqused_k", 1, 2**31 - 1),
        ("block_table", (1, 2), -1),
        ("block_table", (1, 0), 2**31 - 1),
        ("cu_seqlens_q", 2, 2**31 - 1),
        ("cu_seqlens_q", 2, -5),
        ("max_seqlen_k", None, 149),
    ],
)
def test_a_bad_index_raises_on_the_cpu_and_gives_no_keys_on_a_gpu(backend, guards, name, place, value):
    batch = Batch(backend, [2, 3], [60, 150])
    arguments = batch.queries() | batch.paged()
    if place is None:
        arguments[name] = value
    else:
        arguments[name][place] = value
    if backend.is_cpu:
        with pytest.raises(ValueError, match=name):
            select_keys(**arguments, count=5)
        return
    expected = batch.expected(5)
    expected[3:] = -1
    assert_same(select_keys(**arguments, count=5), expected)
    guards.check()


@two_backends
def test_no_length_count_or_scale_compiles_a_kernel(backend, launches):
    for sizes, count, scale in [((1, 1, 3), 1, 1.0), ((2, 5, 200), 64, -1.0), ((1, 2, 2000), 7, 0.0)]:
        select_keys(*problem(backend, *sizes), count, softmax_scale=scale, causal=count == 64)
    assert len({spec for spec, _ in launches}) == 2


@on(*ONE_GPU)
def test_one_query_s_keys_are_split_among_blocks(backend, monkeypatch):
    grids = []
    bind = gpu_plan.bind_groups
    monkeypatch.setattr(gpu_plan, "bind_groups", lambda *x, **y: grids.append(x[2]) or bind(*x, **y))
    check(*problem(backend, 1, 1, 4096), 16)
    assert [grid.tasks for grid in grids] == [32]


@on("cpu")
def test_the_number_of_threads_changes_nothing(backend, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    tensors = random_problem(backend, 2, 30, 5000)
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(select_keys(*tensors, 300, causal=True))
    assert_same(*results)


@on("cpu")
def test_memory_does_not_grow_with_the_queries(backend):
    def beyond_result(queries):
        tensors = random_problem(backend, 1, queries, 2**14)
        q, k, weights = (x.contiguous() for x in (tensors[0][:, :, :1], tensors[1], tensors[2][:, :, :1]))
        return peak_bytes(lambda: select_keys(q, k, weights, 4), q.device) - queries * 4 * 4

    assert beyond_result(512) == beyond_result(1536) < 17 * 2**20


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_90a", "sm_100", "sm_120"])
@pytest.mark.parametrize(
    ("dtype", "k_dtype", "heads", "dim"),
    [
        (BF16, BF16, 64, 128),
        (BF16, E4M3, 32, 128),
        (F16, F16, 4, 128),
        (BF16, BF16, 100, 256),
        (F32, F32, 64, 128),
    ],
)
@exhaustive_except(arch="sm_80", dtype=BF16, heads=64)
def test_no_kernel_spills(arch, dtype, k_dtype, heads, dim, launches):
    q, k = torch.ones(1, heads, dim, dtype=dtype), torch.ones(1, 1, dim).to(k_dtype)
    edges = torch.tensor([0, 1], dtype=torch.int32)
    paged = dict(cu_seqlens_q=edges, seqused_k=edges[1:], block_table=edges[None, :1])
    with emulated(arch):
        select_keys(q, k, q[..., 0], 1, key_scales=torch.ones(1, 1), **paged)
    assemblies = {isinstance(spec, KeyScoresSpec): assemble(spec, arch) for spec, _ in launches}
    assert [each.spilled_bytes for each in assemblies.values()] == [0, 0]
    assert any(opcode.startswith("HMMA") for opcode in assemblies[True].opcodes)


@on("cpu")
def test_sparse_attention_takes_the_indices(backend):
    indexer = problem(backend, 2, 40, 40)
    q, k, v = backend.randn(3, 2, 40, 2, 16)
    listed = reference.select_keys(*indexer, 6, causal=True)
    keeps = (listed[..., None] == torch.arange(40)).any(3).transpose(1, 2)
    out = sparse_attention(q, k, v, select_keys(*indexer, 6, causal=True))
    torch.testing.assert_close(out, reference.attention(q, k, v, attn_mask=keeps)[0].float())


@on("cpu")
def test_inputs_that_require_gradients_and_autocast(backend):
    q, k, weights = problem(backend, 2, 3, 70)
    expected = reference.select_keys(q, k, weights, 5)
    leaves = [x.clone().requires_grad_() for x in (q, k, weights)]
    compiled = torch.compile(select_keys, fullgraph=True, dynamic=True, backend="aot_eager")
    for function in (select_keys, select_keys, compiled):
        assert_same(function(*leaves, 5), expected)
    with torch.autocast("cpu"):
        assert_same(
            select_keys(q.bfloat16(), k, weights.bfloat16(), 5), expected
        )  # q takes the cache's dtype


@on("cpu")
def test_one_compiled_graph_serves_all_packed_batches(backend):
    torch.compiler.reset()
    compiled = torch.compile(select_keys, fullgraph=True, dynamic=True, backend="aot_eager")
    with (
        torch._dynamo.config.patch(error_on_recompile=True),
        torch.fx.experimental._config.patch(use_duck_shape=False),
    ):
        for queries, keys, count in [([2, 3], [60, 150], 5), ([4, 1, 6], [200, 30, 7], 9)]:
            batch = Batch(backend, queries, keys)
            indices = compiled(**batch.queries(), **batch.paged(), count=count, max_seqlen_k=max(keys))
            assert_same(indices, batch.expected(count))


@on("cpu")
def test_opcheck(backend):
    q, k, weights = problem(backend, 2, 3, 70)
    tensors = dict(q=q.requires_grad_(), k=k[:, :, None], weights=weights)
    absent = dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k", "seqused_k", "block_table", "key_scales"])
    bounds = dict(max_seqlen_q=UNBOUNDED, max_seqlen_k=UNBOUNDED)
    opcheck(ops.select_keys, **tensors, count=5, scale=0.5, causal=True, **bounds, **absent)


@quick
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (dict(q=torch.ones(3, 4, 8)), ValueError, r"q must be \(batch, queries, heads, dim\)"),
        (dict(k=torch.ones(2, 5, 1, 8)), ValueError, r"k must be \(batch, keys, dim\)"),
        (dict(k=torch.ones(1, 5, 8)), ValueError, "k must have q's batch size 2"),
        (dict(k=torch.ones(2, 5, 9)), ValueError, "k must have q's head dimension 8"),
        (dict(k=torch.ones(2, 5, 8).half()), TypeError, "k is torch.float16 but q is"),
        (dict(k=torch.ones(2, 1, 8).expand(2, 2**24 + 1, 8)), ValueError, "up to 16777216 keys"),
        (dict(q=torch.ones(2, 3, 4, 8).double()), TypeError, "q is torch.float64"),
        (dict(q=torch.ones(2, 3, 4, 257)), ValueError, "q's head dimension must be from 1 to 256"),
        (dict(q=torch.ones(2, 3, 257, 8)), ValueError, "from 1 to 256 heads"),
        (dict(weights=None), TypeError, "weights must be a torch.Tensor"),
        (dict(weights=torch.ones(2, 3, 1)), ValueError, "weights must have one value per query and head"),
        (dict(key_scales=torch.ones(2, 4)), ValueError, "key_scales must have one value per key"),
        (dict(count=-1), ValueError, "count must be from 0"),
        (dict(count=2.0), TypeError, "count must be an integer"),
        (dict(softmax_scale=NAN), ValueError, "softmax_scale must be from"),
        (dict(max_seqlen_k=4), ValueError, "max_seqlen_k must be at least the 5 keys"),
        (dict(seqused_k=torch.ones(2, dtype=torch.int64)), TypeError, "seqused_k is torch.int64"),
        (
            dict(block_table=torch.zeros(3, 1, dtype=torch.int32)),
            ValueError,
            "block_table must have q's batch",
        ),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = dict(q=torch.ones(2, 3, 4, 8), k=torch.ones(2, 5, 8), weights=torch.ones(2, 3, 4), count=2)
    with pytest.raises(error, match=message):
        select_keys(**arguments | changes)
