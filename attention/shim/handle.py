"""`patch_flash_attn`, and the handle that undoes it."""

import threading
from typing import ClassVar

from attention.shim.finder import Finder, installed_finders
from attention.shim.names import Release, chosen_releases


class FlashAttnPatch:
    """The handle that `patch_flash_attn` returns. As a context manager, it calls `remove` on exit.

    The patch lasts until every handle has been removed. Under `python -m attention run` it always lasts.

    Members:
        remove

    Example:
        >>> import attention
        >>> patch = attention.patch_flash_attn()
        >>> patch.remove()
    """

    _lock = threading.Lock()
    _handles: ClassVar[set["FlashAttnPatch"]] = set()
    _finders: ClassVar[list[Finder]] = []  # those that handles have installed

    def __init__(self, releases: list[Release]) -> None:
        self._releases = releases
        with self._lock:
            present = [finder.release for finder in installed_finders()]
            finders = [Finder(release) for release in releases if release not in present]
            for finder in finders:
                finder.check_not_imported()
            for finder in finders:
                finder.install()
            self._finders.extend(finders)
            self._handles.add(self)

    def remove(self) -> None:
        """Removes this handle. After the last, imports no longer find our modules. It may be repeated.

        Functions and classes that a program has already imported stay ours.
        """
        with self._lock:
            self._handles.discard(self)
            wanted = {release for handle in self._handles for release in handle._releases}
            for finder in [each for each in self._finders if each.release not in wanted]:
                finder.uninstall()
                self._finders.remove(finder)

    def __enter__(self) -> "FlashAttnPatch":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def patch_flash_attn(*, only: int | None = None) -> FlashAttnPatch:
    """Makes `import flash_attn` and `import flash_attn_interface` give modules that run our kernels.

    Call it before anything imports them, or checks for them. They stand in for flash-attn 2.8.3 and 3.0.0,
    in `importlib.metadata` too, and hide any that is installed. transformers' `flash_attention_2` and
    `flash_attention_3` then work, also on the CPU. docs/flash-attn.md lists the modules and their names.

    Args:
        only: 2 or 3, to provide that version alone. Pass 2 for a program that prefers version 3, but expects
            the `(out, lse)` that its betas returned.

    Returns:
        A `FlashAttnPatch`. Call its `remove()`, or use it in a `with` statement, to undo the patch.

    Raises:
        RuntimeError: The real flash-attn 2 or 3 is already imported.
        ValueError: `only` is another number.

    Example:
        >>> import torch
        >>> import attention
        >>> with attention.patch_flash_attn():
        ...     from flash_attn import flash_attn_func
        >>> q, k, v = torch.randn(3, 2, 100, 4, 64)
        >>> flash_attn_func(q, k, v, causal=True).shape
        torch.Size([2, 100, 4, 64])
    """
    return FlashAttnPatch(chosen_releases(only))
