"""Turns a mod's Python numbers that change between calls, such as a decode offset, into run-time values.

A number starts as a constant of the kernel. Once a program that is otherwise the same has had another value
there, the kernel loads it from a tensor of one element. This happens below the ops, so that what autograd
saves and what a tracer records do not depend on earlier calls.
"""

from typing import NamedTuple

import torch

from attention.mods.program import decode, encode
from fused_softmax.formulas.steps import Step

_MAX_NUMBERS = 32  # in one mod. Each is a parameter of the kernel, and a GPU has 4 KB for those


class Number(NamedTuple):
    value: float
    dtype: torch.dtype


class _History(NamedTuple):
    first_steps: list[Step]
    changed: set[int]  # the steps whose constant has had another value since


histories: dict[tuple[Step, ...], _History] = {}  # by the steps, with every constant 0


def with_changed_numbers_loaded(program: str, first_capture: int) -> tuple[str, list[Number]]:
    """Returns the program, and the numbers that it now loads, as captured tensors from `first_capture` on."""
    steps = decode(program)
    outline = tuple(step._replace(value=0) if step.op == "constant" else step for step in steps)
    history = histories.setdefault(outline, _History(list(steps), set()))
    for index, (step, first) in enumerate(zip(steps, history.first_steps, strict=True)):
        if repr(step.value) != repr(first.value):  # a repr tells -0.0 from 0.0, and NaN's equals itself
            history.changed.add(index)

    numbers: list[Number] = []
    for index in sorted(history.changed)[:_MAX_NUMBERS]:
        step = steps[index]
        steps[index] = Step("load", step.dtype, (), first_capture + len(numbers))
        numbers.append(Number(step.value, getattr(torch, step.dtype)))
    return encode(steps), numbers
