"""Gives a plan the numbers that its mods load at run time. See mods/numbers.py."""

from dataclasses import dataclass
from typing import Any

import torch

from attention.mods.numbers import Number, with_changed_numbers_loaded
from attention.problem import Problem, captured_name
from fused_softmax.runtime.launching.pages import meta
from fused_softmax.runtime.pytorch.dispatch import Plan
from fused_softmax.runtime.spec import Tensors


def changing_numbers(problem: Problem) -> tuple[Problem, dict[str, Number]]:
    """Makes each of the mods' numbers that has changed between calls one more captured tensor.

    Returns the problem with those tensors, and the numbers by the tensors' names.
    """
    score, mask = problem.score, problem.mask
    first = len(score.captured)
    score_mod, numbers = _with_loads(score.score_mod, first)
    mask_mod, mask_numbers = _with_loads(mask.mask_mod, first + len(numbers))
    numbers += mask_numbers
    if not numbers:
        return problem, {}
    captured = [*score.captured, *(meta((1,), number.dtype) for number in numbers)]
    score = score._replace(score_mod=score_mod, captured=captured)
    problem = problem._replace(score=score, mask=mask._replace(mask_mod=mask_mod))
    return problem, {captured_name(index): _rounded(number) for index, number in enumerate(numbers, first)}


def loading_numbers(numbers: dict[str, Number], plan: Plan) -> Plan:
    """Returns a plan that first adds the tensors of `changing_numbers` to the call's."""
    return _WithNumbers(numbers, plan) if numbers else plan


@dataclass(frozen=True)
class _WithNumbers:
    numbers: dict[str, Number]
    plan: Plan

    def __call__(self, tensors: Tensors) -> Any:
        for name, number in self.numbers.items():
            tensors[name] = tensors["q"].new_full((1,), number.value, dtype=number.dtype)
        return self.plan(tensors)


def _with_loads(mod: str, first_capture: int) -> tuple[str, list[Number]]:
    return with_changed_numbers_loaded(mod, first_capture) if mod else (mod, [])


def _rounded(number: Number) -> Number:
    """Rounds and wraps a number as a kernel's constant is. A fill would refuse one that overflows."""
    widest = torch.float64 if number.dtype.is_floating_point else torch.int64
    exact = torch.tensor(number.value, dtype=widest, device="cpu")
    return number._replace(value=exact.to(number.dtype).item())
