"""flash-attn's padding, rotary embedding and cross-entropy, against their formulas."""

import itertools
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.autograd import forward_ad

from attention import patch_flash_attn, reference
from tests.attention.problems import boundaries
from tests.support import assert_accurate, exhaustive, in_a_group


@pytest.fixture
def padding(patched):
    return patched("flash_attn.bert_padding")


@pytest.fixture
def rotary(patched):
    return patched("flash_attn.layers.rotary")


def test_unpadding_and_padding(padding):
    x = torch.randn(3, 4, 2, 5, requires_grad=True)
    mask = torch.tensor([[1, 1, 0, 0], [0, 0, 0, 0], [0, 1, 1, 1]])
    unused = torch.tensor([[0, 0, 1, 0], [0, 0, 0, 0], [0, 0, 0, 0]])
    tokens, indices, cu_seqlens, longest, seqused = padding.unpad_input(x, mask, unused)
    assert torch.equal(tokens, x[(mask + unused).bool()])
    assert (indices.tolist(), longest) == ([0, 1, 2, 9, 10, 11], 3)
    assert (cu_seqlens.tolist(), seqused.tolist()) == ([0, 3, 3, 6], [2, 0, 3])
    assert cu_seqlens.dtype == seqused.dtype == torch.int32

    padded = padding.pad_input(tokens, indices.int(), 3, 4)
    expected = x * (mask + unused)[..., None, None]
    assert torch.equal(padded, expected)
    assert torch.equal(torch.autograd.grad(padded, x, x)[0], expected)
    with pytest.raises(ValueError, match=r"the mask must be hidden_states' \(batch, seq\) = \(3, 4\)"):
        padding.unpad_input(x, mask[:, 1:])


def test_unpadding_concatenated_sequences(padding):
    x = torch.arange(8).view(2, 4)
    lengths = torch.tensor([[2, 1, 0, 0], [4, 0, 0, 0]])
    tokens, indices, cu_seqlens, longest = padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert tokens.tolist() == indices.tolist() == [0, 1, 2, 4, 5, 6, 7]
    assert (cu_seqlens.tolist(), longest) == ([0, 2, 3, 7], 4)


def tables(dtype=torch.float32, pairs=3):
    angles = torch.randn(30, pairs)
    return angles.cos().to(dtype), angles.sin().to(dtype)


def assert_rounded_once(actual, exact):
    """Computing in a 16-bit dtype would be off by several units of rounding, where the terms cancel."""
    unit = torch.finfo(actual.dtype).eps / 2
    torch.testing.assert_close(actual.double(), exact, rtol=1.01 * unit, atol=1e-6)


@pytest.mark.parametrize("seed", range(32))
def test_the_rotary_embedding(rotary, seed):
    rng = random.Random(seed)
    interleaved, inplace, is_packed, has_offsets = (rng.random() < 0.5 for _ in range(4))
    dtype = rng.choice([torch.float32, torch.bfloat16])
    cos, sin = tables(dtype, pairs=rng.choice([1, 3, 4]))
    lengths = [4, 0, 11] if is_packed else [5, 5, 5]
    offsets = [7, 0, 19] if has_offsets else [6, 6, 6]
    positions = torch.cat([start + torch.arange(n) for start, n in zip(offsets, lengths, strict=True)])
    x = torch.randn((15, 2, 8) if is_packed else (3, 5, 2, 8), dtype=dtype, requires_grad=True)
    before = x.detach().clone()

    def exact(tensor, sin):
        return reference.rotate(tensor.view(1, 15, 2, 8), cos, sin, positions[None], interleaved).view(
            x.shape
        )

    packing = (boundaries(lengths, "cpu"), 11) if is_packed else ()
    given = torch.tensor(offsets) if has_offsets else 6
    out = rotary.apply_rotary_emb(x, cos, sin, interleaved, inplace, given, *packing)
    assert_rounded_once(out, exact(before, sin))
    assert torch.equal(x, out if inplace else before)
    dout = torch.randn_like(out)
    assert_rounded_once(torch.autograd.grad(out, x, dout)[0], exact(dout, -sin))


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_rotary_formulas(rotary, interleaved):
    x = torch.randn(2, 30, 2, 8, dtype=torch.float64, requires_grad=True)
    cos, sin = tables(torch.float64)
    exact = reference.rotate(x.detach(), cos, sin, torch.arange(30)[None], interleaved)
    torch.testing.assert_close(rotary.apply_rotary_emb_torch(x, cos, sin, interleaved), exact)
    back = rotary.apply_rotary(x, cos, -sin, interleaved=interleaved, conjugate=True)
    torch.testing.assert_close(back, exact)
    right_angle = torch.zeros(30, 4), torch.ones(30, 4)
    assert torch.equal(
        rotary.rotate_half(x, interleaved), rotary.apply_rotary_emb(x, *right_angle, interleaved)
    )
    assert torch.autograd.gradgradcheck(
        lambda x: rotary.apply_rotary_emb(x, cos, sin, interleaved), x[:1, :2]
    )


