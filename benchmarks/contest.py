"""A workload whose sides each run in a process of their own, so that they share no threads and no heap."""

import pkgutil
from collections import defaultdict
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.side_process import SideProcess
from benchmarks.workload import OURS, PYTORCH, Setting, check_sides
from fused_softmax.tools.timing import ROUNDS, median_of_bursts

_processes: dict[str, SideProcess] = defaultdict(SideProcess)  # kept, since an import takes seconds


@dataclass(frozen=True)
class Contest:
    """Each of the `sides` is the "module:name" of a function from `problem` and `dtype` to a `Prepared`."""

    problem: Any
    dtype: torch.dtype
    sides: dict[str, str]
    flops: float = 0
    bytes: float = 0
    rounds: int = ROUNDS

    def ours(self) -> Tensor:
        """Runs our side in this process."""
        return pkgutil.resolve_name(self.sides[OURS])(self.problem, self.dtype).run()

    def measure(self, setting: Setting) -> dict[str, Any]:
        """Checks each side against PyTorch, and times those that pass in alternating rounds."""
        calls = {
            name: cache(partial(_processes[name].prepare, function, self.problem, self.dtype))
            for name, function in self.sides.items()
        }
        passed, untimed = check_sides(calls, calls[PYTORCH](), setting.dtype)
        seconds = median_of_bursts([_processes[name].burst for name in passed], self.rounds)
        times = {name: each * 1e3 for name, each in zip(passed, seconds, strict=True)}
        record = {"ms": times, "untimed": untimed, "flops": self.flops, "bytes": self.bytes}
        record["remarks"] = {name: _processes[name].remarks() for name in passed}
        if len(self.sides) > 2:
            record["fastest"] = min(times.keys() - {OURS}, key=times.__getitem__)
        return record
