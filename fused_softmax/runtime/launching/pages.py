"""Allocates results. Large ones get huge pages: faulting in 4 KiB pages takes longer than a softmax."""

import ctypes
import math
import mmap
import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_LARGE_BYTES = 2**25  # from here up, malloc maps fresh memory for every tensor
_HUGE_PAGE = 2**21

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def meta(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Returns a contiguous tensor without memory, which describes one that a plan will allocate."""
    return torch.empty(shape, dtype=dtype, device="meta")


def allocator(
    shape: Sequence[int], dtype: torch.dtype, like: Tensor | None = None
) -> Callable[[Tensor], Tensor]:
    """Returns a function that makes an empty, contiguous tensor on the device of its argument.

    `like` has that argument's dtype, if that is known. The function may then be quicker.
    """
    size = tuple(shape)  # by keyword, PyTorch parses it faster
    if math.prod(size) * dtype.itemsize >= _LARGE_BYTES:
        return lambda x: _on_huge_pages(x.new_empty(size=size, dtype=dtype))
    if size and like is not None and like.dtype == dtype:
        return operator.methodcaller("new_empty", *size)
    return lambda x: x.new_empty(size=size, dtype=dtype)


def _on_huge_pages(fresh: Tensor) -> Tensor:
    """Asks for huge pages under a new CPU tensor, and returns it. The operating system may refuse."""
    if fresh.is_cpu:
        skipped = -fresh.data_ptr() % _HUGE_PAGE
        _madvise(
            fresh.data_ptr() + skipped,
            (fresh.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE,
            mmap.MADV_HUGEPAGE,
        )
    return fresh
