"""Attention over 2,048 chosen keys, beside PyTorch's gather and SDPA, and beside our call on all the keys."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from attention import flash_attn_func, flash_attn_with_kvcache, sparse_attention
from benchmarks.workload import Call, Entry, Setting, Workload, gradient

_LATENT_DIM = 576
_LATENT_V_DIM = 512
_GATHERED = "gather and SDPA"


class _Shape(NamedTuple):
    batch: int
    queries: int
    heads: int  # all on one KV head
    dim: int

    def __str__(self) -> str:
        return f"{self.batch} x {self.queries} queries x {self.heads} heads, dim {self.dim}"


class _Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    indices: Tensor


def chosen_keys(setting: Setting) -> Iterator[Entry]:
    keys, chosen = setting.sized(cpu=(32768, 2048), gpu=(32768, 2048), tiny=(256, 32))
    queries = setting.sized(cpu=64, gpu=1024, tiny=2)
    prefills = [
        _Shape(1, queries, 32, 128),
        _Shape(1, queries, 64, 128),
        _Shape(1, queries, 128, _LATENT_DIM),
    ]
    decode = _Shape(setting.sized(cpu=4, gpu=128, tiny=1), 1, 128, _LATENT_DIM)
    if setting.rehearses:
        prefills = prefills[:1]
    for shape in prefills:
        yield Entry("sparse prefill", str(shape), partial(_prefill, shape, keys, chosen, setting))
    yield Entry("sparse decode", str(decode), partial(_decode, decode, keys, chosen, setting))
    trained = prefills[0]
    yield Entry("sparse with backward", str(trained), partial(_training, trained, keys, chosen, setting))


def _inputs(shape: _Shape, keys: int, chosen: int, setting: Setting) -> _Inputs:
    """Each query chooses uniformly at random, which is the worst case for the caches."""
    q = setting.randn(shape.batch, shape.queries, shape.heads, shape.dim)
    k = setting.randn(shape.batch, keys, 1, shape.dim)
    v = k[..., :_LATENT_V_DIM] if shape.dim == _LATENT_DIM else setting.randn(*k.shape)
    ranks = torch.rand(shape.batch, shape.queries, 1, keys, device=setting.device)
    return _Inputs(q, k, v, ranks.topk(chosen, sorted=False).indices.int())


def _gathered(q: Tensor, k: Tensor, v: Tensor, indices: Tensor) -> Tensor:
    """PyTorch's fastest way: a token's heads are the queries of one SDPA head, over a copy of its keys."""
    first_keys = torch.arange(len(q), device=q.device) * k.shape[1]
    rows = (indices + first_keys.view(-1, 1, 1, 1)).flatten()
    shape = (*q.shape[:2], indices.shape[3], -1)
    own_k = k.flatten(0, 2).index_select(0, rows).view(shape)
    # The fused kernel needs values as wide as the keys. A latent head's are the keys' first columns.
    is_latent = v.shape[3] < k.shape[3]
    own_v = own_k if is_latent else v.flatten(0, 2).index_select(0, rows).view(shape)
    return F.scaled_dot_product_attention(q, own_k, own_v)[..., : v.shape[3]]


def _flops(inputs: _Inputs) -> int:
    q, k, v, indices = inputs
    return 2 * q.shape[:3].numel() * indices.shape[3] * (k.shape[3] + v.shape[3])


def _forward(inputs: _Inputs, yardsticks: dict[str, Call]) -> Workload:
    return Workload(
        partial(sparse_attention, *inputs),
        {_GATHERED: partial(_gathered, *inputs)},
        exact=partial(_gathered, *inputs),
        flops=_flops(inputs),
        rounds=7,
        yardsticks=yardsticks,
    )


def _prefill(shape: _Shape, keys: int, chosen: int, setting: Setting) -> Workload:
    inputs = _inputs(shape, keys, chosen, setting)
    longer = _inputs(shape, 10 * keys, chosen, setting)
    return _forward(
        inputs,
        {
            "our dense call": partial(flash_attn_func, inputs.q, inputs.k, inputs.v),
            "ours at 10 times the keys": partial(sparse_attention, *longer),
        },
    )


def _decode(shape: _Shape, keys: int, chosen: int, setting: Setting) -> Workload:
    inputs = _inputs(shape, keys, chosen, setting)
    return _forward(
        inputs, {"our dense call": partial(flash_attn_with_kvcache, inputs.q, inputs.k, inputs.v)}
    )


def _training(shape: _Shape, keys: int, chosen: int, setting: Setting) -> Workload:
    inputs = _inputs(shape, keys, chosen, setting)
    tensors = (torch.randn_like(inputs.q), inputs.q, inputs.k, inputs.v)
    gathered = partial(gradient, partial(_gathered, indices=inputs.indices), *tensors)
    return Workload(
        partial(gradient, partial(sparse_attention, indices=inputs.indices), *tensors),
        {_GATHERED: gathered},
        exact=gathered,
        flops=3.5 * _flops(inputs),  # two products forward, and five backward
        rounds=5,
        yardsticks={"our dense call": partial(gradient, flash_attn_func, *tensors)},
    )
