"""`attention_weights`, `attention_statistics` and `return_max_score`, against float64."""

import random

import pytest
import torch
import torch.nn.functional as F

from attention import (
    attention_statistics,
    attention_weights,
    flash_attn_func,
    flash_attn_varlen_func,
    reference,
    weight_ops,
)
from attention.api.arguments import Options, dense_problem
from attention.kernels.gpu.specs import CudaSpec
from attention.problem import arguments_of
from benchmarks import sass
from benchmarks.memory import peak_bytes
from fused_softmax.runtime.targets import Gpu
from fused_softmax.tools.precompile import kernels_of
from tests.attention.problems import boundaries, inputs, int32
from tests.support import (
    GPUS,
    INF,
    NAN,
    ONE_GPU,
    assert_as_promised,
    exhaustive,
    exhaustive_except,
    on,
    opcheck,
    quick,
    quick_for,
    surrounded_by_nan,
)

LEARNED = ("alibi_slopes", "attn_mask", "learnable_sink", "table")


def q_and_k(backend, queries, keys, **sizes):
    return inputs(backend, queries, keys, **{"heads": 4, "batch": 2, **sizes})[:2]


def with_table(table=None, **options):
    """The options with a score_mod that learns `table`, and reads every index."""
    if table is None:
        return options
    return options | {"score_mod": lambda s, b, h, i, j: s * (1 + b) + table[h, (i - j) % table.shape[1]]}


def formula(q, k, queries=slice(None), deterministic=False, **options):
    return reference.weights_and_lse(q, k, dtype=q.dtype, **options)[0][:, :, queries]


def statistics_formula(q, k, dtype, queries=slice(None), **options):
    *per_query, _ = reference.statistics(q, k, dtype=dtype, **options)
    weights = reference.weights_and_lse(q, k, dtype=dtype, **options)[0]
    return *(x[:, :, queries] for x in per_query), weights[:, :, queries].sum(2)


def check_weights(q, k, ours=attention_weights, theirs=formula, **options):
    """Checks the weights and every gradient, and returns the weights."""
    learned = {name: x for name, x in options.items() if name in LEARNED and x.is_floating_point()}
    upstream = []

    def results(function, dtype=None):
        leaves = {"q": q, "k": k, **learned}
        leaves = {name: x.detach().to(dtype or x.dtype).requires_grad_() for name, x in leaves.items()}
        weights = function(**with_table(**options | leaves))
        upstream.append(torch.randn(weights.shape).to(q))
        grads = torch.autograd.grad(weights, list(leaves.values()), upstream[0].to(weights.dtype))
        return dict(zip(["weights", *leaves], [weights, *grads], strict=True))

    actual, exact, plain = results(ours), results(theirs, torch.float64), results(theirs, q.dtype)
    assert actual["weights"].dtype == q.dtype
    for name, result in actual.items():
        assert result.shape == exact[name].shape
        assert_as_promised(result, exact[name], plain[name], 2 if name == "weights" else 3, name)
    return actual["weights"]


def check_statistics(q, k, ours=attention_statistics, theirs=statistics_formula, **options):
    """They are float32 for any inputs, so that is the dtype of the formula to beat."""
    options = with_table(**options)
    actual = ours(q, k, **options)
    exact, plain = (theirs(q, k, dtype, **options) for dtype in (torch.float64, torch.float32))
    for name, *sides in zip(actual._fields, actual, exact, plain, strict=True):
        assert sides[0].dtype == torch.float32 and sides[0].shape == sides[1].shape
        assert_as_promised(*sides, what=name)
    return actual


def every_option(backend, queries, keys):
    return dict(
        window_size=(50, 9),
        attention_chunk=60,
        softcap=4.0,
        alibi_slopes=backend.tensor([0.01, 0.02, 0.03, 0.04], torch.float32),
        learnable_sink=backend.randn(2, 4, queries),
        attn_mask=backend.randn(4, queries, keys).masked_fill(backend.randn(queries, 1) > 1, -INF),
        table=backend.randn(4, 7),
        mask_mod=lambda b, h, i, j: (i + j + h) % 5 != 0,
    )


