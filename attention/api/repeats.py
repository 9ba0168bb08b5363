"""Lets a call skip its checks and planning if it differs from an earlier one only in its tensors' values.

A decode step makes the same small call in every layer, and checking costs more than computing.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from attention.plan import decode
from attention.problem import TENSORS, Problem
from fused_softmax.rows.plan.planner import describe
from fused_softmax.runtime.dispatch import is_inference

_MOST_REMEMBERED = 256


class Repeat:
    """All of a checked problem but its tensors, which it must not keep alive."""

    def __init__(
        self, problem: Problem, attend: Callable[[Problem], decode.Results], append: Any = None
    ) -> None:
        self._scalars, self.attend, self.append = problem[TENSORS:], attend, append

    def problem(self, given: Problem) -> Problem:
        return Problem._make(given[:TENSORS] + self._scalars)


_remembered: dict[Hashable, Repeat] = {}


def look_up(given: Problem, options: tuple[Any, ...], more: Sequence[Any] = ()) -> tuple[Any, Repeat | None]:
    """`given` has the caller's tensors, unchecked. The key is None if the call must go the long way."""
    arguments: tuple[Any, ...] = (*given[:TENSORS], *more)
    present = [x for x in arguments if x is not None]
    if not is_inference(*present):
        return None, None
    key = (options, torch.get_num_threads(), *[x if x is None else describe(x) for x in arguments])
    try:
        return key, _remembered.get(key)
    except TypeError:  # an option is a list
        return None, None


def can_remember(key: Any, given: Problem, checked: Problem) -> bool:
    """Only if checking converted no tensor, and no option can change behind the key's back."""
    if key is None or not _is_constant(key[0]):
        return False
    return all(before is after for before, after in zip(given[:TENSORS], checked, strict=False))


def remember(key: Hashable, repeat: Repeat) -> Repeat:
    if len(_remembered) >= _MOST_REMEMBERED:
        _remembered.clear()
    _remembered[key] = repeat
    return repeat


def _is_constant(option: object) -> bool:
    if isinstance(option, tuple):
        return all(map(_is_constant, option))
    return option is None or isinstance(option, int | float | str)
