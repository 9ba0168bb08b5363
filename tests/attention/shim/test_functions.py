"""flash-attn 2's and 3's attention functions, public and private, against float64."""

import inspect
import random

import pytest
import torch

import attention
from attention import reference
from tests.attention.problems import boundaries
from tests.support import INF, Backend, assert_as_promised, exhaustive, exhaustive_except

CPU = Backend("cpu")


@pytest.fixture
def version2(patched):
    return patched("flash_attn.flash_attn_interface")


@pytest.fixture
def version3(patched):
    return patched("flash_attn_interface")


def randn(*shapes, backend=CPU):
    return [backend.randn(*shape).requires_grad_() for shape in shapes]


def assert_matches(actual, formula, inputs, dout=None):
    """`actual` is a result, and with `dout` its gradients too. `formula` takes the inputs in any dtype."""
    sides = []
    for dtype in (torch.float64, inputs[0].dtype):
        leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
        out = formula(*leaves)
        sides.append([out] if dout is None else [out, *torch.autograd.grad(out, leaves, dout.to(dtype))])
    for ours, exact, plain in zip(actual, *sides, strict=True):
        assert_as_promised(ours, exact, plain, factor=2 if dout is None else 3)


def assert_trains_like(out, formula, inputs):
    dout = torch.randn_like(out)
    assert_matches([out, *torch.autograd.grad(out, inputs, dout)], formula, inputs, dout)


def formula_with(**options):
    return lambda q, k, v: reference.attention(q, k, v, **options, dtype=q.dtype)[0]


def per_sequence(formula, queries, keys):
    def packed(q, k, v):
        sequences = zip(q.split(queries), k.split(keys), v.split(keys), strict=True)
        return torch.cat([formula(*(x[None] for x in sequence))[0] for sequence in sequences])

    return packed


def test_version_2_marks_an_empty_row_with_infinity(version2):
    q, k, v = randn((1, 5, 2, 64), (1, 3, 2, 64), (1, 3, 2, 64))
    window = torch.tensor([1, 0])
    out, lse, probabilities = version2.flash_attn_func(
        q, k, v, 0.0, None, False, window, return_attn_probs=True
    )
    ours = attention.flash_attn_func(q, k, v, window_size=(1, 0), return_lse=True)
    assert (lse[..., :2] == INF).all() and torch.equal(lse[..., 2:], ours[1][..., 2:])
    assert torch.equal(out, ours[0]) and probabilities.numel() == 0


def test_functions_that_transformers_calls_show_the_same_options(version2, version3):
    for module in (version2, version3):
        dense, packed = (
            inspect.signature(function).parameters.keys()
            for function in (module.flash_attn_func, module.flash_attn_varlen_func)
        )
        assert "learnable_sink" in dense and "s_aux" not in packed
    assert inspect.getfullargspec(version2.flash_attn_func).args[3] == "dropout_p"
    assert inspect.getfullargspec(version3.flash_attn_func).args[3] == "softmax_scale"


@pytest.mark.parametrize("version", [2, 3])
@exhaustive_except(backend="cpu")
def test_a_backward_pass_over_each_half_of_the_keys(backend, version2, version3, version):
    """It is ring attention's: the output and the LSE are those of all the keys."""
    q, k, v = inputs = randn((2, 70, 4, 64), (2, 90, 2, 64), (2, 90, 2, 64), backend=backend)
    dout = torch.randn_like(q)
    options = (0.0, 0.2, False, -1, -1, 0.0, None)
    if version == 2:
        out, lse, _, _ = version2._flash_attn_forward(q, k, v, *options, False)
    else:
        out, lse, _, _ = version3._flash_attn_forward(q, k, v, softmax_scale=0.2)
    dqs, dk, dv = q.new_empty(2, *q.shape), torch.empty_like(k), torch.empty_like(v)
    for dq, half in zip(dqs, (slice(40), slice(40, 90)), strict=True):
        saved = (dout, q, k[:, half], v[:, half], out, lse)
        if version == 2:
            delta = version2._flash_attn_backward(*saved, dq, dk[:, half], dv[:, half], *options, False)
        else:
            delta = version3._flash_attn_backward(
                *saved, dq=dq, dk=dk[:, half], dv=dv[:, half], softmax_scale=0.2
            )
    assert_matches([out, dqs.sum(0), dk, dv], formula_with(softmax_scale=0.2), inputs, dout)
    torch.testing.assert_close(delta, torch.einsum("bqhd,bqhd->bhq", dout.float(), out.float()))


