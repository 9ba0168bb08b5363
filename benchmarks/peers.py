"""flash-attn, as far as this machine can run it."""

import functools
import runpy
from collections.abc import Callable
from importlib import metadata
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right


@functools.cache
def attention_ref() -> Callable[..., Any]:
    """What flash-attn tests its own kernels against. Loaded by path: importing the package needs a GPU."""
    try:
        path = metadata.distribution("flash-attn-4").locate_file("flash_attn/cute/testing.py")
    except metadata.PackageNotFoundError as error:
        raise RuntimeError("flash-attn-4 is not installed: pip install '.[compare]'") from error
    return runpy.run_path(str(path))["attention_ref"]


def flash_attention_2(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool = False
) -> torch.Tensor:
    """FlashAttention 2's GPU kernel, as PyTorch ships it, on (batch, seq, heads, dim) tensors."""
    q, k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2).transpose(1, 2) for x in (q, k, v))
    mask = causal_lower_right(q.shape[2], k.shape[2]) if causal else None
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2)
