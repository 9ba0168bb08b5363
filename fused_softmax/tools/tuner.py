"""Compiles each case's candidates, tries each in its own process, and stores the fastest correct one."""

import os
import pkgutil
import tempfile
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from tqdm import tqdm

from fused_softmax.emulator.context import emulate
from fused_softmax.runtime.targets import Gpu, target_of
from fused_softmax.runtime.tuning.tables import read_table, store_winner
from fused_softmax.tools.case import Case
from fused_softmax.tools.isolation import Failure, compile_all, isolated
from fused_softmax.tools.timing import ROUNDS, median_seconds

# By name, because this package does not import `attention`.
_FAMILIES = ("attention.tools.tuning:cases", "fused_softmax.tools.row_cases:cases")
_NOISE = 0.01  # a candidate must beat the default by more than this fraction

Outcomes = dict[str, float | Failure]  # milliseconds, by candidate


def all_cases(dtype: torch.dtype) -> list[Case]:
    return [case for family in _FAMILIES for case in pkgutil.resolve_name(family)(dtype)]


@dataclass(frozen=True)
class Tuner:
    """Tunes for `device`, or does a dry run on tiny problems under the `emulated` architecture."""

    device: torch.device
    emulated: str | None = None
    timeout: float = 120  # for one candidate, in seconds

    @property
    def gpu(self) -> Gpu:
        with emulate(self.emulated) if self.emulated else nullcontext():
            target = target_of(self.device)
        assert isinstance(target, Gpu)
        return target

    def tune(self, cases: Sequence[Case]) -> dict[str, Outcomes]:
        """Tunes each case and stores its winner at once, so that an interruption loses only one case."""
        gpu = self.gpu
        results: dict[str, Outcomes] = {}
        read_table(gpu.name)  # refuses a damaged table before any work is done
        uncompiled = compile_all(gpu, (spec for case in cases for spec in case.candidates(gpu).values()))
        for case in tqdm(cases, "Timing", leave=False):
            outcomes = {
                name: uncompiled.get(spec) or self._try_alone(case, name)
                for name, spec in case.candidates(gpu).items()
            }
            results[case.name] = outcomes
            store_winner(gpu.name, case.name, winner(outcomes))
            tqdm.write(_summary(case.name, outcomes))
        return results

    def _try_alone(self, case: Case, candidate: str) -> float | Failure:
        with tempfile.TemporaryDirectory() as folder:
            return isolated(partial(self._try, case, candidate, self.gpu.name, folder), self.timeout)

    def _try(self, case: Case, candidate: str, device_name: str, folder: str) -> float:
        """Checks and times one candidate. A temporary tuning table selects it, as a user's table would."""
        os.environ["FUSED_SOFTMAX_TUNING"] = folder
        store_winner(device_name, case.name, (candidate, 0))
        torch.manual_seed(0)
        with emulate(self.emulated) if self.emulated else nullcontext():
            call = case.checked_call(self.device, tiny=bool(self.emulated))
            return 1e3 * median_seconds([call], self.device, rounds=1 if self.emulated else ROUNDS)[0]


def winner(outcomes: Outcomes) -> tuple[str, float] | None:
    """Returns the fastest candidate that passed and its time, or None. The first is the default."""
    default = next(iter(outcomes))

    def handicapped(candidate: tuple[str, float]) -> float:
        name, ms = candidate
        return ms * (1 - _NOISE) if name == default else ms

    passed = [(name, ms) for name, ms in outcomes.items() if not isinstance(ms, Failure)]
    return min(passed, key=handicapped, default=None)


def _summary(case: str, outcomes: Outcomes) -> str:
    best = winner(outcomes)
    lines = [case]
    for name, outcome in outcomes.items():
        result = f"dropped: {outcome.reason}" if isinstance(outcome, Failure) else f"{outcome:.3f} ms"
        mark = "*" if best is not None and best[0] == name else " "
        lines.append(f"  {mark} {name}: {result}")
    return "\n".join(lines)
