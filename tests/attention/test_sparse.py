"""Sparse attention is attention under the mask that keeps the named keys."""

import random
from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from attention import flash_attn_func, merge_attention_states, ops, reference, sparse_attention
from attention.api.arguments import Options, dense_problem
from attention.kernels.gpu.specs import CudaSpec
from attention.problem import arguments_of
from benchmarks import sass
from fused_softmax.runtime.targets import Gpu
from fused_softmax.tools.precompile import kernels_of
from tests.attention.problems import boundaries, inputs, int32, random_gradients, with_gradients
from tests.support import (
    BACKENDS,
    GPUS,
    INF,
    NAN,
    Sweep,
    assert_accurate,
    assert_values,
    exhaustive_except,
    on,
    opcheck,
    quick,
    quick_for,
)

FLOAT8 = torch.float8_e4m3fn


def random_indices(q, keys, chosen, heads=1, block_size=1):
    """With repeats, in any order, and with a tenth that name no key."""
    blocks = -(-keys // block_size)
    return torch.randint(-1 - blocks // 10, blocks, (*q.shape[:2], heads, chosen), dtype=torch.int32).to(
        q.device
    )


def latent_inputs(backend, queries, keys, heads, dtype=None):
    q, k, _ = inputs(backend, queries, keys, 576, heads, kv_heads=1, dtype=dtype)
    return q, k, k[..., :512]


def check(q, k, v, indices, judge=assert_accurate, attend=sparse_attention, formula=None, **options):
    """Compares the results and the gradients with float64, and returns ours."""
    upstream = random_gradients(q, v)
    actual = with_gradients(partial(attend, indices=indices, return_lse=True), (q, k, v), options, *upstream)
    options.pop("deterministic", None)
    formula = partial(formula or reference.sparse_attention, indices=indices)
    exact, plain, single = (
        with_gradients(formula, (q, k, v), {**options, "dtype": dtype}, *upstream, dtype)
        for dtype in (torch.float64, q.dtype, torch.float32)
    )
    for name, result in actual.items():
        peer = single if name == "lse" else plain
        judge(result, exact[name], peer[name], 3 if name.startswith("d") else 2, name)
    return actual


def check_forward(out, q, k, v, indices, **options):
    exact, plain = (
        reference.sparse_attention(q, k, v, indices, dtype=dtype, **options)[0]
        for dtype in (torch.float64, q.dtype)
    )
    assert_accurate(out, exact, plain)


@pytest.mark.parametrize("group", [1, 16, 70])
@pytest.mark.parametrize("index_heads", [1, 2])
@quick_for(backend="cpu", group=70, index_heads=2)
def test_single_keys(backend, group, index_heads):
    q, k, v = inputs(backend, 3, 400, heads=2 * group, batch=2)
    check(q, k, v, random_indices(q, 400, 300, index_heads))


@pytest.mark.parametrize("block_size", [3, 16, 128, 1000])
def test_blocks_are_cut_by_the_diagonal_and_by_the_end(backend, block_size):
    q, k, v = inputs(backend, 5, 387, heads=32)  # the diagonal crosses the start of a block of each size
    indices = random_indices(q, 387, 400 // block_size + 1, 2, block_size)
    indices[0, :, 0, 0] = 386 // block_size
    for causal in (False, True):
        check(q, k, v, indices, block_size=block_size, causal=causal)


@exhaustive_except(backend="cpu")
def test_sinks_and_softcap(backend):
    q, k, v = inputs(backend, 4, 200, heads=32)
    indices = random_indices(q, 200, 90)
    indices[0, 1] = -1
    sink = backend.randn(32, dtype=torch.float32) + 3
    results = check(q, k, v, indices, learnable_sink=sink, softcap=2.0, softmax_scale=0.3)
    assert_values(results["lse"][0, :, 1], sink.cpu())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    "dims", [(20, 44), (128, 128), (192, 128), (256, 256), (280, 280), (512, 512)], ids=str
)
@exhaustive_except(backend="cpu", dtype=torch.float32)
def test_dtypes_and_head_dimensions(backend, dtype, dims):
    q, k, _ = inputs(backend, 2, 150, dims[0], heads=20, kv_heads=1, dtype=dtype)
    check(q, k, backend.randn(1, 150, 1, dims[1], dtype=dtype), random_indices(q, 150, 120))


@on(*BACKENDS, "sm_86")
@exhaustive_except(backend=["cpu", "sm_90a"])
def test_latent_heads(backend):
    q, k, v = latent_inputs(backend, 2, 300, heads=70)
    check(q, k, v, random_indices(q, 300, 250), softmax_scale=192**-0.5)


def test_a_repeated_index_counts_once_and_order_changes_no_bit(backend):
    q, k, v = inputs(backend, 2, 400, heads=32)
    once = torch.randperm(400, dtype=torch.int32)[:200].to(q.device)
    again = torch.cat([once, once[:70], once[:1].repeat(30), -once - 1])[torch.randperm(500)]
    expected, actual = (
        sparse_attention(q, k, v, x.expand(1, 2, 1, -1), return_lse=True) for x in (once, again)
    )
    assert all(map(torch.equal, actual, expected))


def test_keys_that_are_not_named_or_not_seen_are_never_read(backend):
    q, k, v = inputs(backend, 3, 300, heads=32)
    indices = random_indices(q, 150, 100) * 2 + 1  # the odd keys
    indices[..., 0] = 299
    indices[0, 2].masked_fill_(indices[0, 2] == 299, -1)  # only this query could see the last key
    upstream = random_gradients(q, v)
    attend = partial(sparse_attention, indices=indices, causal=True, deterministic=True, return_lse=True)
    expected = with_gradients(attend, (q, k, v), {}, *upstream)
    for x in (k, v):
        x[:, ::2] = x[:, 299] = NAN
    actual = with_gradients(attend, (q, k, v), {}, *upstream)
    assert all(map(torch.equal, actual.values(), expected.values()))
    assert not actual["dk"][:, ::2].any() and not actual["dv"][:, 299].any() and actual["dv"].any()


@pytest.mark.parametrize("chosen", [0, 5])
def test_a_query_with_no_key_gives_zero(backend, chosen):
    q, k, v = inputs(backend, 4, 2, heads=32)
    indices = int32(backend, [[-1] * 5, [0, 1, 0, 1, 0], [1] * 5, [-(2**31)] * 5])[None, :, None, :chosen]
    attend = partial(sparse_attention, indices=indices, causal=True, return_lse=True)
    results = with_gradients(attend, (q, k, v), {}, *random_gradients(q, v))
    assert_values(results.pop("lse"), -INF)
    for result in results.values():
        assert_values(result, 0)


@pytest.mark.parametrize("group", [2, 40])
@pytest.mark.parametrize("num_splits", [2, 7])
def test_splits(backend, group, num_splits):
    q, k, v = inputs(backend, 2, 900, heads=2 * group, batch=2)
    indices = random_indices(q, 900, 800, 2)
    indices[1, 0, :, 5:] = -1
    check_forward(sparse_attention(q, k, v, indices, num_splits=num_splits), q, k, v, indices)


def test_a_querys_bits_do_not_depend_on_the_batch_or_on_training(backend):
    q, k, v = inputs(backend, 3, 2000, heads=32, kv_heads=1, batch=2)
    indices = random_indices(q, 2000, 1200)
    alone = sparse_attention(q[1:, 2:], k[1:], v[1:], indices[1:, 2:])
    assert torch.equal(alone, sparse_attention(q.requires_grad_(), k, v, indices)[1:, 2:])


def test_a_window_and_a_chosen_set_merge(backend):
    q, k, v = inputs(backend, 4, 300, heads=32)
    chosen = random_indices(q, 200, 60)
    parts = [
        sparse_attention(q, k, v, chosen, return_lse=True),
        flash_attn_func(q, k, v, window_size=(49, 0), return_lse=True),
    ]
    window = torch.arange(296, 300)[:, None] - torch.arange(50)
    both = torch.cat([chosen, window[None, :, None].to(chosen)], -1)
    check_forward(merge_attention_states(*zip(*parts, strict=True))[0], q, k, v, both)


@exhaustive_except(backend=["cpu", "sm_80"])
def test_a_sequence_longer_than_one_window_of_the_bitmap(backend):
    keys = 2**20 + 300
    q = backend.randn(1, 1, 32, 64)
    k = v = torch.empty(1, keys, 1, 64, dtype=q.dtype, device=q.device)  # only the named pages take memory
    named = torch.cat([torch.randperm(2**20 - 1)[:80], torch.tensor([2**20 - 1, 2**20, keys - 1])]).to(
        q.device
    )
    k[0, named] = backend.randn(83, 1, 64)
    out = sparse_attention(q, k, v, named.int().view(1, 1, 1, -1))
    check_forward(out, q, k[:, named], v[:, named], torch.arange(83, device=q.device).view(1, 1, 1, -1))


@on(*GPUS)
def test_a_deterministic_backward_repeats(backend):
    q, k, v = inputs(backend, 20, 70, heads=8, kv_heads=1)
    indices = random_indices(q, 70, 100)
    with torch.random.fork_rng():
        first = check(q, k, v, indices, deterministic=True)
    assert all(map(torch.equal, first.values(), check(q, k, v, indices, deterministic=True).values()))


@on("cpu")
def test_random_problems(backend, guards):
    rng = random.Random(30)
    sweep = Sweep()
    for _ in range(40):
        kv_heads, keys, block_size = rng.randint(1, 3), rng.randint(2, 500), rng.choice([1, 1, 2, 7, 64])
        shape = (
            rng.randint(1, 6),
            keys,
            rng.choice([8, 33, 64]),
            kv_heads * rng.choice([1, 3, 16, 65]),
            kv_heads,
        )
        q, k, v = (guards.scattered(x, rng) for x in inputs(backend, *shape, batch=rng.randint(1, 2)))
        indices = random_indices(q, keys, rng.randint(8, 400), rng.choice([1, kv_heads]), block_size)
        check(
            q, k, v, guards.scattered(indices, rng), sweep, block_size=block_size, causal=rng.random() < 0.5
        )
        guards.check()
    sweep.check()


# Packed and paged keys

LENGTHS = [(3, 200), (0, 9), (2, 0), (4, 3), (1, 130)]  # each sequence's queries and keys


def packed_inputs(backend, block_size=1):
    """Each tensor has one slot, and two tokens at its end that are in no sequence."""
    queries, keys = zip(*LENGTHS, strict=True)
    q, k, v = inputs(backend, sum(queries) + 2, sum(keys) + 2, heads=32)
    lists = [random_indices(q[:, :n], length, 90, 2, block_size) for n, length in LENGTHS]
    return q, k, v, torch.cat([*lists, int32(backend, 10**6).expand(1, 2, 2, 90)], 1)


def each_sequence(q, k, v, indices, **options):
    queries, keys = ([*counts, 2] for counts in zip(*LENGTHS, strict=True))
    sequences = zip(
        q.split(queries, 1), k.split(keys, 1), v.split(keys, 1), indices.split(queries, 1), strict=True
    )
    outs, lses = zip(*(reference.sparse_attention(*own, **options) for own in sequences), strict=True)
    return torch.cat(outs, 1), torch.cat(lses, 2)


@exhaustive_except(backend=["cpu", "sm_80"])
def test_packed_sequences(backend):
    edges = [boundaries(counts, backend.device) for counts in zip(*LENGTHS, strict=True)]

    def packed(q, k, v, indices, **options):
        where = dict(cu_seqlens_q=edges[0], cu_seqlens_k=edges[1], max_seqlen_q=4, max_seqlen_k=200)
        return [x[None] for x in sparse_attention(q[0], k[0], v[0], indices[0], **where, **options)]

    check(*packed_inputs(backend), attend=packed, formula=each_sequence, causal=True)


def paged(x, table, page):
    """The sequences of a packed tensor in a pool of NaN."""
    pool = x.new_full((table.numel(), page, *x.shape[2:]), NAN)
    for pages, tokens in zip(table, x[0].split([keys for _, keys in LENGTHS] + [2]), strict=False):
        positions = torch.arange(len(tokens), device=x.device)
        pool[pages[positions // page], positions % page] = tokens
    return pool


@pytest.mark.parametrize(("page", "block_size"), [(1, 1), (16, 1), (16, 32), (48, 16), (5, 8)])
@pytest.mark.parametrize("num_splits", [0, 2])
@exhaustive_except(dict(backend="cpu"), dict(backend="sm_90a"), dict(block_size=1))
def test_paged_keys(backend, page, block_size, num_splits):
    q, k, v, indices = packed_inputs(backend, block_size)
    queries, keys = zip(*LENGTHS, strict=True)
    table = torch.randperm(5 * -(-200 // page), dtype=torch.int32).view(5, -1).to(q.device)
    options = dict(block_size=block_size, causal=True)
    where = dict(
        cu_seqlens_q=boundaries(queries, q.device), seqused_k=int32(backend, keys), block_table=table
    )
    pools = paged(k, table, page), paged(v, table, page)
    out = sparse_attention(q[0], *pools, indices[0], num_splits=num_splits, **where, **options)
    exact, plain = (each_sequence(q, k, v, indices, dtype=x, **options)[0] for x in (torch.float64, q.dtype))
    assert_accurate(out[None], exact, plain)


def test_a_cache_with_lengths_has_gradients(backend):
    q, k, v = inputs(backend, 2, 300, heads=32)
    indices = random_indices(q, 170, 200)

    def formula(q, k, v, **options):
        return reference.sparse_attention(q, k[:, :170], v[:, :170], **options)

    check(
        q,
        k,
        v,
        indices,
        attend=partial(sparse_attention, seqused_k=int32(backend, [170])),
        formula=formula,
        causal=True,
    )


@pytest.mark.parametrize("dim", [64, 576])
@exhaustive_except(dict(backend="cpu"), dict(backend="sm_90a", dim=64))
def test_8_bit_caches(backend, dim):
    q, k, v = inputs(backend, 2, 200, dim, heads=32, kv_heads=1, batch=2)
    k = k.to(FLOAT8)
    v = k[..., :512] if dim == 576 else v.to(FLOAT8)
    indices = random_indices(q, 200, 150)
    descale = backend.tensor([[0.5], [2.0]], torch.float32)
    out = sparse_attention(q, k, v, indices, k_descale=descale, v_descale=descale)
    check_forward(out, q, *(x.float() * descale[..., None, None] for x in (k, v)), indices)
    with pytest.raises(RuntimeError, match="has no backward"):
        sparse_attention(
            q.requires_grad_(), k, v, indices, k_descale=descale, v_descale=descale
        ).sum().backward()


# Bad values


def check_refused(backend, guards, call, is_bad, message):
    """The CPU raises. A GPU gives NaN for the queries that are bad, and for no other."""
    if backend.is_cpu:
        with pytest.raises(ValueError, match=message):
            call()
    else:
        nans = call().isnan().flatten(-2).flatten(0, -2).cpu()
        assert nans.all(1).tolist() == nans.any(1).tolist() == is_bad
        guards.check()


@pytest.mark.parametrize(
    ("bad", "block_size", "dtype"),
    [(100, 1, torch.int32), (2**31 - 1, 1, torch.int32), (7, 16, torch.int32), (2**32 + 5, 1, torch.int64)],
)
def test_an_index_past_the_sequence(backend, guards, bad, block_size, dtype):
    q, k, v = inputs(backend, 3, 100, heads=32)
    indices = backend.tensor([[1, 6], [2, bad], [3, -bad]], dtype)[None, :, None]
    call = partial(sparse_attention, q, k, v, indices, block_size=block_size, causal=True)
    check_refused(backend, guards, call, [False, True, False], rf"indices\[0, 1, 0\] holds {bad}, .* use -1")


@pytest.mark.parametrize(
    ("table", "edges", "lengths", "is_bad", "message"),
    [
        (
            [[0, -7, 1], [2, 99, 9]],
            [0, 1, 3],
            [48, 40],
            [False, False, True],
            r"block_table .* indices\[2, 0\]",
        ),
        ([[0, 0, 1], [2, 0, 3]], [0, 1, 3], [49, 40], [True, False, False], "seqused_k must hold"),
        ([[0, 0, 1], [2, 0, 3]], [0, 2, 1], [48, 40], [True, True, True], "cu_seqlens_q must hold"),
    ],
)
def test_a_bad_page_or_length(backend, guards, table, edges, lengths, is_bad, message):
    q, (k, v) = backend.randn(3, 32, 64), backend.randn(2, 4, 16, 2, 64)
    indices = int32(backend, [[0, 47], [15, -1], [3, 32]])[:, None]  # none names a key in the second page
    where = dict(block_table=table, cu_seqlens_q=edges, seqused_k=lengths)
    call = partial(
        sparse_attention, q, k, v, indices, **{name: int32(backend, x) for name, x in where.items()}
    )
    check_refused(backend, guards, call, is_bad, message)


@quick
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (dict(indices=torch.zeros(1, 3, 1, 4)), TypeError, "indices is torch.float32: use one of"),
        (dict(indices=None), TypeError, "indices must be a"),
        (dict(indices=torch.zeros(1, 3, 4).int()), ValueError, r"\(batch, queries, kv_heads or 1, chosen\)"),
        (dict(indices=torch.zeros(1, 1, 1, 4).int()), ValueError, r"start with q's \(1, 3\).*expand"),
        (dict(indices=torch.zeros(1, 3, 4, 4).int()), ValueError, "each of 2 KV heads, or 1, not 4"),
        (dict(block_size=0), ValueError, "block_size must be from 1"),
        (dict(cu_seqlens_k=torch.zeros(2).int()), ValueError, "pass cu_seqlens_q"),
        (dict(cu_seqlens_q=torch.zeros(2).int()), ValueError, r"\(total, kv_heads or 1, chosen\)"),
        (dict(block_table=torch.zeros(2, 1).int()), ValueError, "block_table must have q's batch size"),
        (dict(num_splits=-1), ValueError, "num_splits must be from 0"),
    ],
)
def test_bad_arguments(change, error, message):
    q, (k, v) = torch.randn(1, 3, 4, 8), torch.randn(2, 1, 9, 2, 8)
    with pytest.raises(error, match=message):
        sparse_attention(q, k, v, **dict(indices=torch.zeros(1, 3, 1, 4).int()) | change)


@pytest.mark.parametrize(
    "option", [dict(left=3), dict(attention_chunk=4), dict(alibi_slopes=torch.ones(1, 4))]
)
def test_the_op_refuses_an_option_that_reads_positions(option):
    q, (k, v) = torch.randn(1, 3, 4, 8), torch.randn(2, 1, 9, 2, 8)
    arguments = arguments_of(dense_problem(Options(), q, k, v)) | dict(indices=random_indices(q, 9, 4))
    with pytest.raises(NotImplementedError, match="sparse attention does not implement"):
        ops.attention(**arguments | option)


def test_opcheck_and_flops():
    q, (k, v) = torch.randn(1, 3, 32, 8, requires_grad=True), torch.randn(2, 1, 90, 2, 8)
    indices = random_indices(q, 90, 5, block_size=4)
    opcheck(
        ops.attention, **arguments_of(dense_problem(Options(block_size=4), q, k, v)) | dict(indices=indices)
    )
    with FlopCounterMode(display=False) as counter:
        sparse_attention(q, k, v, indices, block_size=4)
    assert counter.get_total_flops() == 2 * 3 * 32 * 20 * (8 + 8)


# What the GPU kernels load, and their registers


@on("sm_80", "sm_90a")
@pytest.mark.parametrize(("dim", "block_size"), [(64, 1), (64, 16), (576, 1)])
@exhaustive_except(dict(dim=64), dict(backend="sm_90a"))
def test_each_chosen_key_is_loaded_once_for_64_heads(backend, traffic, dim, block_size):
    q, k, v = latent_inputs(backend, 2, 800, 64) if dim == 576 else inputs(backend, 2, 800, 64, 64, 1)
    indices = random_indices(q, 800, 200 // block_size, block_size=block_size)
    sparse_attention(q.requires_grad_(), k, v, indices, block_size=block_size).sum().backward()
    keys = sum(len(row[row >= 0].unique()) for row in indices[0]) * block_size
    moved = [each["k"] + each["v"] for kind, each in traffic.items() if issubclass(kind, CudaSpec)]
    assert moved == [keys * 2 * (576 if dim == 576 else 2 * 64)] * 2  # in the forward, and in the backward


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("dim", [64, 128, 192, 256, 576])
@pytest.mark.parametrize("call", ["training", "blocks", "paged", "8 bits"])
@exhaustive_except(arch="sm_90a", dim=576, call="training")
def test_no_kernel_spills(arch, dim, call):
    q = torch.zeros(1, 1, 64, dim, dtype=torch.bfloat16)
    k = torch.zeros(1, 64, 1, dim, dtype=FLOAT8 if call == "8 bits" else q.dtype)
    v = k[..., :512] if dim == 576 else k.clone()
    index = torch.zeros(1, 1, 1, 1, dtype=torch.int32)

    def calls():
        if call in ("training", "blocks"):
            sparse_attention(
                q.requires_grad_(), k, v, index, block_size=64 if call == "blocks" else 1
            ).sum().backward()
        else:
            sparse_attention(q, k, v, index, block_table=index[0, 0], seqused_k=index[0, 0, 0])

    specs = [spec for spec in kernels_of(calls, Gpu.named(arch)) if isinstance(spec, CudaSpec)]
    assemblies = {spec.title: sass.assemble(spec, arch) for spec in specs}
    assert assemblies
    assert {
        title: (x.spilled_bytes, x.complaints)
        for title, x in assemblies.items()
        if x.spilled_bytes or x.complaints
    } == {}
