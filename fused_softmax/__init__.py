"""Softmax kernels for CUDA and the CPU, and the TileLang blocks that they are made of."""

import importlib
from types import ModuleType

from fused_softmax.custom.launching import launch
from fused_softmax.custom.operation import custom_op
from fused_softmax.emulator.context import emulate
from fused_softmax.emulator.errors import EmulationError
from fused_softmax.rows.api.divergence import kl_divergence
from fused_softmax.rows.api.functional import log_softmax, logsumexp, reduce, scan, softmax
from fused_softmax.rows.api.fuse.function import fuse_rows
from fused_softmax.rows.api.loss import cross_entropy, linear_cross_entropy, token_log_probs
from fused_softmax.rows.api.plans import plan
from fused_softmax.rows.api.sampling import sample

__version__ = "0.1.0"  # pyproject.toml reads it from here

__all__ = [
    "EmulationError",
    "blocks",
    "cross_entropy",
    "custom_op",
    "emulate",
    "fuse_rows",
    "kl_divergence",
    "launch",
    "linear_cross_entropy",
    "log_softmax",
    "logsumexp",
    "plan",
    "reduce",
    "sample",
    "scan",
    "softmax",
    "token_log_probs",
]


def __getattr__(name: str) -> ModuleType:
    if name == "blocks":  # on demand, because it imports TileLang, which takes seconds
        return importlib.import_module("fused_softmax.blocks")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
