"""Attention's families for `python -m fused_softmax check`, simplest first.

Every length ends inside a tile, and takes several tiles.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attention import reference
from attention.api.flash import flash_attn_func, flash_attn_varlen_func
from attention.api.kvcache import flash_attn_with_kvcache
from attention.api.select import select_keys
from attention.api.sparse import sparse_attention
from attention.api.weights import attention_statistics, attention_weights
from fused_softmax.tools.family import Call, Family

_QKV = ("q", "k", "v")
_HEADS = 2
_KV_HEADS = 1
_PAGE = 64


def _formula(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    return reference.attention(q, k, v, dtype=q.dtype, **options)[0]


def _inputs(
    dtype: torch.dtype, dim: int, queries: tuple[int, ...], keys: tuple[int, ...]
) -> dict[str, Tensor]:
    """Returns random q, k and v. `queries` and `keys` are their dimensions before the heads."""
    k, v = torch.randn(2, *keys, _KV_HEADS, dim, dtype=dtype)
    return {"q": torch.randn(*queries, _HEADS, dim, dtype=dtype), "k": k, "v": v}


def _dense(dtype: torch.dtype, dim: int, differentiated: tuple[str, ...] = (), **options: Any) -> Call:
    inputs = _inputs(dtype, dim, (2, 200), (2, 333))
    return Call(partial(flash_attn_func, **options), partial(_formula, **options), inputs, differentiated)


def _packed() -> Call:
    lengths = [70, 1, 229]
    options: dict[str, Any] = dict(window_size=(100, 0), softcap=5.0)
    inputs = _inputs(torch.bfloat16, 64, (sum(lengths),), (sum(lengths),))
    inputs["edges"] = torch.tensor([0, *lengths]).cumsum(0).int()

    def packed(q: Tensor, k: Tensor, v: Tensor, edges: Tensor) -> Tensor:
        return flash_attn_varlen_func(q, k, v, edges, edges, max(lengths), max(lengths), **options)

    def one_by_one(q: Tensor, k: Tensor, v: Tensor, edges: Tensor) -> Tensor:
        sequences = zip(*(x[None].split(lengths, 1) for x in (q, k, v)), strict=True)
        return torch.cat([_formula(*qkv, **options)[0] for qkv in sequences])

    return Call(packed, one_by_one, inputs, _QKV)


def _paged_decode() -> Call:
    cached = [300, 5]
    pages_per_sequence = 5
    pages = len(cached) * pages_per_sequence
    inputs = _inputs(torch.bfloat16, 128, (len(cached), 1), (len(cached), 1))
    inputs["k_cache"], inputs["v_cache"] = torch.randn(2, pages, _PAGE, _KV_HEADS, 128, dtype=torch.bfloat16)
    inputs["block_table"] = torch.randperm(pages, dtype=torch.int32).view(len(cached), -1)
    inputs["cache_seqlens"] = torch.tensor(cached, dtype=torch.int32)

    def gathered(q: Tensor, block_table: Tensor, **tensors: Tensor) -> Tensor:
        def tokens(name: str, sequence: int) -> Tensor:
            old = tensors[f"{name}_cache"][block_table[sequence]].flatten(0, 1)[: cached[sequence]]
            return torch.cat([old, tensors[name][sequence]])[None]

        return torch.cat([_formula(q[n, None], tokens("k", n), tokens("v", n)) for n in range(len(cached))])

    return Call(partial(flash_attn_with_kvcache, num_splits=2), gathered, inputs)


def _float8_decode() -> Call:
    inputs = _inputs(torch.bfloat16, 128, (2, 1), (2, 333))
    inputs |= {name: inputs[name].to(torch.float8_e4m3fn) for name in ("k", "v")}
    return Call(lambda q, k, v: flash_attn_with_kvcache(q, k, v, num_splits=1), _formula, inputs)


def _key_selection() -> Call:
    """On small integers every score is exact, so the indices must be the formula's."""
    shapes = {"q": (2, 5, 64, 128), "k": (2, 1333, 128), "weights": (2, 5, 64)}
    inputs = {name: torch.randint(-2, 3, shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    options: dict[str, Any] = dict(count=100, causal=True)
    return Call(
        lambda **tensors: select_keys(**tensors, **options).float(),
        lambda **tensors: reference.select_keys(**tensors, **options).float(),
        inputs,
    )


def _sparse() -> Call:
    inputs = _inputs(torch.bfloat16, 128, (2, 3), (2, 333))
    inputs["q"] = torch.randn(2, 3, 32, 128, dtype=torch.bfloat16)  # many heads, as such models have
    inputs["indices"] = torch.randint(-50, 333, (2, 3, _KV_HEADS, 200), dtype=torch.int32)

    def formula(q: Tensor, k: Tensor, v: Tensor, indices: Tensor) -> Tensor:
        return reference.sparse_attention(q, k, v, indices, dtype=q.dtype)[0]

    return Call(sparse_attention, formula, inputs, _QKV)


def _queries_and_keys() -> dict[str, Tensor]:
    inputs = _inputs(torch.bfloat16, 64, (2, 200), (2, 333))
    del inputs["v"]
    return inputs


def _weights() -> Call:
    def formula(q: Tensor, k: Tensor) -> Tensor:
        return reference.weights_and_lse(q, k, dtype=q.dtype, causal=True)[0]

    return Call(partial(attention_weights, causal=True), formula, _queries_and_keys(), ("q", "k"))


def _statistics() -> Call:
    return Call(
        lambda q, k: torch.cat(attention_statistics(q, k, causal=True), -1),
        lambda q, k: torch.cat(reference.statistics(q, k, dtype=q.dtype, causal=True), -1),
        _queries_and_keys(),
    )


def _with_tangents() -> Call:
    """The gradients of a tangent take the JVP, the HVP and the backward."""
    inputs = _inputs(torch.bfloat16, 64, (2, 200), (2, 333))

    def tangent(attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return torch.func.jvp(partial(attend, causal=True), (q, k, v), (q.flip(1), v, k))[1]

    return Call(partial(tangent, flash_attn_func), partial(tangent, _formula), inputs, _QKV)


def _distance_penalty(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return score - (query - key).abs() / 64


def _two_keys_in_three(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return (query + key) % 3 != 0


FAMILIES = (
    Family("attention", partial(_dense, torch.float16, 64)),
    Family("attention in float32", partial(_dense, torch.float32, 64)),
    Family("causal attention, with its gradients", partial(_dense, torch.bfloat16, 128, _QKV, causal=True)),
    Family("attention with heads of 256, with its gradients", partial(_dense, torch.bfloat16, 256, _QKV)),
    Family("packed attention with a window and softcap, with its gradients", _packed),
    Family("attention's forward mode, with its gradients", _with_tangents),
    Family("split-KV decode that appends to a paged cache", _paged_decode),
    Family("decode from an 8-bit cache", _float8_decode),
    Family("sparse attention, with its gradients", _sparse),
    Family("choosing keys for sparse attention", _key_selection),
    Family("attention's weights, with their gradients", _weights),
    Family("attention's statistics", _statistics),
    Family(
        "attention with a score_mod and a mask_mod",
        partial(_dense, torch.bfloat16, 64, score_mod=_distance_penalty, mask_mod=_two_keys_in_three),
    ),
)
