"""One call of each kind that has kernels of its own, for looking at those kernels."""

import torch
from torch.nn.attention.flex_attention import create_block_mask

from attention import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache, flex_attention
from attention.kernels.gpu.specs import CudaSpec
from fused_softmax.tools.precompile import kernels_of

TOKENS, HEADS = 256, 2
DIMS = [(64, 64), (96, 96), (128, 128), (192, 128), (256, 256)]
_EDGES, _LENGTHS = torch.tensor([0, TOKENS], dtype=torch.int32), torch.tensor([9], dtype=torch.int32)
_PAGES = torch.zeros(1, 1, dtype=torch.int32)
_PER_HEAD, _PER_TOKEN = torch.ones(HEADS), torch.arange(TOKENS)


def _dense(**options):
    return lambda q, k, v: flash_attn_func(q, k, v, **options)


def _packed(**options):
    return lambda q, k, v: flash_attn_varlen_func(q[0], k[0], v[0], _EDGES, _EDGES, TOKENS, TOKENS, **options)


def _cached(queries, **options):
    return lambda *qkv: flash_attn_with_kvcache(
        qkv[0][:, :queries].detach(), *(x.detach() for x in qkv[1:]), cache_seqlens=_LENGTHS, **options
    )


def _documents(*qkv):
    def same_document(b, h, query, key):
        return (_PER_TOKEN[query] == _PER_TOKEN[key]) & (query >= key)

    blocks = create_block_mask(same_document, None, None, TOKENS, TOKENS, device="cpu")
    return flex_attention(*(x.transpose(1, 2) for x in qkv), block_mask=blocks)


def _bias(learned):
    bias = torch.zeros(1, HEADS, TOKENS, TOKENS, dtype=torch.bfloat16, requires_grad=learned)
    return _dense(attn_mask=bias)


CALLS = {
    "dense": _dense(),
    "packed": _packed(),
    "softcap": _dense(softcap=30.0),
    "packed softcap": _packed(softcap=30.0),
    "alibi": _dense(alibi_slopes=_PER_HEAD),
    "sink": _dense(learnable_sink=_PER_HEAD),
    "token sink": _dense(learnable_sink=torch.zeros(1, HEADS, TOKENS)),
    "dropout": _dense(dropout_p=0.1),
    "padding": _dense(attn_mask=torch.ones(1, 1, 1, TOKENS, dtype=torch.bool)),
    "bias": _bias(learned=False),
    "learned bias": _bias(learned=True),
    "score_mod": _dense(score_mod=lambda score, b, h, query, key: score + (query - key) * 0.01),
    "table mod": _dense(score_mod=lambda score, b, h, query, key: score + _PER_TOKEN[(query - key).abs()]),
    "documents": _documents,
    "packed with all": _packed(softcap=30.0, alibi_slopes=_PER_HEAD, dropout_p=0.1, learnable_sink=_PER_HEAD),
    "cached prefill": _cached(TOKENS),
    "paged prefill": _cached(TOKENS, block_table=_PAGES),
    "cached decode": _cached(1),
    "paged decode": _cached(1, block_table=_PAGES),
}


def attention_kernels(name, dims, gpu):
    """Forward and, if there is one, backward."""

    def call():
        sizes = (dims[0], *dims)
        out = CALLS[name](
            *(torch.zeros(1, TOKENS, HEADS, n, dtype=torch.bfloat16).requires_grad_() for n in sizes)
        )
        if out.requires_grad:
            out.sum().backward()

    return [spec for spec in kernels_of(call, gpu) if isinstance(spec, CudaSpec)]
