"""Other libraries' kernels. Each is imported by its first call, which fails if it is not installed."""

import functools
import pkgutil
import runpy
from collections.abc import Callable
from importlib import metadata
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

Function = Callable[..., Tensor]

_FLASH_ATTN = {
    "flash-attn 2": "flash_attn",
    "flash-attn 3": "flash_attn_interface",
    "flash-attn 4": "flash_attn.cute",
}


@functools.cache
def attention_ref() -> Callable[..., Any]:
    """flash-attn's own test reference. It is loaded by path, because importing the package needs a GPU."""
    try:
        path = metadata.distribution("flash-attn-4").locate_file("flash_attn/cute/testing.py")
    except metadata.PackageNotFoundError as error:
        raise RuntimeError("flash-attn-4 is not installed: pip install '.[compare]'") from error
    return runpy.run_path(str(path))["attention_ref"]


def flash_attention_2(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    """FlashAttention 2's GPU kernel, as PyTorch ships it, on (batch, seq, heads, dim) tensors."""
    q, k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2).transpose(1, 2) for x in (q, k, v))
    mask = causal_lower_right(q.shape[2], k.shape[2]) if causal else None
    return _sdpa_with(SDPBackend.FLASH_ATTENTION, q, k, v, mask).transpose(1, 2)


def sdpa(on_gpu: bool) -> dict[str, Function]:
    """PyTorch's attention with its default back end, and on a GPU with each of the fast ones."""
    backends = (
        {"PyTorch flash": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION} if on_gpu else {}
    )
    forced = {name: functools.partial(_sdpa_with, backend) for name, backend in backends.items()}
    return {"PyTorch": F.scaled_dot_product_attention, **forced}


def flash_attn(function: str) -> dict[str, Function]:
    return {name: _function(f"{module}:{function}") for name, module in _FLASH_ATTN.items()}


def tileops_attention(q: Tensor, causal: bool) -> Function:
    batch, length, heads, dim = q.shape
    return _tileops("MultiHeadAttentionFwdOp", batch, heads, length, dim, causal)


def softmax(op: str, with_backward: bool) -> dict[str, Function]:
    """The GPU libraries' softmaxes, over the last of two dimensions."""
    paths = {"quack": "quack:softmax", "Liger": "liger_kernel.transformers.functional:liger_softmax"}
    found = {name: _function(path) for name, path in paths.items() if op == "softmax"}
    if not with_backward:
        found["TileOPs"] = _tileops("SoftmaxFwdOp" if op == "softmax" else "LogSoftmaxFwdOp", -1)
    return found


def liger_linear_cross_entropy() -> Function:
    return _function("liger_kernel.transformers.functional:liger_fused_linear_cross_entropy")


def _sdpa_with(backend: SDPBackend, *arguments: Any, **options: Any) -> Tensor:
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(*arguments, **options)


def _function(path: str) -> Function:
    return _on_first_call(lambda: pkgutil.resolve_name(path))


def _tileops(name: str, *settings: Any) -> Function:
    return _on_first_call(lambda: pkgutil.resolve_name(f"tileops.ops:{name}")(*settings))


def _on_first_call(make: Callable[[], Any]) -> Function:
    made = functools.cache(make)

    def call(*arguments: Any, **options: Any) -> Tensor:
        result = made()(*arguments, **options)
        return result[0] if isinstance(result, tuple) else result  # some add the LSE

    return call
