"""Choosing 2,048 of 32k keys with DeepSeek's indexer, beside its formula in PyTorch."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from attention import reference, select_keys
from benchmarks.workload import PYTORCH, Call, Entry, Setting, Workload, compiled

_HEADS = 64
_DIM = 128
_SCALE = _DIM**-0.5
_KEYS_PER_CHOSEN = 16


class _Shape(NamedTuple):
    batch: int
    queries: int
    keys: int


def selections(setting: Setting) -> Iterator[Entry]:
    shapes = setting.sized(
        cpu=[_Shape(1, 64, 32768), _Shape(1, 1, 32768), _Shape(8, 1, 32768)],
        gpu=[_Shape(1, 1024, 32768), _Shape(1, 1, 32768), _Shape(64, 1, 32768)],
        tiny=[_Shape(1, 3, 320)],
    )
    for shape in shapes:
        kind = "decode" if shape.queries == 1 else "prefill chunk"
        yield Entry(f"select_keys, {kind}", " x ".join(map(str, shape)), partial(_workload, shape, setting))


def _scores(q: Tensor, k: Tensor, weights: Tensor) -> Tensor:
    """The causal scores in the inputs' dtype, with the fewest passes that eager PyTorch allows."""
    queries, keys = q.shape[1], k.shape[1]
    rectified = (q.flatten(1, 2) @ k.mT).relu_().unflatten(1, q.shape[1:3])
    scores = ((weights * _SCALE)[:, :, None] @ rectified)[:, :, 0]
    return scores.masked_fill_(reference.ahead_of_diagonal(queries, keys, keys, q.device) > 0, -torch.inf)


def _workload(shape: _Shape, setting: Setting) -> Workload:
    q = setting.randn(shape.batch, shape.queries, _HEADS, _DIM)
    k = setting.randn(shape.batch, shape.keys, _DIM)
    weights = setting.randn(shape.batch, shape.queries, _HEADS)
    count = shape.keys // _KEYS_PER_CHOSEN

    def formula(q: Tensor, k: Tensor, weights: Tensor) -> Tensor:
        return _scores(q, k, weights).topk(count, sorted=False).indices

    def in_float32() -> Tensor:
        """As transformers computes it. Scores that are rounded to 16 bits choose some other keys."""
        return formula(q.float(), k.float(), weights.float())

    scores = _scores(q.float(), k.float(), weights.float())

    def chosen_total(indices: Tensor) -> Tensor:
        """It depends neither on the indices' order, nor much on which of two near-equal keys is chosen."""
        return scores.gather(2, indices.reshape(shape.batch, shape.queries, count).long()).sum(2)

    peers: dict[str, Call] = {
        PYTORCH: partial(formula, q, k, weights),
        "compiled": partial(compiled(formula), q, k, weights),
    }
    if setting.dtype != torch.float32:
        peers["PyTorch in float32"] = in_float32
    return Workload(
        partial(select_keys, q, k, weights, count, softmax_scale=_SCALE, causal=True),
        peers,
        exact=in_float32,
        compared=chosen_total,
        flops=2 * q.numel() * shape.keys,
        rounds=5,
        reports_memory=True,
    )
