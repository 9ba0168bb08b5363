"""Hides symbols from PyTorch's tracers, modes and transforms, which must still see every real tensor."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fused_softmax.formulas.recorder import Run, Symbol, symbols_in
from fused_softmax.torch_internals import is_intercepted


@contextmanager
def hidden_from_tracers() -> Iterator[Run]:
    """PyTorch's tracers, modes and transforms must see operations on captured tensors, and none on symbols.

    All of them belong to a thread, so the latter run on another.
    """
    if not is_intercepted():
        yield lambda operation: operation()
        return
    with ThreadPoolExecutor(1) as thread, _SymbolsFirst():
        yield lambda operation: thread.submit(_autocasting(operation)).result()


def _autocasting(operation: Callable[[], Any]) -> Callable[[], Any]:
    """Returns the operation for another thread, under this one's autocast."""
    states = [
        (each, torch.is_autocast_enabled(each), torch.get_autocast_dtype(each)) for each in ("cpu", "cuda")
    ]

    def run() -> Any:
        for device, is_enabled, dtype in states:
            torch.set_autocast_enabled(device, is_enabled)
            torch.set_autocast_dtype(device, dtype)
        return operation()

    return run


class _SymbolsFirst(TorchFunctionMode):
    """Other modes would get a call before the symbols in it do."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if symbols_in(args, kwargs):
            return Symbol.__torch_function__(func, types, args, kwargs)
        return func(*args, **kwargs or {})