@quick_for(backend="cpu")
def test_causal_with_rows_that_see_no_key(backend):
    q, k = map(surrounded_by_nan, q_and_k(backend, 150, 131))
    weights = check_weights(q, k, causal=True)
    statistics = check_statistics(q, k, causal=True)
    assert not weights[:, :, :19].any() and not weights.triu(-18).any()
    assert (statistics.max_score[:, :, :19] == -INF).all() and not statistics.entropy[:, :, :20].any()


@pytest.mark.parametrize("queries", [None, [69, 3, -2, 3, 40]], ids=["all", "chosen"])
@on("cpu", *ONE_GPU)
@exhaustive_except(backend="cpu", queries=[[69, 3, -2, 3, 40]])
def test_every_option_at_once(backend, queries):
    options = every_option(backend, 70, 133) | ({"queries": queries} if queries else {})
    check_weights(*q_and_k(backend, 70, 133), **options)
    check_statistics(*q_and_k(backend, 70, 133), **options)


@on("cpu", *ONE_GPU)
@exhaustive_except(backend="cpu")
def test_chosen_queries_keep_their_positions(backend):
    q, k = q_and_k(backend, 150, 140)
    for queries in (slice(-20, None), slice(1, 140, 2), int32(backend, [149, 0, -100, 77, 77]), slice(0), []):
        check_weights(q, k, queries=queries, window_size=(30, 2))
    k = k.index_fill(1, torch.arange(100, device=k.device), NAN).requires_grad_()  # behind every window
    weights = attention_weights(q[:, :9].requires_grad_(), k, queries=[8, 0], window_size=(30, 2))
    assert weights.isfinite().all() and torch.autograd.grad(weights.square().sum(), k)[0].isfinite().all()


@on("cpu", *ONE_GPU)
@exhaustive_except(backend="cpu")
def test_seeded_random_problems(backend):
    """Lengths, heads and bands are run-time values, so these share a few kernels."""
    rng = random.Random(0)
    for _ in range(25 if backend.is_cpu else 10):
        queries, keys = (rng.choice([1, 2, rng.randint(3, 300)]) for _ in range(2))
        kv_heads = rng.randint(1, 2)
        sizes = dict(batch=rng.randint(1, 2), kv_heads=kv_heads, heads=kv_heads * rng.randint(1, 3))
        q, k = q_and_k(backend, queries, keys, dim=rng.randint(1, 80) if backend.is_cpu else 64, **sizes)
        options = dict(window_size=[rng.choice([-1, rng.randint(1, 100)]) for _ in range(2)])
        options["softmax_scale"] = rng.uniform(0.05, 0.3)
        if rng.random() < 0.4:
            options["queries"] = [rng.randrange(-queries, queries) for _ in range(rng.randint(1, 90))]
        check_weights(q, k, **options)
        check_statistics(q, k, **options)


@pytest.mark.parametrize(
    ("dtype", "dim"),
    [
        (torch.float16, 128),
        (torch.bfloat16, 20),
        (torch.float32, 64),
        (torch.bfloat16, 576),
        (torch.float32, 576),
    ],
    ids=str,
)
@on("cpu", *ONE_GPU)
@exhaustive
def test_other_dtypes_and_heads(backend, dtype, dim):
    q, k = q_and_k(backend, 70, 99, dim=dim, dtype=dtype, batch=1, heads=2)
    check_weights(q, k, causal=True)
    check_statistics(q, k, causal=True)


def packed_and_one_by_one(lengths, device):
    """Returns the options of a packed call, and a function that cuts its q and k into dense sequences."""
    queries, keys = zip(*lengths, strict=True)
    edges = dict(cu_seqlens_q=boundaries(queries, device), cu_seqlens_k=boundaries(keys, device))

    def sequences(q, k):
        return zip(
            q[None, : sum(queries)].split(queries, 1), k[None, : sum(keys)].split(keys, 1), strict=True
        )

    return edges | dict(max_seqlen_q=max(queries) + 1, max_seqlen_k=max(keys)), sequences


