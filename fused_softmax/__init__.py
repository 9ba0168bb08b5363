"""Softmax kernels for CUDA and the CPU, and the TileLang blocks that they are made of."""

import importlib
from types import ModuleType

from fused_softmax.custom import custom_op, launch
from fused_softmax.emulator.context import emulate
from fused_softmax.emulator.errors import EmulationError
from fused_softmax.rows.api.functional import log_softmax, logsumexp, reduce, scan, softmax
from fused_softmax.rows.api.loss import cross_entropy
from fused_softmax.rows.api.plans import plan

__all__ = [
    "EmulationError",
    "blocks",
    "cross_entropy",
    "custom_op",
    "emulate",
    "launch",
    "log_softmax",
    "logsumexp",
    "plan",
    "reduce",
    "scan",
    "softmax",
]


def __getattr__(name: str) -> ModuleType:
    if name == "blocks":  # on demand, because it imports TileLang, which takes seconds
        return importlib.import_module("fused_softmax.blocks")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
