"""Puts the replacements into PyTorch's dispatcher, and takes them out again."""

import logging
import threading
import warnings
from typing import Any, ClassVar

import torch

from attention.api.patch import backends, fast_path, softmax
from attention.api.patch.replacement import Replacement
from fused_softmax.torch_internals import argument_defaults, has_kernel, hidden_from_dynamo, unregister

_NAME = "fused_softmax"


class _Kernel:
    """What the dispatcher calls. It runs the replacement, or the kernel that was there before."""

    def __init__(self, replacement: Replacement) -> None:
        self._replacement = replacement
        self._original = torch.library.get_kernel(replacement.op, replacement.key)
        self._defaults = argument_defaults(replacement.op)
        self._logged: set[str] = set()

    @hidden_from_dynamo
    def __call__(self, keyset: Any, /, *positional: Any, **keywords: Any) -> Any:
        arguments = self._defaults | dict(zip(self._defaults, positional, strict=False)) | keywords
        reason = self._replacement.why_not(arguments)
        if reason is None:
            with torch.no_grad():  # PyTorch's autograd has recorded the call already
                return self._replacement.run(arguments)
        if reason not in self._logged:
            self._logged.add(reason)
            logging.getLogger(_NAME).warning("%s stays PyTorch's where %s", self._replacement.op, reason)
        return self._original.call_boxed(keyset, *positional, **keywords)


def _register() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for each in (*softmax.REPLACEMENTS, *backends.REPLACEMENTS, *fast_path.REPLACEMENTS):
            if has_kernel(each.op, each.key):  # a CPU build of PyTorch has no CUDA attention
                library.impl(each.op, _Kernel(each), each.key, with_keyset=True, allow_override=True)
    return library


class Patch:
    """The handle that `patch_pytorch` returns. It is also a context manager, which calls `remove` on exit.

    The patch lasts until every handle has been removed.

    Members:
        remove

    Example:
        >>> import attention
        >>> patch = attention.patch_pytorch()
        >>> patch.remove()
    """

    _lock = threading.Lock()
    _handles: ClassVar[set["Patch"]] = set()
    _library: torch.library.Library

    def __init__(self) -> None:
        with self._lock:
            if not self._handles:
                Patch._library = _register()
            self._handles.add(self)

    def remove(self) -> None:
        """Removes this handle. Removing the last one restores PyTorch's kernels. It may be repeated."""
        with self._lock:
            if self._handles == {self}:
                unregister(self._library)
            self._handles.discard(self)

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def patch_pytorch() -> Patch:
    """Makes PyTorch's `scaled_dot_product_attention`, `softmax` and `log_softmax` run our kernels.

    The patch holds in all threads. Results agree with PyTorch's to within rounding, and strides, errors,
    random numbers and derivatives are PyTorch's. Attention with dropout, and any other call that our kernels
    cannot serve in that way, keeps PyTorch's kernel. docs/models.md lists those calls.

    Returns:
        A `Patch`. Call its `remove()`, or use it in a `with` statement, to undo the patch.

    Example:
        >>> import torch
        >>> import attention
        >>> q, k, v = torch.randn(3, 2, 4, 100, 64)
        >>> with attention.patch_pytorch():
        ...     ours = torch.nn.functional.scaled_dot_product_attention(q, k, v)
        >>> torch.allclose(ours, torch.nn.functional.scaled_dot_product_attention(q, k, v), atol=1e-5)
        True
    """
    return Patch()


torch.nn.attention.register_flash_attention_impl(_NAME, register_fn=patch_pytorch)