@on("cpu", *ONE_GPU)
@exhaustive_except(backend="cpu")
def test_packed_sequences_with_sinks(backend):
    packing, sequences = packed_and_one_by_one([(70, 90), (0, 5), (9, 0), (130, 66)], backend.device)
    q, k = backend.randn(209 + 3, 4, 64), backend.randn(161 + 2, 2, 64)
    options = dict(causal=True, learnable_sink=backend.randn(4) + 3)

    def weights(q, k, **options):
        own = [formula(*each, **options) for each in sequences(q, k)]
        return torch.cat([F.pad(x, (0, 90 - x.shape[3], 0, 131 - x.shape[2])) for x in own])

    def statistics(q, k, dtype, **options):
        own = zip(*(statistics_formula(*each, dtype, **options) for each in sequences(q, k)), strict=True)
        spare = [(3, -INF), (3, -INF), (3, 0), (2, 0)]
        return [
            F.pad(torch.cat(x, 2)[0], (0, n), value=fill) for x, (n, fill) in zip(own, spare, strict=True)
        ]

    check_weights(q, k, lambda **given: attention_weights(**given, **packing), weights, **options)
    expected = check_statistics(
        q, k, lambda *qk, **given: attention_statistics(*qk, **given, **packing), statistics, **options
    )
    _, lse, max_score = flash_attn_varlen_func(
        q, k, k, **packing, **options, return_lse=True, return_max_score=True
    )
    torch.testing.assert_close((max_score, lse), expected[:2])


@on("cpu", *ONE_GPU)
@exhaustive
def test_dropout_drops_what_the_forward_drops(backend):
    q, k, v = inputs(backend, 70, 90)

    def seeded(function):
        def call(*arguments, **options):
            with torch.random.fork_rng():
                torch.manual_seed(1)
                return function(*arguments, **options, dropout_p=0.3)

        return call

    def dropped(q, k, **options):
        return formula(q, k, **options, dropout_p=0.3, survivors=survivors)

    survivors = seeded(flash_attn_func)(q, k, v, return_attn_probs=True)[2] > 0
    check_weights(q, k, seeded(attention_weights), dropped)
    chosen = seeded(attention_weights)(q, k, queries=[66, 5])
    assert torch.equal(chosen > 0, survivors[:, :, [66, 5]])


@pytest.mark.parametrize("sink", [False, True])
@exhaustive_except(backend=["cpu", "sm_90a"], sink=True)
def test_the_forward_gives_the_true_max_score(backend, sink):
    """The scores climb, but too slowly for a conditional softmax to follow. The sink is above them all."""
    q, k, v = inputs(backend, 340, 333)
    q, k = q.abs(), k * 0.05 + backend.tensor(range(333))[:, None, None] / 1000
    options = dict(causal=True) | ({"learnable_sink": backend.tensor([50.0, -50.0])} if sink else {})
    leaves = [x.requires_grad_() for x in (q, k, v)]
    out, max_score = flash_attn_func(*leaves, **options, return_max_score=True)
    exact, plain = (
        reference.statistics(q, k, dtype=each, **options)[0] for each in (torch.float64, torch.float32)
    )
    assert_as_promised(max_score, exact, plain)
    assert (max_score[:, :, :7] == -INF).all() and not max_score.requires_grad

    without = flash_attn_func(*leaves, **options)
    assert torch.equal(out, without)
    if backend.is_cpu:
        assert all(map(torch.equal, *(torch.autograd.grad(x.square().sum(), leaves) for x in (out, without))))


@on("cpu", *ONE_GPU)
def test_huge_scores_and_nan(backend):
    q, k = q_and_k(backend, 20, 70, batch=1)
    check_statistics(q * 300, k * 300)
    assert (attention_weights(q * 300, k * 300).amax(-1) == 1).all()
    q[0, 3, 1, 5] = NAN
    statistics = attention_statistics(q, k)
    for x in (*statistics[:3], attention_weights(q, k).sum(-1)):
        assert x.isnan().nonzero().tolist() == [[0, 1, 3]]
    assert statistics.key_mass[0].isnan().all(-1).tolist() == [False, True, False, False]


@on("cpu", *ONE_GPU)
def test_key_mass_is_repeatable_when_workers_take_several_tiles(backend):
    q, k = q_and_k(backend, 33 * 64 + 5, 70, batch=1, heads=1, kv_heads=1)
    assert torch.equal(check_statistics(q, k).key_mass, attention_statistics(q, k).key_mass)


