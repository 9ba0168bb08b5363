import copy
import pickle

import pytest
import torch
from torch import nn

from attention import MultiheadAttention
from tests.support import INF, ONE_GPU, assert_accurate, exhaustive, exhaustive_except, on, quick


def pair(**options):
    theirs = nn.MultiheadAttention(128, 2, **options)
    for parameter in theirs.parameters():
        nn.init.normal_(parameter, std=0.1)
    ours = MultiheadAttention(128, 2, **options)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def check(layers, inputs, **options):
    dout = torch.randn_like(inputs[0])

    def results(layer, dtype, need_weights):
        layer = copy.deepcopy(layer).to(dout.device, dtype)
        cast = {
            name: x.to(dtype) for name, x in options.items() if torch.is_tensor(x) and x.is_floating_point()
        }
        out, _ = layer(*(x.to(dtype) for x in inputs), need_weights=need_weights, **options | cast)
        leaves = [*layer.parameters(), *(x for x in cast.values() if x.requires_grad)]
        return out, torch.cat([grad.flatten() for grad in torch.autograd.grad(out, leaves, dout.to(dtype))])

    exact, plain = (results(layers[1], dtype, True) for dtype in (torch.float64, dout.dtype))
    for factor, *sides in zip((2, 3), results(layers[0], dout.dtype, False), exact, plain, strict=True):
        assert sides[0].shape == sides[1].shape
        assert_accurate(*sides, factor)


@on("cpu", *ONE_GPU)
def test_self_attention_with_padding(backend):
    x, padding = backend.randn(3, 70, 128), backend.tensor([[70], [9], [40]]) <= backend.tensor(range(70))
    causal = torch.ones(70, 70, dtype=torch.bool, device=backend.device).triu(1)
    check(pair(batch_first=True), [x] * 3, key_padding_mask=padding, attn_mask=causal, is_causal=True)


@pytest.mark.filterwarnings("ignore:Support for mismatched")
@pytest.mark.parametrize(
    "options",
    [{}, {"bias": False, "kdim": 24, "vdim": 40}, {"add_bias_kv": True, "add_zero_attn": True}],
    ids=str,
)
@exhaustive_except(options={})
def test_cross_attention_with_every_form_of_mask(options):
    layers = pair(**options)
    inputs = [
        torch.randn(length, 3, options.get(width, 128))
        for length, width in ((20, ""), (31, "kdim"), (31, "vdim"))
    ]
    causal, hidden = torch.ones(20, 31).triu(1).bool(), torch.rand(3, 31) < 0.3
    check(layers, inputs, attn_mask=causal, is_causal=True)
    check(layers, inputs, attn_mask=torch.randn(6, 20, 31, requires_grad=True), key_padding_mask=hidden)
    check(layers, inputs, attn_mask=causal, key_padding_mask=torch.randn(3, 31, requires_grad=True))
    check(layers, [x[:, 0] for x in inputs], key_padding_mask=torch.zeros(31).masked_fill(hidden[0], -INF))


def check_weights(layers, inputs, **options):
    """The output, the weights, and the gradients that flow through both."""
    upstream = []

    def results(layer, dtype):
        layer = copy.deepcopy(layer).to(inputs[0].device, dtype)
        cast = {name: x.to(dtype) for name, x in options.items() if torch.is_tensor(x) and x.requires_grad}
        both = layer(*(x.to(dtype) for x in inputs), need_weights=True, **options | cast)
        upstream.extend([torch.randn_like(both[0]) / 100, torch.randn_like(both[1])])
        grads = torch.autograd.grad(
            both, [*layer.parameters(), *cast.values()], [x.to(dtype) for x in upstream[:2]]
        )
        return *both, torch.cat([grad.flatten() for grad in grads])

    actual = results(layers[0], inputs[0].dtype)
    exact, plain = (results(layers[1], dtype) for dtype in (torch.float64, inputs[0].dtype))
    for factor, *sides in zip((2, 2, 3), actual, exact, plain, strict=True):
        assert sides[0].shape == sides[1].shape
        assert_accurate(*sides, factor)