def test_a_function_made_of_the_private_passes_refuses_a_second_derivative(version3):
    class Attend(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q):
            out, lse, _, _ = version3._flash_attn_forward(q, k, v)
            ctx.save_for_backward(q, out, lse)
            return out

        @staticmethod
        def backward(ctx, dout):
            q, out, lse = ctx.saved_tensors
            dq = torch.empty_like(q)
            version3._flash_attn_backward(dout, q, k, v, out, lse, dq=dq)
            return dq

    q, k, v = torch.randn(3, 2, 20, 2, 64)
    q.requires_grad_()
    loss = (Attend.apply(q) + q).square().sum()  # the residual keeps the gradient differentiable
    (gradient,) = torch.autograd.grad(loss, q, create_graph=True)
    assert torch.equal(gradient, torch.autograd.grad(loss, q, retain_graph=True)[0])
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(gradient.sum(), q)


@pytest.mark.parametrize("version", [2, 3])
def test_the_packed_passes_with_empty_rows(version2, version3, version):
    queries, keys = [30, 9, 4], [20, 60, 1]
    q, k, v = inputs = randn((43, 2, 64), (81, 2, 64), (81, 2, 64))
    lengths = (boundaries(queries, "cpu"), boundaries(keys, "cpu"), 30, 60)
    dout = torch.randn_like(q)
    gradients = [torch.empty_like(x) for x in inputs]
    if version == 2:
        options = (0.0, None, True, 25, -1, 0.0, None)
        out, lse, _, _ = version2._flash_attn_varlen_forward(q, k, v, *lengths, *options)
        version2._flash_attn_varlen_backward(dout, q, k, v, out, lse, *gradients, *lengths, *options, False)
    else:
        named = dict(
            zip(("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"), lengths, strict=True)
        )
        named |= dict(window_size_left=25)
        out, lse, _, _ = version3._flash_attn_forward(q, k, v, **named, causal=True, out_=torch.empty_like(q))
        named |= dict(zip(("dq", "dk", "dv"), gradients, strict=True))
        version3._flash_attn_backward(dout, q, k, v, out, lse, **named, is_causal=True)
    assert (lse[:, :10] == (INF if version == 2 else -INF)).all()
    formula = per_sequence(formula_with(causal=True, window_size=(25, 0)), queries, keys)
    assert_matches([out, *gradients], formula, inputs, dout)


def test_dropout_is_replayed_from_rng_state(version2):
    q, k, v = inputs = randn(*[(1, 50, 2, 64)] * 3)
    options = (0.3, None, False, -1, -1, 0.0, None)
    out, lse, signed, rng_state = version2._flash_attn_forward(q, k, v, *options, True)
    dout = torch.randn_like(q)
    gradients = [torch.empty_like(x) for x in inputs]
    version2._flash_attn_backward(dout, q, k, v, out, lse, *gradients, *options, False, rng_state)
    assert_matches([out, *gradients], formula_with(dropout_p=0.3, survivors=signed > 0), inputs, dout)

    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / 8
    torch.testing.assert_close(signed.abs(), (scores - scores.amax(-1, keepdim=True)).exp())
    with pytest.raises(ValueError, match="pass the rng_state"):
        version2._flash_attn_backward(dout, q, k, v, out, lse, *gradients, *options, False)
    with pytest.raises(ValueError, match=r"softmax_lse must be \(1, 2, 50\)"):
        version2._flash_attn_backward(dout, q, k, v, out, lse.mT, *gradients, *options, False, rng_state)


