"""Our `flex_attention`, not compiled, beside PyTorch's under `torch.compile`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as pytorch

from attention import flash_attn_func, flex_attention
from benchmarks.workload import PYTORCH, Entry, Setting, Workload, compiled

_DIM = 64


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


def _capped(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return 20 * torch.tanh(score / 20)


def _by_options(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    return flash_attn_func(q, k, v, **options).transpose(1, 2)
