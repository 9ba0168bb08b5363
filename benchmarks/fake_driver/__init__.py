"""A stand-in for the CUDA driver, on which the path of CUDA tensors runs without a GPU."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_void_p
from pathlib import Path
from typing import Any
from unittest import mock

from fused_softmax.runtime.cuda import driver, loader, nvrtc
from fused_softmax.runtime.cxx import build_library


@contextmanager
def installed(
    on_launch: Any = None, on_tensor_map: Any = None, stream_of: Callable[[int], int] = abs
) -> Iterator[None]:
    """A CPU tensor is on its device -1."""
    library = build_library('#include "driver.h"', Path(__file__).parent, [f"-I{nvrtc.headers('cudart')}"])
    for name, callback in dict(on_launch=on_launch, on_tensor_map=on_tensor_map).items():
        c_void_p.in_dll(library, name).value = ctypes.cast(callback, c_void_p).value
    with (
        mock.patch.object(driver, "library", lambda: library),
        mock.patch.object(loader, "current_stream_getter", lambda: stream_of),
    ):
        try:
            yield
        finally:
            driver.primary_context.cache_clear()