def dual_tangent(function, x, tangent):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, tangent))).tangent


def second_derivative(function, x, direction):
    x = x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(function(x).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(gradient, x, direction)[0]


def gradient_of(function):
    return torch.func.grad(lambda x: function(x).sin().sum())


TRANSFORMS = {
    "dual": dual_tangent,
    "jvp": lambda function, x, other: torch.func.jvp(function, (x,), (other,))[1],
    "create_graph": second_derivative,
    "jvp of grad": lambda function, x, other: torch.func.jvp(gradient_of(function), (x,), (other,))[1],
    "vmap": lambda function, x, other: torch.vmap(function)(torch.stack([x, other])),
}


def assert_transforms_alike(transform, ours, exact, x):
    other = torch.randn_like(x)
    torch.testing.assert_close(TRANSFORMS[transform](ours, x, other), TRANSFORMS[transform](exact, x, other))


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("inplace", [False, True])
def test_the_rotary_embedding_under_a_transform(rotary, transform, inplace):
    cos, sin = tables()
    assert_transforms_alike(
        transform,
        lambda x: rotary.apply_rotary_emb(x * 1, cos, sin, inplace=inplace),
        lambda x: rotary.apply_rotary_emb_torch(x, cos, sin),
        torch.randn(2, 30, 2, 8),
    )


@pytest.mark.parametrize("transform", ["dual", "jvp"])
def test_a_tangent_of_the_rotary_tables(rotary, transform):
    x = torch.randn(2, 30, 2, 8)
    assert_transforms_alike(
        transform,
        lambda angles: rotary.apply_rotary_emb(x, angles.cos(), angles.sin()),
        lambda angles: rotary.apply_rotary_emb_torch(x, angles.cos(), angles.sin()),
        torch.randn(30, 3),
    )


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_padding_under_a_transform(padding, transform):
    def unpadded_and_padded(x):
        tokens, indices, *_ = padding.unpad_input(x, mask)
        return padding.pad_input(tokens, indices, 2, 3)

    mask = torch.tensor([[1, 0, 0], [0, 1, 1]])
    x = torch.randn(2, 3, 4)
    assert_transforms_alike(transform, unpadded_and_padded, lambda x: x * mask[..., None], x)


def test_tokens_outside_the_sequences_or_the_tables_are_not_rotated(rotary):
    x = torch.randn(9, 1, 6)
    out = rotary.apply_rotary(x, *tables(), torch.tensor([28, 0]), torch.tensor([1, 4, 7], dtype=torch.int32))
    assert [token for token in range(9) if torch.equal(out[token], x[token])] == [0, 3, 7, 8]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(seqlen_offsets=26), "cos has 30 positions: extend it to 31"),
        (dict(seqlen_offsets=torch.tensor([1])), "seqlen_offsets must have q's batch size 2"),
        (dict(x=torch.ones(2, 5, 1, 4)), r"must both be \(positions, up to 2\)"),
        (dict(sin=torch.ones(30, 3, requires_grad=True)), "sin gets no gradient"),
    ],
)
def test_the_rotary_embedding_refuses(rotary, change, message):
    arguments = dict(x=torch.ones(2, 5, 1, 6), cos=torch.ones(30, 3), sin=torch.ones(30, 3))
    with pytest.raises(ValueError, match=message):
        rotary.apply_rotary_emb(**arguments | change)


