"""Our `flex_attention` beside PyTorch's compiled one, and what masks and learned biases cost our own call."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import flex_attention as pytorch

from attention import flash_attn_func, flex_attention
from benchmarks.workload import PYTORCH, Entry, Setting, Workload, compiled, gradient

_DIM = 64
_DENSE = "our dense call"
_SIDE, _TILE = 64, 8  # of an image and of its tiles, in tokens
_BUCKETS, _MAX_DISTANCE = 32, 128  # T5's


def variants(setting: Setting) -> Iterator[Entry]:
    batch, heads, length = setting.sized((1, 8, 2048), (4, 8, 8192), (1, 1, 256))
    device = setting.device
    slopes = torch.exp2(-torch.arange(1, heads + 1, device=device))
    relative = torch.randn(heads, 2 * length, device=device)

    def workload(score_mod: Any, mask_mod: Any, options: dict[str, Any]) -> Workload:
        q, k, v = setting.randn(3, batch, heads, length, _DIM)
        blocks = mask_mod and pytorch.create_block_mask(mask_mod, None, None, length, length, device)
        density = 1 - blocks.sparsity() / 100 if blocks else 1
        sides = (flex_attention, compiled(pytorch.flex_attention))
        ours, theirs = (partial(side, q, k, v, score_mod, blocks) for side in sides)
        if options:
            ours = partial(_by_options, *(x.transpose(1, 2).contiguous() for x in (q, k, v)), **options)
        return Workload(ours, {PYTORCH: theirs}, flops=4 * q.numel() * length * density)

    def entry(name: str, score_mod: Any = None, mask_mod: Any = None, **options: Any) -> Entry:
        """One variant. With `options`, we run `flash_attn_func` with them in place of the mods."""
        return Entry(
            f"flex, {name}", f"length {length}, dim {_DIM}", partial(workload, score_mod, mask_mod, options)
        )

    def documents(count: int) -> Callable[..., Tensor]:
        ids = torch.arange(length, device=device) * count // length
        return lambda b, h, i, j: ids[i] == ids[j]

    alibi = (lambda s, b, h, i, j: s + slopes[h] * (j - i), lambda b, h, i, j: i >= j)
    yield entry("ALiBi, causal", *alibi)
    if setting.on_gpu:
        yield entry(
            "as window_size", None, lambda b, h, i, j: (i >= j) & (i - j <= 200), window_size=(200, 0)
        )
    if setting.on_gpu and not setting.rehearses:
        yield entry("as alibi_slopes", *alibi, alibi_slopes=slopes, causal=True)
        yield entry("as softcap", _capped, softcap=20.0)
    if not setting.rehearses:
        yield entry("no mod")
        yield entry("softcap", _capped)
        yield entry("relative bias", lambda s, b, h, i, j: s + relative[h, i - j + length])
        yield from (entry(f"documents: {count}", mask_mod=documents(count)) for count in (1, 3, 7, 15))
        yield from masks_and_biases(setting)


def masks_and_biases(setting: Setting) -> Iterator[Entry]:
    """`flash_attn_func` with no block mask. PyTorch's side is SDPA with a mask or a bias for every score."""
    batch, heads = setting.sized((1, 4), (4, 8), (1, 1))
    length = _SIDE * _SIDE
    positions = torch.arange(length, device=setting.device)
    scores = positions[:, None], positions
    ids = positions // 300

    def workload(ours: Callable[..., Tensor], bias: Callable[..., Tensor], *learned: Tensor) -> Workload:
        """Both functions take the `learned` tensors, and `ours` then q, k and v."""

        def theirs(*tensors: Tensor) -> Tensor:
            q, k, v = (x.transpose(1, 2) for x in tensors[-3:])
            return F.scaled_dot_product_attention(q, k, v, bias(*tensors[:-3])).transpose(1, 2)

        q, k, v = setting.randn(3, batch, length, heads, _DIM)
        return Workload(
            partial(ours, *learned, q, k, v),
            {PYTORCH: partial(theirs, *learned, q, k, v)},
            yardsticks={_DENSE: partial(flash_attn_func, q, k, v)},
            rounds=5,
        )

    def by_mod(mask_mod: Callable[..., Tensor]) -> Workload:
        keeps = mask_mod(0, 0, *scores)
        return workload(partial(flash_attn_func, mask_mod=mask_mod), lambda: keeps)

    def by_tensor(mask_mod: Callable[..., Tensor]) -> Workload:
        keeps = mask_mod(0, 0, *scores)
        return workload(partial(flash_attn_func, attn_mask=keeps), lambda: keeps)

    def t5() -> Workload:
        def ours(table: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return flash_attn_func(q, k, v, score_mod=lambda s, b, h, i, j: s + table[h, _t5_bucket(j - i)])

        buckets = _t5_bucket(scores[1] - scores[0])
        table = setting.randn(heads, _BUCKETS).float()  # or PyTorch would sum its gradient in 16 bits
        return workload(ours, lambda table: table[:, buckets].to(setting.dtype), table)

    def bias_tensor() -> Workload:
        def ours(bias: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return flash_attn_func(q, k, v, attn_mask=bias)

        return workload(ours, lambda bias: bias, setting.randn(1, heads, length, length))

    builders: dict[str, Callable[[], Workload]] = {
        "sliding tiles": partial(by_mod, _sliding_tiles),
        "sliding tiles, as attn_mask": partial(by_tensor, _sliding_tiles),
        "neighbourhood": partial(by_mod, _neighbourhood),
        "causal documents": partial(by_mod, lambda b, h, i, j: (ids[i] == ids[j]) & (j <= i)),
        "T5's bias": t5,
        "a bias tensor": bias_tensor,
    }
    for name, build in builders.items():
        size = f"length {length}, dim {_DIM}"
        yield Entry(f"no block mask, {name}", size, build)
        yield Entry(f"no block mask, {name}, with backward", size, partial(_with_backward, build))


def _with_backward(build: Callable[[], Workload]) -> Workload:
    """The same calls, with the gradient of each of their tensors."""
    forward = build()
    dout = torch.randn_like(forward.ours())

    def backward(call: Any) -> Callable[[], Tensor]:
        return partial(gradient, partial(call.func, **call.keywords), dout, *call.args)

    return Workload(
        backward(forward.ours),
        {PYTORCH: backward(forward.peers[PYTORCH])},
        yardsticks={_DENSE: backward(forward.yardsticks[_DENSE])},
        rounds=3,
    )


def _sliding_tiles(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    """Tokens lie tile by tile, and a tile sees the 3 x 3 around it: 14% of the pairs."""
    across = _SIDE // _TILE
    own, other = i // _TILE**2, j // _TILE**2
    row, column = (each.clamp(1, across - 2) for each in (own // across, own % across))
    return ((row - other // across).abs() <= 1) & ((column - other % across).abs() <= 1)


def _neighbourhood(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    """Tokens lie row by row, and each sees the 13 x 13 around it. That cuts every tile that it keeps."""
    row, column = (each.clamp(6, _SIDE - 7) for each in (i // _SIDE, i % _SIDE))
    return ((row - j // _SIDE).abs() <= 6) & ((column - j % _SIDE).abs() <= 6)


def _t5_bucket(offset: Tensor) -> Tensor:
    """Each direction has half the buckets: one per distance at first, and then logarithmically wider ones."""
    half, exact = _BUCKETS // 2, _BUCKETS // 4
    distance = offset.abs()
    growth = (distance.clamp_min(1) / exact).log() / math.log(_MAX_DISTANCE / exact)
    far = (exact + (growth * (half - exact) + 1e-4).long()).clamp_max(half - 1)  # 1e-4: off the boundaries
    return (offset > 0) * half + torch.where(distance < exact, distance, far)


def _capped(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return 20 * torch.tanh(score / 20)


def _by_options(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    return flash_attn_func(q, k, v, **options).transpose(1, 2)
