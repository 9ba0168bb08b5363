"""Huge pages for large results. Faulting in 4 KiB pages takes longer than a softmax over them."""

import ctypes
import mmap

from torch import Tensor

LARGE_BYTES = 2**25  # from here up, malloc maps fresh memory for every tensor
_HUGE_PAGE = 2**21

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def on_huge_pages(fresh: Tensor) -> Tensor:
    """For a dense tensor that nothing has written. It is only advice, which the kernel may refuse."""
    if fresh.nbytes >= LARGE_BYTES and fresh.is_cpu:
        skipped = -fresh.data_ptr() % _HUGE_PAGE
        _madvise(
            fresh.data_ptr() + skipped,
            (fresh.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE,
            mmap.MADV_HUGEPAGE,
        )
    return fresh