@pytest.mark.parametrize(("layout", "scale_base"), list(itertools.product(["qkv", "heads", "kv"], [None, 8])))
@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=exhaustive)])
def test_the_rotary_module(rotary, layout, scale_base, compiles):
    def ours(x):
        x = x * 1
        if layout == "qkv":
            return module(x, seqlen_offset=3)
        if layout == "heads":
            return module(x.flatten(2, 3), seqlen_offset=3, num_heads_q=2).view(x.shape)
        q, kv = x.split([1, 2], 2)  # autograd refuses its own in-place operations on these
        q, kv = module(q[:, :, 0], kv, seqlen_offset=3)
        return torch.cat([q[:, :, None], kv], 2)

    def exact(x):
        pairs = torch.arange(3, dtype=torch.float64)
        positions = torch.arange(8, dtype=torch.float64)[:, None]
        angles = positions * 100 ** (-pairs / 3)
        decay = 1 if scale_base is None else ((pairs / 3 + 0.4) / 1.4) ** ((positions - 4) / scale_base)
        q, k = (
            rotary.apply_rotary_emb_torch(x[:, :, part], (angles.cos() * f)[3:], (angles.sin() * f)[3:])
            for part, f in enumerate([decay, 1 / decay])
        )
        return torch.stack([q, k, x[:, :, 2]], 2).float()

    module = rotary.RotaryEmbedding(6, base=100, scale_base=scale_base)
    x, dout = torch.randn(2, 2, 5, 3, 2, 8)
    x.requires_grad_()
    if compiles:
        torch.compiler.reset()
        ours = torch.compile(ours, backend="aot_eager")
    actual, expected = ((out, torch.autograd.grad(out, x, dout)) for out in (ours(x), exact(x)))
    torch.testing.assert_close(actual, expected)
    assert module.state_dict() == {}


def test_the_rotary_module_keeps_its_frequencies_in_bfloat16(rotary):
    x = torch.randn(1, 1, 3, 1, 64)
    exact = rotary.RotaryEmbedding(64)(x.clone(), seqlen_offset=4000)
    assert torch.equal(rotary.RotaryEmbedding(64).bfloat16()(x, seqlen_offset=4000), exact)


OPTIONS = dict(label_smoothing=0.1, logit_scale=0.7, lse_square_scale=0.01, ignore_index=3)
LABELS = torch.tensor([5, 3, 0, 99, 3, 60])


def formula(logits):
    scaled = logits * 0.7
    z_losses = 0.01 * scaled.logsumexp(-1).square() * (LABELS != 3)
    losses = F.cross_entropy(scaled, LABELS, ignore_index=3, label_smoothing=0.1, reduction="none")
    return losses + z_losses, z_losses


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_cross_entropy(patched, reduction):
    def results(function, dtype):
        leaf = logits.to(dtype, copy=True).requires_grad_()
        loss, z_loss = function(leaf)
        return loss, z_loss, *torch.autograd.grad(loss.sum(), leaf)

    def reduced(leaf):
        divisor = {"mean": 4, "sum": 1}.get(reduction)
        return [x if divisor is None else x.sum() / divisor for x in formula(leaf)]

    logits = torch.randn(6, 100)
    module = patched("flash_attn.losses.cross_entropy").CrossEntropyLoss(
        reduction=reduction, return_z_loss=True, inplace_backward=True, **OPTIONS
    )
    ours = results(lambda leaf: module(leaf, LABELS), torch.float32)
    for sides in zip(ours, results(reduced, torch.float64), results(reduced, torch.float32), strict=True):
        assert_accurate(*sides)
    assert not ours[1].requires_grad


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_cross_entropy_under_a_transform(patched, transform):
    cross_entropy_loss = patched("flash_attn.ops.triton.cross_entropy").cross_entropy_loss
    assert_transforms_alike(
        transform,
        lambda logits: cross_entropy_loss(logits, LABELS, **OPTIONS)[0],
        lambda logits: formula(logits)[0],
        torch.randn(6, 100),
    )


@exhaustive
def test_the_loss_of_16_bit_logits_is_float32(patched):
    logits = torch.randn(6, 100, dtype=torch.bfloat16)
    cross_entropy_loss = patched("flash_attn.ops.triton.cross_entropy").cross_entropy_loss
    torch.testing.assert_close(cross_entropy_loss(logits, LABELS, **OPTIONS), formula(logits.float()))
    assert not cross_entropy_loss(logits, LABELS)[1].any()


def sharded_loss(rank, ranks):
    patch_flash_attn()
    from flash_attn.ops.triton.cross_entropy import cross_entropy_loss

    torch.manual_seed(0)
    logits = torch.randn(6, 100)
    results = cross_entropy_loss(
        logits.chunk(ranks, 1)[rank], LABELS, **OPTIONS, process_group=dist.group.WORLD
    )
    torch.testing.assert_close(results, formula(logits))


@exhaustive
def test_cross_entropy_over_sharded_classes(tmp_path):
    in_a_group(2, [sharded_loss], tmp_path)
