"""All that the library uses of PyTorch's private API. tests/test_torch_internals.py checks each piece."""

from collections.abc import Callable
from typing import Any

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad, profiler
from torch.compiler import is_compiling

is_autocasting = torch._C._is_any_autocast_enabled
# For tensor subclasses that act in __torch_dispatch__.
no_torch_function = torch._C._disabled_torch_function_impl
without_subclass_torch_function = torch._C.DisableTorchFunctionSubclass


def is_observed() -> bool:
    """Whether a compiler, a tracer, a profiler, a mode or a transform must see this thread's calls."""
    return (
        is_compiling()
        or profiler._is_profiler_enabled
        or _is_torch_function_mode_enabled()
        or _len_torch_dispatch_stack() > 0
        or _are_functorch_transforms_active()
        or _is_tracing()
    )


def current_stream_getter() -> Callable[[int], int]:
    """From a device's index to its current stream's handle. A `torch.cuda.Stream` takes microseconds."""
    return torch._C._cuda_getCurrentRawStream


def is_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def direct_apply(function: Any) -> Callable[..., Any]:
    """An autograd function's `apply`, without the checks for transforms, which take microseconds."""
    return super(torch.autograd.Function, function).apply
