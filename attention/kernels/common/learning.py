"""Sums the gradients of the tensors that a score_mod captures, and of ALiBi's slopes.

Each load from such a tensor gives every score a term for one element. `dcaptured` has the sums of all the
tensors end to end, in several copies. They are float64, because an element may get a term from every score.
"""

from abc import ABC, abstractmethod
from typing import Any

import tilelang.language as T

from attention.kernels.variant import Variant
from attention.mods.program import decode
from attention.problem import SLOPES
from fused_softmax.blocks.scalars import remainder
from fused_softmax.runtime.language.tracing import Buffer, Expr, assign, settled, variable, when


@T.macro
def add_atomically(tensor: Buffer, index: tuple[Expr, ...], value: Expr) -> None:
    T.atomic_add(tensor[index], value)


class CapturedGradients(ABC):
    """Takes the terms of a task's scores. `loads` number the mod's steps that get them, or `SLOPES`."""

    def __init__(self, args: Any, variant: Variant) -> None:
        steps = decode(variant.score_mod) if variant.learned and variant.score_mod else []
        self.args = args
        self.loads = [
            n for n, step in enumerate(steps) if step.op == "load" and step.value in variant.learned
        ]
        if SLOPES in variant.learned:
            self.loads.append(SLOPES)

    @abstractmethod
    def add(self, load: int, element: Expr, term: Expr) -> None:
        """`load` is the number of the mod's step, and `element` an index into `dcaptured`."""


class AtomicGradients(CapturedGradients):
    """For a GPU thread. Consecutive terms for one element, such as a slope, share an atomic addition."""

    def __init__(self, args: Any, variant: Variant) -> None:
        super().__init__(args, variant)
        self._runs = {load: (variable(0), variable(T.float32(0))) for load in self.loads}

    def add(self, load: int, element: Expr, term: Expr) -> None:
        current, total = self._runs[load]
        element = settled(element)
        with when(element != current):
            self._flush(current, total)
            assign(current, element)
        assign(total, total + term)

    def flush(self) -> None:
        for run in self._runs.values():
            self._flush(*run)

    def _flush(self, element: Expr, total: Expr) -> None:
        with when(total != 0):
            copy = remainder(T.get_block_binding(), self.args.dcaptured.shape[0])
            add_atomically(self.args.dcaptured, (copy, element), T.cast(total, "float64"))
            assign(total, T.float32(0))
