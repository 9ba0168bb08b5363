"""Gives a plan the numbers that its mods load at run time. See mods/numbers.py."""

from collections.abc import Callable
from typing import Any

import torch

from attention.mods.numbers import Number, with_changed_numbers_loaded
from fused_softmax.runtime.launching.pages import meta
from fused_softmax.runtime.pytorch.dispatch import Plan
from fused_softmax.runtime.spec import Tensors


def plan_with_numbers(
    planner: Callable[[Tensors, dict[str, Any]], Plan], tensors: Tensors, scalars: dict[str, Any]
) -> Plan:
    """Returns `planner(tensors, scalars)`, where each changing number is one more captured tensor."""
    captured = sum(name.startswith("captured") for name in tensors)
    programs: dict[str, str] = {}
    numbers: list[Number] = []
    for mod in ("score_mod", "mask_mod"):
        if scalars[mod]:
            programs[mod], more = with_changed_numbers_loaded(scalars[mod], captured + len(numbers))
            numbers += more
    if not numbers:
        return planner(tensors, scalars)

    named = {f"captured{index}": number for index, number in enumerate(numbers, captured)}
    metas = {name: meta((1,), number.dtype) for name, number in named.items()}
    plan = planner(tensors | metas, scalars | programs)
    # The cast rounds and wraps as a kernel's constant does, where a fill would refuse what overflows.
    values = {name: _widest(number).to(number.dtype).item() for name, number in named.items()}

    def run(given: Tensors) -> Any:
        for name, value in values.items():
            given[name] = given["q"].new_full((1,), value, dtype=named[name].dtype)
        return plan(given)

    return run


def _widest(number: Number) -> torch.Tensor:
    dtype = torch.float64 if number.dtype.is_floating_point else torch.int64
    return torch.tensor(number.value, dtype=dtype, device="cpu")
