"""Our `flex_attention`, not compiled, beside PyTorch's under `torch.compile`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as pytorch

from attention import flex_attention
from benchmarks.workload import Workload

_HEADS = 8


def standard(dtype: torch.dtype, device: torch.device) -> Iterator[Workload]:
    batch, length = (4, 8192) if device.type == "cuda" else (1, 2048)
    q, k, v = torch.randn(3, batch, _HEADS, length, 64, dtype=dtype, device=device)
    slopes = torch.exp2(-torch.arange(1, _HEADS + 1, device=device))
    relative = torch.randn(_HEADS, 2 * length, device=device)

    def workload(name: str, score_mod: Any = None, mask_mod: Any = None) -> Workload:
        blocks = mask_mod and pytorch.create_block_mask(mask_mod, None, None, length, length, device)
        name += f", {100 - blocks.sparsity():.0f}% of blocks" if blocks else ""
        torch.compiler.reset()  # or PyTorch would stop compiling after a few variants
        compiled = torch.compile(pytorch.flex_attention, dynamic=False)
        ours, theirs = (partial(side, q, k, v, score_mod, blocks) for side in (flex_attention, compiled))
        return Workload(f"flex, {name}", ours, theirs)

    def documents(count: int) -> Callable[..., Tensor]:
        ids = torch.arange(length, device=device) * count // length
        return lambda b, h, i, j: ids[i] == ids[j]

    yield workload("no mod")
    yield workload("softcap", lambda s, b, h, i, j: 20 * torch.tanh(s / 20))
    yield workload("relative bias", lambda s, b, h, i, j: s + relative[h, i - j + length])
    yield workload("ALiBi, causal", lambda s, b, h, i, j: s + slopes[h] * (j - i), lambda b, h, i, j: i >= j)
    for count in (1, 3, 7, 15):
        yield workload(f"documents: {count}", mask_mod=documents(count))
