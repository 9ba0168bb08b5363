"""`torch.jit.trace` keeps what Python has read. A trace follows a changed option, or refuses it."""

import io

import pytest
import torch

import attention
import fused_softmax as fs

pytestmark = [
    pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has dropped it"),
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning"),
]


def flash(x, **options):
    return attention.flash_attn_func(x, x, x, **options)


def loss(x, **options):
    return fs.cross_entropy(x[0, 0], torch.tensor([0, 1]), **options)


OPTIONS = {
    "scale": (lambda x, n: fs.softmax(x, scale=n), 0.5, 2.0),
    "dim": (fs.softmax, 3, 1),
    "correction": (lambda x, n: fs.reduce(x, "var", correction=n), 1, 0),
    "ignore_index": (lambda x, n: loss(x, ignore_index=n), 0, 1),
    "softmax_scale": (lambda x, n: flash(x, softmax_scale=n), 0.5, 2.0),
    "causal": (lambda x, n: flash(x, causal=n), True, False),
    "is_causal": (lambda x, n: attention.scaled_dot_product_attention(x, x, x, is_causal=n), True, False),
    "window_size": (lambda x, n: flash(x, window_size=(n, 0)), 1, 2),
    "num_splits": (lambda x, n: attention.flash_attn_with_kvcache(x, x, x, num_splits=n), 1, 2),
}


@pytest.mark.parametrize("name", OPTIONS)
def test_a_trace_refuses_another_value_of_an_option(name):
    function, first, second = OPTIONS[name]
    x = torch.randn(1, 5, 2, 8)
    traced = torch.jit.trace(lambda x, n: function(x, n), (x, torch.tensor(first)))
    file = io.BytesIO()
    torch.jit.save(traced, file)
    for each in (traced, torch.jit.load(io.BytesIO(file.getvalue()))):
        for _ in range(3):  # TorchScript optimises after it has profiled
            assert torch.equal(each(-x, torch.tensor(first)), function(-x, first))
        with pytest.raises(RuntimeError, match=f"{name} is {second}, but torch.jit.trace has kept {first}"):
            each(x, torch.tensor(second))


def varlen(x, edges, *longest, **options):
    return attention.flash_attn_varlen_func(x, x, x, edges, edges, *longest, **options)


def kvcache(x, edges, longest=None):
    cache = x.expand(2, -1, -1, -1)
    return attention.flash_attn_with_kvcache(x, cache, cache, cu_seqlens_q=edges, max_seqlen_q=longest)


PACKED = {
    "varlen": varlen,
    "varlen with a tensor": lambda x, edges: varlen(x, edges, edges.diff().max(), edges.diff().max()),
    "varlen with a mask": lambda x, edges: varlen(x, edges, attn_mask=x[1:, 0] @ x[1:, 1].T),
    "kvcache": kvcache,
    "kvcache with a tensor": lambda x, edges: kvcache(x, edges, edges.diff().max()),
}


@pytest.mark.parametrize("name", PACKED)
def test_a_trace_of_packed_sequences_takes_more_tokens(name):
    few, many = ((torch.randn(n, 2, 8), torch.tensor([0, 2, n], dtype=torch.int32)) for n in (7, 90))
    torch.testing.assert_close(torch.jit.trace(PACKED[name], few)(*many), PACKED[name](*many))