def test_a_loss_whose_slope_is_infinite_at_masked_weights():
    def gradient(q, k, weights_of):
        return torch.autograd.grad(torch.special.entr(weights_of(q.requires_grad_(), k)).sum(), q)[0]

    q, k = torch.randn(2, 1, 70, 2, 16)
    actual = gradient(q, k, lambda *qk: attention_weights(*qk, causal=True))
    exact, plain = (
        gradient(q.detach().to(dtype), k.to(dtype), lambda *qk: formula(*qk, causal=True).clamp_min(1e-30))
        for dtype in (torch.float64, torch.float32)
    )
    assert_as_promised(actual, exact, plain, 3)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_empty_dimensions(backend, batch, queries, keys):
    q, k = q_and_k(backend, queries, keys, batch=batch)
    sink = backend.randn(4)
    check_weights(q, k, learnable_sink=sink)
    statistics = check_statistics(q, k, learnable_sink=sink)
    _, max_score = flash_attn_func(q, k, k, learnable_sink=sink, return_max_score=True)
    assert torch.equal(max_score, statistics.max_score)


def test_memory_is_the_result_and_no_more():
    q, k = torch.randn(2, 1, 2048, 1, 64, requires_grad=True)
    cpu, quadratic = q.device, 4 * 2048**2
    assert peak_bytes(lambda: attention_weights(q, k), cpu) < 1.01 * quadratic
    assert peak_bytes(lambda: attention_weights(q, k, queries=[5, 9]), cpu) < 0.01 * quadratic
    assert peak_bytes(lambda: attention_statistics(q, k), cpu) < 0.03 * quadratic
    assert peak_bytes(lambda: attention_weights(q, k).sum().backward(), cpu) < 1.3 * quadratic


@on(*ONE_GPU)
@exhaustive
def test_bad_indices_give_nan_on_a_gpu_and_stay_in_bounds(backend, guards):
    q, k = q_and_k(backend, 9, 70)
    weights = attention_weights(q, k, queries=backend.tensor([2, 9, -10, 2**40], torch.int64))
    assert weights.isnan().all(-1).all(1).tolist() == [[False, True, True, True]] * 2

    q, k, sink = backend.randn(100, 4, 64), backend.randn(100, 2, 64), backend.randn(4)
    for edges, are_bad in [([0, 20, 100], [False, True]), ([0, 20, 10, 30], [True, False, True])]:
        packing = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), int32(backend, edges))
        weights = attention_weights(q, k, **packing, max_seqlen_q=20, max_seqlen_k=20, learnable_sink=sink)
        assert weights.isnan().flatten(1).any(1).tolist() == are_bad
    assert attention_statistics(q, k, **packing, learnable_sink=sink).max_score[:, :30].isnan().all()
    assert (
        flash_attn_varlen_func(q, k, k, **packing, learnable_sink=sink, return_max_score=True)[1]
        .isnan()
        .all()
    )
    guards.check()


@exhaustive
def test_a_mod_that_indexes_outside_is_an_error_and_a_nan_counts_no_mass_twice():
    (q, k), table = torch.randn(2, 1, 9, 2, 8), torch.randn(9)
    with pytest.raises(IndexError, match="indexes outside a captured tensor"):
        attention_statistics(q, k, score_mod=lambda s, b, h, i, j: s + table[i + j])
    q[0, 0, 0, 0] = NAN
    key_mass = attention_statistics(q, k, score_mod=lambda s, b, h, i, j: s + table[j]).key_mass
    assert key_mass[0, 1].sum() == pytest.approx(9)


def test_the_derivatives_that_do_not_exist_are_errors():
    q = torch.randn(1, 5, 2, 8, requires_grad=True)
    with pytest.raises(NotImplementedError, match="attention_statistics has no derivative"):
        (q.sum() + attention_statistics(q, q).entropy.sum()).backward()
    (gradient,) = torch.autograd.grad(attention_weights(q, q).square().sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="weights have no second derivative"):
        gradient.square().sum().backward()


