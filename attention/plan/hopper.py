"""What the Hopper kernels need around them: a schedule, and for the backward pass a workspace."""

import math
from typing import Any

import torch

from attention.kernels import specs
from attention.kernels.specs import HopperBackward, HopperSpec
from attention.plan import fitting, planning
from attention.problem import Problem, batch_size, is_banded
from fused_softmax.runtime.launching import Launcher, run
from fused_softmax.runtime.targets import Gpu

_BAND = 16  # a warp's queries in `dq_sums`


class PersistentLauncher:
    def __init__(self, gpu: Gpu, spec: HopperSpec, scalars: dict[str, Any]) -> None:
        self._gpu, self._spec, self._scalars = gpu, spec, scalars
        self._launch = Launcher(gpu, spec, scalars)

    def __call__(self, tensors: dict[str, Any]) -> None:
        """Each launch gets a schedule of its own, because launches on other streams may overlap it."""
        spec, q, tasks, sms = self._spec, tensors["q"], self._most_tasks(tensors), self._gpu.processors
        if spec.sorts_sequences:
            schedule = self._sorted(tensors)
        else:  # with a block for every task, nothing reads the counter
            schedule = (q.new_zeros if tasks > sms else q.new_empty)((1, 2), dtype=torch.int32)
        # The most rows that a page and a tile of keys always share.
        rows = 1 if spec.variant.has("cache_leftpad") else math.gcd(tensors["k"].shape[1], spec.keys)
        self._launch(tensors | {"schedule": schedule, "blocks": min(tasks, sms), "box_rows": rows})

    def _most_tasks(self, tensors: dict[str, Any]) -> int:
        spec, scalars, (_, queries, heads, _) = self._spec, self._scalars, tensors["q"].shape
        if isinstance(spec, specs.HopperDecode):
            return len(tensors["lses"]) * math.ceil(tensors["lses"].shape[1] / spec.queries)
        if isinstance(spec, HopperBackward):
            return scalars["batch_workers"] * scalars["head_workers"] * scalars["splits"]
        return scalars["batch"] * heads * math.ceil(queries / spec.queries)

    def _sorted(self, tensors: dict[str, Any]) -> torch.Tensor:
        spec, is_backward = self._spec, isinstance(self._spec, HopperBackward)
        staying, passing, size = ("k", "q", spec.keys) if is_backward else ("q", "k", spec.queries)
        total = tensors[staying].shape[1]
        arguments = {
            "schedule": tensors["q"].new_empty((self._scalars["batch"] + 1, 2), dtype=torch.int32),
            **{"staying": tensors[f"cu_seqlens_{staying}"], "passing": tensors[f"cu_seqlens_{passing}"]},
            **{"total": total, "size": size, "most": self._scalars["splits"] if is_backward else total},
        }
        run(self._gpu, specs.HopperSchedule(), arguments)
        return arguments["schedule"]


def run_backward(
    problem: Problem, spec: Any, gpu: Any, arguments: dict[str, Any], copies: int
) -> torch.Tensor:
    """Returns dq."""
    q, packed = arguments["q"], problem.cu_seqlens_q is not None
    slots, queries, heads, dim = q.shape
    tiles, bands = (
        queries // size + batch_size(problem) if packed else math.ceil(queries / size)
        for size in (spec.queries, _BAND)
    )
    per_head = max(problem.max_seqlen_q, 1) * heads / problem.k.shape[2] * (6 * dim + 2 * spec.value_dim)
    workers = arguments["head_workers"] * (1 if spec.sorts_sequences else arguments["batch_workers"])
    arguments = arguments | {
        "totals": q.new_empty((slots, heads, tiles, len(spec.totals) * spec.queries), dtype=torch.float32),
        "dq_sums": q.new_empty((copies, slots, heads, bands, _BAND * dim), dtype=torch.float32),
        "dq": fitting.new_rows(problem, q.shape, problem.cu_seqlens_q, gpu),
        "has_delta": int("delta" in arguments),
        "delta": arguments.get("delta", arguments["lse"]),
        "l2_swizzle": planning.l2_swizzle(workers, per_head) if is_banded(problem) else 1,
    }
    step = spec.variant.dtype, dim, spec.queries, packed
    run(gpu, specs.HopperPreprocess(*step, spec.value_dim, spec.totals), arguments)
    PersistentLauncher(gpu, spec, arguments)(arguments)
    run(gpu, specs.HopperPostprocess(*step), arguments)
    return arguments["dq"]
