"""`python -m fused_softmax check`: runs each family of kernels against float64, in a process of its own."""

import os
import pkgutil
import textwrap
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, fields
from enum import Enum
from functools import partial
from pathlib import Path

import torch

from fused_softmax.emulator.context import emulate
from fused_softmax.runtime.spec import Spec
from fused_softmax.runtime.targets import Target, target_of
from fused_softmax.tools import info
from fused_softmax.tools.family import Family
from fused_softmax.tools.isolation import Failure, compile_all, isolated
from fused_softmax.tools.precompile import kernels_of

# By name, because this package does not import `attention`.
_FAMILIES = ("fused_softmax.tools.row_families:FAMILIES", "attention.tools.families:FAMILIES")
_STATUS_WIDTH = 8  # "FAILED", and a gap


def all_families() -> list[Family]:
    return [family for name in _FAMILIES for family in pkgutil.resolve_name(name)]


@dataclass
class Outcome:
    family: Family
    kernels: list[Spec]
    failure: Failure | None = None


@dataclass(frozen=True)
class Checker:
    """Checks the kernels of `device`, or on the CPU those of the `emulated` architecture."""

    device: torch.device
    emulated: str | None = None
    timeout: float = 60  # for one family, in seconds, once its kernels are compiled

    def check(self, families: Sequence[Family]) -> bool:
        """Prints the machine, each family's outcome, a verdict and a report. Returns whether all passed."""
        machine = _machine()
        print(*machine, "", sep="\n", flush=True)
        with self._emulating():
            target = target_of(self.device)

        outcomes = [_planned(family, target) for family in families]
        uncompiled = compile_all(target, (spec for outcome in outcomes for spec in outcome.kernels))
        for outcome in outcomes:
            if outcome.failure is None:
                outcome.failure = self._run(outcome, uncompiled)
            print(_summary(outcome), flush=True)

        failed = [outcome for outcome in outcomes if outcome.failure]
        place = f"emulated {target}" if self.emulated else str(target)
        if failed:
            verdict = f"FAILED: {len(failed)} of {len(outcomes)} families of kernels on {place}"
        else:
            verdict = f"Passed: {len(outcomes)} of {len(outcomes)} families of kernels on {place}"
        report = ["```", *machine, "", verdict, *map(_summary, failed), "```"]
        print("", verdict, "", "For a bug report:", "", *report, sep="\n")
        return not failed

    def _run(self, outcome: Outcome, uncompiled: dict[Spec, Failure]) -> Failure | None:
        for spec in outcome.kernels:
            if spec in uncompiled:
                return Failure(f"{spec.title} did not compile: {uncompiled[spec].reason}")
        return isolated(partial(self._check_here, outcome.family), self.timeout)

    def _check_here(self, family: Family) -> None:
        with self._emulating():
            family.check(self.device)

    def _emulating(self) -> AbstractContextManager[None]:
        return emulate(self.emulated) if self.emulated else nullcontext()


def _machine() -> list[str]:
    """What `info` prints, and our settings. The home folder's name is left out, since this gets published."""
    settings = [f"{name}={value}" for name, value in os.environ.items() if name.startswith("FUSED_SOFTMAX_")]
    lines = [*info.report(), info.line("Settings", " ".join(sorted(settings)) or "none")]
    return [line.replace(f"{Path.home()}/", "~/") for line in lines]


def _planned(family: Family, target: Target) -> Outcome:
    """Finds the family's kernels, and runs none."""
    try:
        return Outcome(family, kernels_of(family.launch, target))
    except Exception as error:
        return Outcome(family, [], Failure.of(error))


def _summary(outcome: Outcome) -> str:
    status = "FAILED" if outcome.failure else "ok"
    details = [_described(spec) for spec in outcome.kernels]
    if outcome.failure:
        details.append(outcome.failure.reason)
    heading = f"{status:{_STATUS_WIDTH}}{outcome.family.name}\n"
    return heading + textwrap.indent("\n".join(details), " " * (_STATUS_WIDTH + 2))


def _described(spec: Spec) -> str:
    """Returns a kernel's name and how it was tiled. What it computes is in its family's name."""
    choices = []
    for field in fields(spec):
        value = getattr(spec, field.name)
        if isinstance(value, Enum):
            value = value.value
        if type(value) in (int, str) or field.name == "tile":
            choices.append(f"{field.name}={value}")
    return f"{spec.title}({', '.join(choices)})"
