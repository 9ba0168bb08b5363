"""Runs one part of the benchmark, within its time."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from unittest import mock

import torch

from benchmarks import (
    attention_workloads,
    ceilings,
    corners,
    correctness,
    derivative_workloads,
    flex_workloads,
    fused_workloads,
    peer_workloads,
    row_workloads,
    sampling_workloads,
    select_workloads,
    serving_workloads,
    sparse_workloads,
    vocabulary_workloads,
    weights_workloads,
)
from benchmarks.results import Results
from benchmarks.workload import Entry, Setting
from fused_softmax.runtime import targets
from fused_softmax.runtime.launching import background, binding
from fused_softmax.runtime.spec import Kernel, Spec, dtype_name
from fused_softmax.tools.isolation import Failure, compile_all, isolated


def _trainers(setting: Setting) -> Iterator[Entry]:
    if setting.rehearses:  # a trainer looks for the real GPU
        return
    from benchmarks import trainers  # it takes seconds to import TRL, which no other part needs

    yield from trainers.steps(setting)


def _models(setting: Setting) -> Iterator[Entry]:
    if setting.on_gpu:
        return
    from benchmarks import model_workloads  # it takes seconds to import transformers

    yield from model_workloads.models(setting)


_ROW_PARTS: dict[str, Callable[[Setting], Iterator[Entry]]] = {
    **{op: partial(row_workloads.softmaxes, op) for op in ("softmax", "log_softmax")},
    "losses": row_workloads.losses,
    "reductions": row_workloads.reductions,
    "vocabulary": vocabulary_workloads.losses,
    "trainers": _trainers,
    "sampling": sampling_workloads.draws,
    "fused": fused_workloads.functions,
}
_TIMED = {
    "attention": attention_workloads.forward,
    "training": attention_workloads.training,
    "derivatives": derivative_workloads.derivatives,
    "decode": attention_workloads.decoding,
    "serving": serving_workloads.steps,
    "sparse": sparse_workloads.chosen_keys,
    "select": select_workloads.selections,
    "weights": weights_workloads.looks,
    **_ROW_PARTS,
    "flex": flex_workloads.variants,
    "peers": peer_workloads.contests,
    "models": _models,
    "corners": corners.odd_shapes,
    "calls": corners.small_calls,
}
PARTS = ("correctness", *_TIMED)
_SECONDS = 7 * 60  # after which a part starts nothing new, so that it ends within 8 minutes

Step = Callable[[], object]


@dataclass(frozen=True)
class Run:
    setting: Setting
    only: str
    results: Results

    def part(self, part: str) -> bool:
        """Runs the steps that the results lack. Returns whether it got to the part's end."""
        deadline = time.monotonic() + _SECONDS
        steps = self._steps(part)
        if steps:
            self._compile(part)
        for name, _, step in steps:
            if time.monotonic() > deadline:
                return False
            try:
                step()
            except ArithmeticError as error:
                raise SystemExit(f"{name}: {error}") from None
            self.results.save()
        return True

    def _compile(self, part: str) -> None:
        """Compiles a part's kernels side by side. If they cannot be found, its steps will show why."""
        kernels = isolated(partial(self._kernels, part), _SECONDS)
        if not isinstance(kernels, Failure):
            compile_all(targets.target_of(self.setting.device), kernels)

    def _steps(self, part: str) -> list[tuple[str, Step, Step]]:
        """Returns each step's name, our side of it alone, and the whole."""
        return list(self._checks() if part == "correctness" else self._timings(part))

    def _kernels(self, part: str) -> list[Spec]:
        """Returns a part's specs. Finding them launches nothing, and spoils the process's caches."""
        specs = []

        def note(_: targets.Target, spec: Spec) -> Kernel:
            specs.append(spec)
            return lambda arguments: lambda tensors: None

        with (
            self.setting.active(),
            mock.patch.object(binding, "load", note),
            mock.patch.object(background, "start"),
        ):
            for _, ours, _ in self._steps(part):
                with suppress(ArithmeticError):
                    ours()
        return specs

    def _checks(self) -> Iterator[tuple[str, Step, Step]]:
        def passes(name: str, check: Step) -> None:
            check()
            self.results.data["passed"].append(name)

        for name, check in correctness.checks(self.setting):
            if self.only in name and name not in self.results.data["passed"]:
                yield name, check, partial(passes, name, check)

    def _timings(self, part: str) -> Iterator[tuple[str, Step, Step]]:
        for setting in self._settings(part):
            for entry in _TIMED[part](setting):
                key = {
                    "part": part,
                    "name": entry.name,
                    "size": entry.size,
                    "dtype": dtype_name(setting.dtype),
                }
                name = f"{entry.name}, {entry.size}, {key['dtype']}"
                if self.only in name and not self.results.has(key):
                    yield name, partial(_our_side, entry), partial(self._time, entry, setting, key)

    def _time(self, entry: Entry, setting: Setting, key: dict[str, str]) -> None:
        data = self.results.data
        if key["dtype"] not in data["ceilings"]:
            data["ceilings"][key["dtype"]] = ceilings.measure(setting)
        data["timed"].append(key | entry.build().measure(setting))

    def _settings(self, part: str) -> list[Setting]:
        if self.setting.rehearses:
            return [self.setting]
        other = torch.float16 if self.setting.on_gpu and part not in _ROW_PARTS else torch.float32
        dtypes = [other, self.setting.dtype]
        if self.setting.on_gpu and part in ("attention", "training"):
            dtypes.append(torch.float32)
        return [replace(self.setting, dtype=dtype) for dtype in dtypes]


def _our_side(entry: Entry) -> None:
    entry.build().ours()
