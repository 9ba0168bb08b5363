"""Sends PyTorch's own attention and softmax to our kernels, by overriding them in its dispatcher."""

import logging
import re
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda, mha

from attention.api.sdpa import scaled_dot_product_attention
from fused_softmax import log_softmax, softmax
from fused_softmax.runtime.targets import target_of
from fused_softmax.torch_internals import composite_kernel, is_forward_ad, is_traced, is_unknown_subclass

_NAME = "fused_softmax"
_KEYS = ("AutogradCPU", "AutogradCUDA", "CPU", "CUDA")  # inference mode skips the first two


def _attention(*arguments: Any, **options: Any) -> Tensor:
    if not (cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled()):
        raise NotImplementedError("sdpa_kernel asks for another back end")
    return scaled_dot_product_attention(*arguments, **options)


_OURS: dict[Any, Callable[..., Tensor]] = {
    torch.ops.aten.scaled_dot_product_attention.default: _attention,
    torch.ops.aten.softmax.int: softmax,
    torch.ops.aten.log_softmax.int: log_softmax,
}


class _Overrides:
    """In force from construction until `undo`."""

    def __init__(self) -> None:
        self._library = torch.library.Library("aten", "IMPL")
        self._said, self._was_compiled = set[str](), False
        self._fast_path, self._cache_tag = mha.get_fastpath_enabled(), torch.compiler.config.cache_key_tag
        for op in _OURS:
            for key in _KEYS:
                self._library.impl(op, partial(self._call, op), key)
        mha.set_fastpath_enabled(False)  # in inference, PyTorch's layers would call neither function
        torch.compiler.config.cache_key_tag += _NAME  # or patched and unpatched programs share cached code

    def undo(self) -> None:
        self._library._destroy()
        mha.set_fastpath_enabled(self._fast_path)
        torch.compiler.config.cache_key_tag = self._cache_tag
        if self._was_compiled:  # the compiled code has our ops in it
            torch.compiler.reset()

    def _call(self, op: Any, *arguments: Any, **options: Any) -> Tensor:
        self._was_compiled |= is_traced(arguments[0])
        try:
            _check_reachable([x for x in arguments if isinstance(x, Tensor)])
            return _OURS[op](*arguments, **options)
        except (TypeError, ValueError, IndexError, NotImplementedError) as error:
            message = f"{op.overloadpacket.__name__} stays PyTorch's for this call: {error}"
        if (kind := re.sub(r"\d+", "", message)) not in self._said:
            self._said.add(kind)
            logging.getLogger(_NAME).warning(message)
        return composite_kernel(op)(*arguments, **options)


def _check_reachable(tensors: list[Tensor]) -> None:
    """What the functions themselves would notice only later."""
    if is_forward_ad():
        raise NotImplementedError("forward-mode differentiation is on")
    for x in tensors:
        if is_unknown_subclass(x):
            raise TypeError(f"an argument is a {type(x).__name__}")
    try:
        target_of(tensors[0].device)
    except RuntimeError as error:  # the GPU is too old
        raise ValueError(str(error)) from None


class Patch:
    """A handle, and a context. The overrides last until the last handle is removed."""

    _lock, _handles = threading.Lock(), set["Patch"]()
    _overrides: _Overrides

    def __init__(self) -> None:
        with self._lock:
            if not self._handles:
                Patch._overrides = _Overrides()
            self._handles.add(self)

    def remove(self) -> None:
        with self._lock:
            if self._handles == {self}:
                self._overrides.undo()
            self._handles.discard(self)

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def patch_pytorch() -> Patch:
    """Makes PyTorch's `scaled_dot_product_attention`, `softmax` and `log_softmax` run our kernels.

    That holds in all threads, until `remove()` or the end of a `with`. A call that the kernels do not support
    stays PyTorch's, and logs why.
    """
    return Patch()


torch.nn.attention.register_flash_attention_impl(_NAME, register_fn=patch_pytorch)
