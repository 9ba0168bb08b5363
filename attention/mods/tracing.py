"""Traces a mod into a program. That is cheap enough for every call, so a changed closure is never missed."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attention.mods.recorder import Recorder, Run, Symbol, symbols_in
from fused_softmax.torch_internals import is_intercepted

Mod = Callable[..., Any]


def trace(name: str, mod: Mod, device: torch.device, captured: list[Tensor]) -> str:
    """Traces a "score_mod" or "mask_mod" into a program, and adds the tensors it reads to `captured`."""
    check_callable(name, mod)
    with hidden_from_tracers() as run:
        recorder = Recorder(name, device, captured, run)
        return recorder.program(mod(*recorder.inputs))


def check_callable(name: str, mod: Mod) -> None:
    if not callable(mod):
        raise TypeError(f"{name} must be a function, not {type(mod).__name__}")


@contextmanager
def hidden_from_tracers() -> Iterator[Run]:
    """PyTorch's tracers, modes and transforms must see operations on captured tensors, and none on symbols.

    All of them belong to a thread, so the latter run on another.
    """
    if not is_intercepted():
        yield lambda operation: operation()
        return
    with ThreadPoolExecutor(1) as thread, _SymbolsFirst():
        yield lambda operation: thread.submit(operation).result()


class _SymbolsFirst(TorchFunctionMode):
    """Other modes would get a call before the symbols in it do."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if symbols_in(args, kwargs):
            return Symbol.__torch_function__(func, types, args, kwargs)
        return func(*args, **kwargs or {})