def latent_formula(q, qv, k, v, **options):
    """`q . k + qv . v`, with the second term as a bias."""
    scale = (q.shape[-1] + qv.shape[-1]) ** -0.5
    bias = torch.einsum("bqhd,bkhd->bhqk", qv, v.repeat_interleave(q.shape[2] // v.shape[2], 2)) * scale
    return reference.attention(q, k, v, softmax_scale=scale, attn_mask=bias, **options, dtype=q.dtype)[0]


@pytest.mark.parametrize("num_splits", [0, 1, 3])
def test_version_3_trains_with_qv(version3, num_splits):
    q, qv, k, v = inputs = randn((2, 9, 4, 16), (2, 9, 4, 48), (2, 70, 1, 16), (2, 70, 1, 48))
    out = version3.flash_attn_func(q, k, v, None, True, qv, num_splits=num_splits, pack_gqa=True, sm_margin=8)
    assert_trains_like(out, lambda *x: latent_formula(*x, causal=True), inputs)


def test_version_3_splits_the_keys_when_asked(version3, launches):
    q, k, v = torch.randn(1, 2, 2, 64), *torch.randn(2, 1, 900, 2, 64)
    out, lse = version3.flash_attn_func(q, k, v, num_splits=3, return_attn_probs=True)
    assert [spec.title for spec, _ in launches] == ["CpuDecode", "CpuMerge"]
    assert_matches([out], formula_with(), [q, k, v])
    assert lse.shape == (1, 2, 2)


@exhaustive
def test_version_3_with_8_bits_and_chunks(version3):
    stored = torch.randn(3, 2, 40, 2, 64).to(torch.float8_e4m3fn)
    factors = torch.rand(3, 2, 2) + 0.5
    out = version3.flash_attn_qkvpacked_func(stored.movedim(0, 2), None, True, *factors, attention_chunk=16)
    values = stored.double() * factors[:, :, None, :, None]
    formula = formula_with(causal=True, attention_chunk=16)
    assert out.dtype == torch.bfloat16
    assert_as_promised(out, formula(*values), formula(*values.bfloat16()))


@exhaustive
@pytest.mark.parametrize("causal", [False, True])
def test_version_3_rotates_8_bit_tokens(version3, causal):
    dtype = torch.float8_e4m3fn
    q, k, v = torch.randn(3, 2, 3, 2, 64).to(dtype)
    caches = torch.randn(2, 2, 20, 2, 64).to(dtype)
    angles = torch.randn(20, 16)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    factors = torch.rand(3, 2, 2) + 0.5
    descales = dict(zip(("q_descale", "k_descale", "v_descale"), factors, strict=True))
    out = version3.flash_attn_with_kvcache(
        q, *caches, k, v, rotary_cos=cos, rotary_sin=sin, cache_seqlens=9, causal=causal, **descales
    )

    def rotated(x, positions):
        return reference.rotate(x.double(), cos.double(), sin.double(), torch.tensor([positions]), True)

    assert torch.equal(caches[0, :, 9:12].float(), rotated(k, [9, 10, 11]).to(dtype).float())
    assert torch.equal(caches[1, :, 9:12].float(), v.float())
    stored = rotated(q, [9, 10, 11] if causal else [9, 9, 9]), *caches[:, :, :12].double()
    values = [x * factor[:, None, :, None] for x, factor in zip(stored, factors, strict=True)]
    formula = formula_with(causal=causal)
    assert_as_promised(out, formula(*values), formula(*(x.bfloat16() for x in values)))


def test_version_3_stacks_grouped_heads(version3):
    (qkv,) = randn((2, 30, 8, 64))
    out = version3.flash_attn_qkvpacked_func(qkv, causal=True, num_heads_q=4)
    assert_trains_like(out, lambda x: formula_with(causal=True)(*x.split([4, 2, 2], 2)), [qkv])
    with pytest.raises(ValueError, match="num_heads_q must leave k and v equal shares"):
        version3.flash_attn_qkvpacked_func(qkv, num_heads_q=3)


@exhaustive
def test_version_3_takes_padded_batches(version3):
    q, k, v = inputs = randn((2, 30, 2, 64), (2, 50, 2, 64), (2, 50, 2, 64))
    queries, keys = torch.tensor([[30, 7], [11, 50]], dtype=torch.int32)
    out, lse = version3.flash_attn_varlen_func(q, k, v, *[None] * 4, queries, keys, return_attn_probs=True)
    mask = (torch.arange(30)[:, None] < queries.view(2, 1, 1, 1)) & (torch.arange(50) < keys.view(2, 1, 1, 1))
    assert_trains_like(out, formula_with(attn_mask=mask), inputs)
    torch.testing.assert_close(lse, reference.attention(q, k, v, attn_mask=mask, dtype=q.dtype)[1])


@pytest.mark.parametrize("seed", range(24))
@exhaustive_except(seed=[0, 1])
def test_version_3_decodes_with_qv_and_any_caches(version3, seed):
    rng = random.Random(seed)
    is_pool, is_packed, causal, is_moved = (rng.random() < 0.5 for _ in range(4))
    cached, counts = [17, 3], [2, 4] if is_packed else [3, 3]
    starts = [5, 20] if is_moved else cached
    pool = torch.randn(rng.choice([6, 11]), 8, 1, 64)
    caches = [pool[..., 48:], pool[..., :48]] if is_pool else [pool[..., 48:].clone(), pool[..., :48].clone()]
    table = torch.tensor([[4, 0, 2, -1], [5, -1, -1, -1]], dtype=torch.int32)
    before = [x.clone() for x in caches]
    q, qv, k, v = (torch.randn(6, *shape) for shape in [(4, 16), (4, 48), (1, 16), (1, 48)])
    angles = torch.randn(32, 4)
    tables = angles.cos(), angles.sin()

    edges = boundaries(counts, "cpu") if is_packed else None
    given = [x if is_packed else x.unflatten(0, (2, 3)) for x in (q, k, v, qv)]
    lengths = torch.tensor(cached, dtype=torch.int32)
    out, lse, *workspace = version3.flash_attn_with_kvcache(
        given[0],
        *caches,
        *given[1:],
        *tables,
        lengths,
        page_table=table,
        cu_seqlens_q=edges,
        cu_seqlens_k_new=edges,
        rotary_seqlens=torch.tensor(starts, dtype=torch.int32) if is_moved else None,
        causal=causal,
        scheduler_metadata=version3.get_scheduler_metadata(2, 4, 32, 4, 1, 16, lengths, headdim_v=48),
        return_softmax_lse=True,
    )
    assert lse.shape == ((4, 6) if is_packed else (2, 4, 3)) and len(workspace) == 2

    sequences = zip(*(x[None].split(counts, 1) for x in (out.flatten(0, -3), q, qv, k, v)), strict=True)
    for number, (out, q, qv, k, v) in enumerate(sequences):
        positions = starts[number] + torch.arange(counts[number])[None]
        q = reference.rotate(q, *tables, positions if causal else positions[:, :1], True).float()
        k = reference.rotate(k, *tables, positions, True).float()
        old_k, old_v = (x[table[number]].flatten(0, 1)[None, : cached[number]] for x in before)
        k, v = torch.cat([old_k, k], 1), torch.cat([old_v, v], 1)
        assert_matches([out], lambda *x: latent_formula(*x, causal=causal), [q, qv, k, v])
        for cache, expected in zip(caches, (k, v), strict=True):
            torch.testing.assert_close(cache[table[number]].flatten(0, 1)[: k.shape[1]], expected[0])


def test_version_3s_private_forward_appends(version3):
    q, k, v = torch.randn(3, 2, 1, 2, 64)
    caches = torch.randn(2, 2, 20, 2, 64)
    lengths = torch.tensor([9, 9], dtype=torch.int32)
    out, *_ = version3._flash_attn_forward(q, *caches, k, v, seqused_k=lengths)
    assert torch.equal(caches[:, :, 9:10], torch.stack([k, v]))
    assert_matches([out], formula_with(), [q, *caches[:, :, :10]])


def test_version_3_combines_splits(version3):
    q, k, v = torch.randn(3, 2, 20, 3, 64)
    halves = zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)
    outs, lses = zip(
        *(version3.flash_attn_func(q, *half, return_attn_probs=True) for half in halves), strict=True
    )
    partial = torch.stack(outs), torch.stack(lses).mT
    out, lse = version3.flash_attn_combine(*partial)
    assert_matches([out], formula_with(), [q, k, v])
    torch.testing.assert_close(lse, reference.attention(q, k, v)[1].mT.float())
    assert torch.equal(version3.flash_attn_combine(*partial, out_dtype=torch.float16)[0], out.half())


@exhaustive
def test_both_versions_compile_whole(version2, version3):
    def both(q, k, v):
        out, lse, _ = version2.flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
        return version3.flash_attn_func(out, k, v, causal=True), lse

    inputs = randn(*[(1, 20, 2, 64)] * 3)
    compiled = torch.compile(both, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(*inputs), both(*inputs), rtol=0, atol=0)