@pytest.mark.parametrize(
    "options", [{}, {"add_bias_kv": True, "add_zero_attn": True}], ids=["plain", "extra keys"]
)
@on("cpu", *ONE_GPU)
def test_need_weights(backend, options):
    layers = pair(**options)
    inputs = [backend.randn(length, 3, 128) for length in (20, 31, 31)]
    causal = torch.ones(20, 31, dtype=torch.bool, device=backend.device).triu(1)
    check_weights(layers, inputs, attn_mask=causal, is_causal=True, average_attn_weights=False)
    check_weights(layers, [x[:, 0] for x in inputs])


@exhaustive
def test_need_weights_with_masks():
    layers, inputs = pair(add_zero_attn=True, batch_first=True), torch.randn(3, 3, 20, 128)
    bias, padding = torch.randn(6, 20, 20, requires_grad=True), torch.randn(3, 20, requires_grad=True)
    check_weights(layers, inputs, attn_mask=bias, key_padding_mask=padding)
    check_weights(layers, inputs, attn_mask=bias[0] > 1, key_padding_mask=padding > 1)


@exhaustive
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_need_weights_of_nested_inputs():
    x = torch.nested.nested_tensor([torch.randn(length, 128) for length in (5, 70)])
    with torch.no_grad():
        ours, theirs = (layer.eval()(x, x, x, need_weights=True) for layer in pair(batch_first=True))
    torch.testing.assert_close((ours[0].unbind(), ours[1]), (theirs[0].unbind(), theirs[1]))


def test_the_weights_are_those_that_made_the_output_under_dropout():
    layer, x = pair(dropout=0.5, batch_first=True)[0], torch.randn(2, 30, 128)
    with torch.no_grad():
        out, weights = layer(x, x, x, need_weights=True, average_attn_weights=False)
        v = (x @ layer.in_proj_weight[256:].T + layer.in_proj_bias[256:]).unflatten(2, (2, 64))
        torch.testing.assert_close(
            out, layer.out_proj(torch.einsum("bhqk,bkhd->bqhd", weights, v).flatten(2))
        )
    assert 0.4 < (weights == 0).float().mean() < 0.6


def test_dropout_acts_only_in_training():
    (ours, theirs), x = pair(dropout=0.5), torch.randn(9, 2, 128)
    expected = theirs.eval()(x, x, x)[0]
    assert not torch.allclose(ours(x, x, x)[0], expected, atol=0.01)
    torch.testing.assert_close(ours.eval()(x, x, x)[0], expected)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("padded", [False, True])
def test_our_kernel_runs_inside_an_encoder(launches, training, padded):
    layer = nn.TransformerEncoderLayer(128, 2, 64, dropout=0, batch_first=True)
    theirs = nn.TransformerEncoder(layer, 2).train(training)
    layer.self_attn = MultiheadAttention(128, 2, batch_first=True)
    ours = pickle.loads(pickle.dumps(nn.TransformerEncoder(layer, 2))).train(training)
    ours.load_state_dict(theirs.state_dict())

    x, padding = torch.randn(3, 40, 128), torch.arange(40) >= torch.tensor([[40], [3], [25]])
    with torch.set_grad_enabled(training):
        torch.testing.assert_close(*(model(x, None, padding if padded else None) for model in (ours, theirs)))
    assert len(launches) == 2


def test_inside_a_decoder_layer_under_autocast():
    theirs = nn.TransformerDecoderLayer(128, 2, 64, dropout=0)
    ours = copy.deepcopy(theirs)
    ours.self_attn, ours.multihead_attn = MultiheadAttention(128, 2), MultiheadAttention(128, 2)
    ours.load_state_dict(theirs.state_dict())
    x, memory = torch.randn(20, 3, 128), torch.randn(31, 3, 128)
    options = {"tgt_mask": nn.Transformer.generate_square_subsequent_mask(20), "tgt_is_causal": True}
    with torch.autocast("cpu"):
        actual, plain = (layer(x, memory, **options) for layer in (ours, theirs))
    assert_accurate(actual, theirs.double()(x.double(), memory.double(), **options), plain)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"attn_mask": torch.ones(2, 5, 5)}, ValueError, r"attn_mask must be \(5, 5\) or \(6, 5, 5\)"),
        ({"key_padding_mask": torch.ones(5, 3)}, ValueError, r"key_padding_mask must be \(3, 5\)"),
        ({"key": torch.ones(5, 3, 9)}, ValueError, "key must have 128 features"),
    ],
)
@quick
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        pair()[0](**dict.fromkeys(("query", "key", "value"), torch.ones(5, 3, 128)) | options)
