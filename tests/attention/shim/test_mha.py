"""flash-attn's attention modules, against a layer that is written out in float64."""

import pytest
import torch
import torch.nn.functional as F

from attention import reference
from attention.shim.rotary import apply_rotary_emb_torch
from fused_softmax.reference import relative_error
from tests.attention.problems import boundaries
from tests.support import exhaustive


@pytest.fixture
def mha(patched):
    return patched("flash_attn.modules.mha")


def exact(layer, x, x_kv=None, **options):
    """Computes the layer from its weights, which are under flash-attn's names."""
    weights = {name: weight.double() for name, weight in layer.named_parameters()}

    def project(name, x, convolution=None):
        x = F.linear(x.double(), weights[f"{name}.weight"], weights[f"{name}.bias"])
        if convolution is None or not layer.dwconv:
            return x
        taps = weights[f"{convolution}.weight"][:, 0]
        return (F.pad(x, (0, 0, 2, 0)).unfold(1, 3, 1) * taps).sum(-1) + weights[f"{convolution}.bias"]

    if layer.cross_attn:
        q, kv = project("Wq", x, "dwconv_q"), project("Wkv", x_kv, "dwconv_kv")
    else:
        q, kv = project("Wqkv", x, "dwconv_qkv").tensor_split([128], -1)
    q, k, v = (each.unflatten(-1, (-1, 64)) for each in (q, *kv.chunk(2, -1)))
    if layer.rotary_emb_dim:
        positions = torch.arange(x.shape[1])
        angles = positions[:, None] * 1e4 ** -torch.linspace(0, 1, 9, dtype=torch.float64)[:8]
        q, k = (apply_rotary_emb_torch(each, angles.cos(), angles.sin()) for each in (q, k))
    return project("out_proj", reference.attention(q, k, v, **options)[0].flatten(-2))


def assert_trains_alike(layer, actual, expected):
    dout = torch.randn_like(actual)
    sides = [[out, *torch.autograd.grad(out, layer.parameters(), dout.to(out))] for out in (actual, expected)]
    ours, theirs = (torch.cat([each.flatten() for each in side]) for side in sides)
    assert relative_error(actual, expected) < 1e-5 and relative_error(ours, theirs) < 1e-5


@pytest.mark.parametrize("use_flash_attn", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        dict(rotary_emb_dim=16, dwconv=True),
        dict(rotary_emb_dim=16, num_heads_kv=1, checkpointing=True),
        dict(cross_attn=True, num_heads_kv=1, dwconv=True),
    ],
    ids=["stacked", "grouped", "cross"],
)
def test_training(mha, options, use_flash_attn):
    layer = mha.MHA(128, 2, causal=True, softmax_scale=0.5, use_flash_attn=use_flash_attn, **options)
    inputs = [torch.randn(2, 20, 128)]
    if layer.cross_attn:
        inputs.append(torch.randn(2, 33, 128))
    assert_trains_alike(layer, layer(*inputs), exact(layer, *inputs, causal=True, softmax_scale=0.5))


@pytest.mark.parametrize("kv_heads", [1, 2])
def test_packed_sequences_with_a_window(mha, kv_heads):
    layer = mha.MHA(128, 2, kv_heads, window_size=(3, 2), use_flash_attn=True, return_residual=True)
    x = torch.randn(30, 128)
    edges = boundaries([9, 21], "cpu")
    keys = dict(cu_seqlens_k=edges, max_seqlen_k=21) if kv_heads == 1 else {}
    out, residual = layer(x, cu_seqlens=edges, max_seqlen=21, **keys)
    expected = torch.cat([exact(layer, part[None], window_size=(3, 2))[0] for part in x.split([9, 21])])
    assert_trains_alike(layer, out, expected)
    assert residual is x


@pytest.mark.parametrize("cross_attn", [False, True])
def test_a_key_padding_mask(mha, cross_attn):
    layer = mha.MHA(128, 2, cross_attn=cross_attn, causal=cross_attn)
    x = torch.randn(2, 20, 128)
    mask = torch.arange(20) < torch.tensor([[20], [12]])
    if cross_attn:
        out = layer(x, key_padding_mask=mask, mixer_subset=slice(5))[1:]
        expected = exact(layer, x[1:, :5], x[1:, :12], causal=True)
    else:
        out = layer(x, key_padding_mask=mask)[1:, :12]
        expected = exact(layer, x[1:, :12])
    assert_trains_alike(layer, out, expected)


def test_alibi_slopes(mha):
    assert mha.get_alibi_slopes(4) == [2**-2, 2**-4, 2**-6, 2**-8]
    assert mha.get_alibi_slopes(6) == [2**-2, 2**-4, 2**-6, 2**-8, 2**-1, 2**-3]


@pytest.mark.parametrize("use_alibi", [False, pytest.param(True, marks=exhaustive)])
@torch.no_grad()
def test_generation(patched, mha, use_alibi):
    options = dict(causal=True, window_size=(6, 0))
    layer = mha.MHA(
        128, 2, 1, layer_idx=0, rotary_emb_dim=16, use_alibi=use_alibi, use_flash_attn=True, **options
    )
    state = patched("flash_attn.utils.generation").InferenceParams(16, 3, batch_size_offset=1)
    x = torch.randn(2, 13, 128)
    outs = []
    for step in x.split([9, 1, 3], 1):
        outs.append(layer(step, inference_params=state))
        state.seqlen_offset += step.shape[1]
        state.lengths_per_sample = torch.full((3,), state.seqlen_offset, dtype=torch.int32)
    slopes = torch.tensor([2**-4, 2**-8]) if use_alibi else None
    assert relative_error(torch.cat(outs, 1), exact(layer, x, **options, alibi_slopes=slopes)) < 1e-5


def test_dropout_is_only_for_training(mha):
    inner = mha.FlashSelfAttention(attention_dropout=0.5)
    qkv = torch.randn(1, 20, 3, 2, 64)
    expected = reference.attention(*qkv.unbind(2))[0]
    assert relative_error(inner(qkv), expected) > 0.1
    assert relative_error(inner.eval()(qkv), expected) < 1e-5


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        (dict(use_alibi=True), {}, "use_alibi and window_size need use_flash_attn"),
        (dict(use_flash_attn=True), dict(key_padding_mask=torch.ones(1, 4)), "key_padding_mask needs"),
        ({}, dict(cu_seqlens=torch.tensor([0, 4])), "cu_seqlens needs use_flash_attn"),
        ({}, dict(x_kv=torch.ones(1, 4, 128)), "x_kv and mixer_subset need cross_attn"),
    ],
)
def test_an_option_that_would_be_dropped_is_refused(mha, options, arguments, message):
    with pytest.raises(ValueError, match=message):
        mha.MHA(128, 2, **options)(torch.ones(1, 4, 128), **arguments)