EDGES = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), torch.tensor([0, 5], dtype=torch.int32))
PACKED = dict(q=torch.ones(5, 2, 8), k=torch.ones(5, 2, 8), **EDGES)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"queries": [5]}, IndexError, "queries must hold positions from -5 to 4"),
        ({"queries": torch.tensor([-(2**32)])}, IndexError, "queries must hold positions from -5 to 4"),
        ({"queries": 3}, TypeError, "queries must be a slice, or a list"),
        ({"queries": [1.0]}, TypeError, "each of queries must be an integer"),
        ({"queries": torch.ones(5, dtype=torch.bool)}, TypeError, "queries is torch.bool"),
        ({"queries": torch.ones(1, 2, dtype=torch.int64)}, ValueError, r"queries must be \(chosen\)"),
        ({"queries": slice(None, None, -1)}, ValueError, "queries must have a positive step"),
        ({"k": torch.ones(1, 5, 2, 9)}, ValueError, "k must have q's head dimension"),
        ({"k": torch.ones(5, 2, 8)}, ValueError, r"k must be \(batch, seq, heads, dim\)"),
        ({"max_seqlen_k": 5}, ValueError, "are for packed sequences"),
        ({"cu_seqlens_k": EDGES["cu_seqlens_k"]}, ValueError, "need cu_seqlens_q and cu_seqlens_k"),
        (PACKED, ValueError, "are the sizes of packed sequences' weights"),
        (PACKED | dict(max_seqlen_q=4, max_seqlen_k=5), ValueError, "max_seqlen_q must be at least"),
        (
            PACKED | dict(max_seqlen_q=5, max_seqlen_k=5, queries=[0]),
            ValueError,
            "queries goes with no packed",
        ),
    ],
)
@quick
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        attention_weights(**dict.fromkeys("qk", torch.ones(1, 5, 2, 8)) | options)


@quick
def test_return_max_score_is_honoured_or_refused():
    q, x = torch.ones(1, 5, 2, 8), PACKED["q"]
    with pytest.raises(ValueError, match="return_max_score goes with no return_attn_probs"):
        flash_attn_func(q, q, q, return_attn_probs=True, return_max_score=True)
    with pytest.raises(ValueError, match="return_max_score goes with no"):
        flash_attn_varlen_func(x, x, x, **EDGES, out=x.clone(), return_max_score=True)
    with pytest.raises(ValueError, match="return_max_score is for training"):
        flash_attn_varlen_func(x, x, x, **EDGES, k_descale=torch.ones(1, 2), return_max_score=True)


@exhaustive
def test_opcheck():
    q, k = torch.randn(2, 2, 5, 2, 8)
    arguments = arguments_of(dense_problem(Options(causal=True), q, k, k))
    del arguments["v"]
    arguments |= dict(query_positions=torch.arange(5).int(), all_positions=torch.arange(9).int())
    opcheck(weight_ops.statistics, **arguments)
    opcheck(weight_ops.weights, **arguments | dict(q=q.clone().requires_grad_()))


@pytest.mark.parametrize("arch", [each for each in GPUS if each != "cuda"])
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("kind", ["causal", "chosen", "packed", "bias", "many"])
@exhaustive_except(arch="sm_80", dim=64, kind="causal")
def test_no_kernel_spills(arch, dim, kind):
    q = torch.zeros(1, 256, 2, dim, dtype=torch.bfloat16, requires_grad=True)
    packing, _ = packed_and_one_by_one([(256, 256)], "cpu")
    bias = torch.zeros(256, 256, dtype=q.dtype)
    many = dict(softcap=30.0, alibi_slopes=torch.ones(2), attn_mask=bias > 0, learnable_sink=torch.ones(2))
    options = dict(causal={}, chosen={"queries": [1]}, packed=packing, bias={"attn_mask": bias}, many=many)[
        kind
    ]

    def calls():
        x = q[0] if kind == "packed" else q
        attention_weights(x, x, causal=True, **options).sum().backward()
        attention_statistics(x, x, causal=True, **options)
        if kind == "causal":
            flash_attn_func(*[x.detach()] * 3, return_max_score=True)

    specs = [spec for spec in kernels_of(calls, Gpu.named(arch)) if isinstance(spec, CudaSpec)]
    assert len(specs) >= 4
    assert [(spec, n) for spec in specs if (n := sass.assemble(spec, arch).spilled_bytes)] == []
