import pytest
import torch
from torch.nn.attention import flex_attention as theirs

from attention import flex_attention, reference
from tests.attention.problems import inputs, random_gradients, with_gradients
from tests.support import INF, NAN, Backend, assert_accurate, exhaustive_except, quick

CPU = Backend("cpu")


def heads_first(*tensors):
    return [x.transpose(1, 2) for x in tensors]


def check(q, k, v, block_mask, keeps=None, score_mod=None):
    """With gradients. `keeps` is the dense mask, by default that of the block mask's function."""
    if keeps is None:
        keeps = theirs.create_mask(block_mask.mask_mod, len(q), q.shape[2], *block_mask.seq_lengths, q.device)

    def ours(q, k, v):
        out, lse = flex_attention(
            *heads_first(q, k, v), score_mod, block_mask, enable_gqa=True, return_lse=True
        )
        return out.transpose(1, 2), lse

    def formula(q, k, v):
        return reference.attention(q, k, v, attn_mask=keeps, score_mod=score_mod, dtype=q.dtype)

    upstream = random_gradients(q, v)
    actual = with_gradients(ours, (q, k, v), {}, *upstream)
    exact, plain = (
        with_gradients(formula, (q, k, v), {}, *upstream, dtype) for dtype in (torch.float64, None)
    )
    for name, result in actual.items():
        assert_accurate(result, exact[name], plain[name], 3 if name.startswith("d") else 2, name)


@exhaustive_except(backend=["cpu", "sm_80"])
def test_documents_that_differ_by_sequence_and_head(backend):
    lengths = backend.tensor([[300, 70, 520, 200], [129, 400, 256, 31]], torch.int64)

    def mask_mod(b, h, i, j):
        return (i // lengths[b, h] == j // lengths[b, h]) & (i >= 140)

    for batch, heads in [(2, 4), (None, None)]:
        lengths = lengths if batch else lengths[:1, :1].expand(2, 4)
        mask = theirs.create_block_mask(mask_mod, batch, heads, 400, 520, backend.device)
        check(*inputs(backend, 400, 520, heads=4, batch=2), mask)


@pytest.mark.parametrize("size", [(32, 32), (48, 200), (256, 128)])
@exhaustive_except(size=(32, 32))
def test_the_blocks_are_the_mask_at_any_size(size):
    """Full blocks are whole whatever `mask_mod` says, and unlisted ones are empty."""
    kinds = torch.randint(3, (2, 1, -(-300 // size[0]), -(-410 // size[1])))
    lists = [
        x.int() for kind in (1, 2) for x in ((kinds == kind).sum(-1), (kinds != kind).argsort(stable=True))
    ]
    mask = theirs.BlockMask.from_kv_blocks(*lists, size, lambda b, h, i, j: (i + j) % 2 == 0, (300, 410))
    kinds = kinds.repeat_interleave(size[0], 2).repeat_interleave(size[1], 3)[..., :300, :410]
    keeps = (kinds == 2) | (kinds == 1) & ((torch.arange(300)[:, None] + torch.arange(410)) % 2 == 0)
    check(*inputs(CPU, 300, 410, batch=2), mask, keeps)


@exhaustive_except(backend=["cpu", "sm_80"])
def test_empty_tiles_are_never_read(backend):
    lengths = backend.tensor([[128] * 4], torch.int64)
    mask_mod = lambda b, h, i, j: (i // lengths[b, h] == j // lengths[b, h]) & (i >= 140)  # noqa: E731
    mask = theirs.create_block_mask(mask_mod, 1, 1, 256, 512, backend.device)
    q, k, v = heads_first(*inputs(backend, 256, 512))
    v[:, :, :128] = v[:, :, 256:] = NAN  # a weight of 0 would not hide these
    out = flex_attention(q.requires_grad_(), k, v, block_mask=mask)
    assert out.isfinite().all() and torch.autograd.grad(out.sum(), q)[0].isfinite().all()


def alibi(score, b, h, q_idx, kv_idx):
    return score + torch.exp2(-((h + 1) * 8.0 / 4)) * (kv_idx - q_idx)


def neighbourhood(b, h, q_idx, kv_idx):
    (qx, qy), (kx, ky) = ((index // 16, index % 16) for index in (q_idx, kv_idx))
    return ((qx.clamp(2, 13) - kx).abs() <= 2) & ((qy.clamp(2, 13) - ky).abs() <= 2)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_it_gives_pytorchs_results():
    prefix = torch.tensor([3, 9])
    mask_mod = theirs.or_masks(
        lambda b, h, i, j: j < prefix[b],
        theirs.and_masks(neighbourhood, lambda b, h, i, j: i >= j, theirs.noop_mask),
    )
    arguments = (*heads_first(*inputs(CPU, 256, 256, heads=4, batch=2)), alibi)
    options = {"block_mask": theirs.create_block_mask(mask_mod, 2, None, 256, 256, "cpu"), "enable_gqa": True}
    torch.testing.assert_close(
        *(f(*arguments, **options, scale=0.2) for f in (flex_attention, theirs.flex_attention))
    )


def test_one_query_and_shared_keys():
    q, k, v = inputs(CPU, 1, 700, heads=4, batch=3)
    out = flex_attention(*heads_first(q, k[:1], v[:1]), alibi, enable_gqa=True)
    exact, _ = reference.attention(q, k[:1].expand_as(k), v[:1].expand_as(v), score_mod=alibi)
    torch.testing.assert_close(out.transpose(1, 2), exact.float())


@pytest.mark.parametrize("score_mod", [None, alibi])
def test_auxiliary_results(score_mod):
    q, k, v = heads_first(*inputs(CPU, 30, 40))
    mask = theirs.create_block_mask(lambda b, h, i, j: i > j, None, None, 30, 40, "cpu")
    _, aux = flex_attention(q, k, v, score_mod, mask, return_aux=theirs.AuxRequest(lse=True, max_scores=True))
    places = torch.meshgrid(*map(torch.arange, (1, 2, 30, 40)), indexing="ij")
    scores = (score_mod or (lambda s, *_: s))(q @ k.mT / 8, *places).masked_fill(places[2] <= places[3], -INF)
    torch.testing.assert_close(tuple(aux), (scores.logsumexp(-1), scores.amax(-1)))


@quick
def test_refusals():
    q, k, v = heads_first(*inputs(CPU, 30, 40, heads=4))
    with pytest.raises(ValueError, match="unless enable_gqa=True"):
        flex_attention(q, k, v)
    with pytest.raises(TypeError, match="block_mask must come from create_block_mask"):
        flex_attention(k, k, v, block_mask=torch.ones(40, 40))
    for sizes in [(1, 1, 40, 41), (1, 3, 40, 40)]:
        with pytest.raises(ValueError, match=r"make it for \(1, 2, 40, 40\)"):
            flex_attention(k, k, v, block_mask=theirs.create_block_mask(theirs.noop_mask, *sizes, "cpu"))
