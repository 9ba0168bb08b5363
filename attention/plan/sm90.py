"""Attention's plans on Hopper, whose kernels are persistent."""

import math
from typing import Any

import torch

from attention.kernels.sm90 import specs
from attention.kernels.specs import Scheduled
from attention.plan.common import Allocate
from attention.plan.sm80 import Sm80Planner, l2_swizzle
from attention.problem import is_banded
from fused_softmax.runtime.launching.pages import allocator
from fused_softmax.runtime.spec import Launch, Tensors

_BUSY = 0.85  # the share of the SMs' time that decode should use


class Sm90Planner(Sm80Planner):
    def always_decodes(self) -> bool:
        """Two consumers leave no registers for the warps that widen 8-bit keys."""
        return bool(self.float8)

    def launcher(self, spec: Any, workers: int, **fixed: Any) -> Launch:
        """Each launch gets a tile scheduler's table of its own, because others may overlap it."""
        sms = self.target.processors
        # The most rows that a page and a tile of keys always share.
        box_rows = 1 if "cache_leftpad" in self.tensors else math.gcd(self.k.shape[1], spec.keys)
        launch = super().launcher(spec, workers, **fixed, blocks=min(workers, sms), box_rows=box_rows)
        if spec.sorts_sequences and isinstance(spec, specs.HopperDecode):
            return launch  # the merge needs its schedule too, so the caller brings it
        new_schedule = self._sorter(spec, fixed) if spec.sorts_sequences else _counter(workers > sms)

        def run(tensors: Tensors) -> None:
            tensors["schedule"] = new_schedule(tensors)
            launch(tensors)

        return run

    def _sorter(self, spec: Any, fixed: dict[str, Any]) -> Allocate:
        if isinstance(spec, specs.HopperBackward):
            return self.scheduler(spec, self.k.shape[1] // spec.keys + self.batch, most_tiles=fixed["splits"])
        return self.scheduler(spec, self.q.shape[1] // spec.queries + self.batch, decoded=fixed["decoded"])

    def splits_to_fill(self, tasks: int) -> int:
        """One block keeps an SM's loads in flight, so the fewest splits whose waves are nearly full."""
        sms = self.target.processors
        return next(n for n in range(1, sms + 1) if tasks * n >= _BUSY * sms * math.ceil(tasks * n / sms))

    def backward_launcher(self, spec: Any, workers: dict[str, int]) -> Launch:
        if spec.sorts_sequences and not self.is_deterministic():  # the sort leaves no task empty
            workers = workers | {"splits": math.ceil(self.k.shape[1] / spec.keys)}
        rows_per_head = max(self.lengths.max_seqlen_q, 1) * self.q.shape[2] / self.k.shape[2]
        per_head = rows_per_head * (6 * spec.dim + 2 * spec.value_dim)  # the bytes of Q, dQ's sums and dO
        together = workers["head_workers"] * (1 if spec.sorts_sequences else workers["batch_workers"])
        swizzle = l2_swizzle(together, per_head) if is_banded(self.problem.mask) else 1
        return self.launcher(spec, math.prod(workers.values()), **workers, l2_swizzle=swizzle)


def _counter(is_read: bool) -> Allocate:
    """A schedule that has only the counter. With a block for every task, nothing reads it."""
    new = allocator((1, len(Scheduled._fields)), torch.int32)
    return (lambda tensors: new(tensors["q"]).zero_()) if is_read else lambda tensors: new(tensors["q"])
