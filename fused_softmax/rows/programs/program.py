"""A fused row function as a list of steps, which passes through its custom op as JSON.

Exported programs store that JSON, so a step's name and meaning never change. A step gives either a value per
element or a value per row. Besides the elementwise primitives of formulas/steps.py and "exp", there are:

    input, row_input       the tensor whose index is `value`. A row input has no columns
    number                 a Python number. Unlike a "constant", the kernel gets it at run time
    count                  the number of columns
    sum, amax, amin, argmax, argmin, logsumexp, var      over each row. The variance is the biased one
    softmax, log_softmax   along each row
    gather                 (elements, index): each row's element at its index
    scatter                (value, index): each row's value at its index, and 0 elsewhere

lowering.py adds two reductions that an online softmax gives for free, "exp_sum" and "softmax_max".
"""

import functools
import json
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from fused_softmax.formulas.steps import Step

INPUTS = ("input", "row_input")
REDUCTIONS = ("sum", "amax", "amin", "argmax", "argmin", "logsumexp", "var", "exp_sum", "softmax_max")
SOFTMAXES = ("softmax", "log_softmax")

_WITH_COLUMNS = ("input", "scatter", *SOFTMAXES)
_WITHOUT_COLUMNS = ("gather", *REDUCTIONS)


class Result(NamedTuple):
    """A tensor that the function returns. It may have columns although its step is the same in all."""

    step: int
    dtype: str
    has_columns: bool


class Program(NamedTuple):
    steps: tuple[Step, ...]
    results: tuple[Result, ...]

    def encode(self) -> str:
        return json.dumps(self, separators=(",", ":"))

    def with_columns(self) -> list[bool]:
        """Returns whether each step has a value per element."""
        flags: list[bool] = []
        for step in self.steps:
            flags.append(_has_columns(step, flags))
        return flags


@functools.lru_cache(maxsize=256)
def decode(text: str) -> Program:
    steps, results = json.loads(text)
    return Program(
        tuple(Step(op, dtype, tuple(operands), value) for op, dtype, operands, value in steps),
        tuple(Result(*result) for result in results),
    )


def is_real(step: Step) -> bool:
    return "float" in step.dtype


def reached(roots: Iterable[int], operands_of: Callable[[int], Iterable[int]]) -> list[int]:
    """Returns the roots and all the steps that they need, in the program's order."""
    found = set(roots)
    pending = list(found)
    while pending:
        new = set(operands_of(pending.pop())) - found
        found |= new
        pending += new
    return sorted(found)


def _has_columns(step: Step, earlier: Sequence[bool]) -> bool:
    if step.op in _WITHOUT_COLUMNS:
        return False
    return step.op in _WITH_COLUMNS or any(earlier[operand] for operand in step.operands)


class Builder:
    """Builds a program in which nothing is computed twice."""

    def __init__(self, steps: Iterable[Step] = ()) -> None:
        """Starts from `steps`, which keep their indices."""
        self.steps: list[Step] = []
        self.has_columns: list[bool] = []
        self._known: dict[str, int] = {}  # by repr, which tells -0.0 from 0.0
        for step in steps:
            self._append(step)

    def add(self, op: str, dtype: str, *operands: int, value: float = 0) -> int:
        """Returns the index of a step that does this, which is appended unless there is one.

        Equal numbers stay apart. Otherwise their values would decide the kernel.
        """
        step = Step(op, dtype, operands, value)
        if op != "number" and repr(step) in self._known:
            return self._known[repr(step)]
        return self._append(step)

    def is_in_row(self, index: int) -> int:
        """Returns a step that says whether the value of step `index` is one of the columns."""
        from_first = self.add("ge", "bool", index, self.add("constant", "int64", value=0))
        return self.add(
            "bitwise_and", "bool", from_first, self.add("lt", "bool", index, self.add("count", "int64"))
        )

    def finish(self, results: Sequence[Result]) -> Program:
        """Returns the program, without the steps that no result needs."""
        kept = reached((result.step for result in results), lambda index: self.steps[index].operands)
        moved = {old: new for new, old in enumerate(kept)}
        steps = [self.steps[index] for index in kept]
        return Program(
            tuple(step._replace(operands=tuple(moved[each] for each in step.operands)) for step in steps),
            tuple(result._replace(step=moved[result.step]) for result in results),
        )

    def _append(self, step: Step) -> int:
        self.has_columns.append(_has_columns(step, self.has_columns))
        self.steps.append(step)
        self._known.setdefault(repr(step), len(self.steps) - 1)
        return len(self.steps) - 1
