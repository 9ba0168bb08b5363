"""Traces a mod into a program. That is cheap enough for every call, so a changed closure is never missed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attention.mods.recorder import ModRecorder
from fused_softmax.formulas.hiding import hidden_from_tracers

Mod = Callable[..., Any]


def trace(name: str, mod: Mod, device: torch.device, captured: list[Tensor]) -> str:
    """Traces a "score_mod" or "mask_mod" into a program, and adds the tensors it reads to `captured`."""
    check_callable(name, mod)
    with hidden_from_tracers() as run:
        recorder = ModRecorder(name, device, captured, run)
        return recorder.program(mod(*recorder.inputs))


def check_callable(name: str, mod: Mod) -> None:
    if not callable(mod):
        raise TypeError(f"{name} must be a function, not {type(mod).__name__}")
