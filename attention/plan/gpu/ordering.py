"""The order of a GPU kernel's tasks: the L2 swizzle, and a packed batch's schedule."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from attention.kernels.gpu.specs import CudaSchedule, CudaSpec, ScheduleRule, ScheduleScalars
from attention.kernels.specs import ForwardScalars, Scheduled
from attention.kernels.variant import Variant, tensor_types
from attention.plan.launches import bind_groups
from attention.plan.results import Allocate
from attention.plan.workload import Workload
from attention.problem import is_banded
from fused_softmax.runtime.launching.pages import allocator
from fused_softmax.runtime.spec import Launch, Tensors
from fused_softmax.runtime.targets import Gpu

_L2_BYTES = 2**25  # that the tiles of the inner loop may take


def l2_swizzle(work: Workload, heads: int, bytes_per_head: float) -> int:
    """Returns how many heads' tiles are scheduled together. Without a band, all tiles are equally long."""
    return heads_in_l2(heads, bytes_per_head) if is_banded(work.problem.mask) else 1


def heads_in_l2(heads: int, bytes_per_head: float) -> int:
    """Returns the size of equal groups of heads, each of which fits the L2."""
    groups = math.ceil(heads / max(_L2_BYTES // bytes_per_head, 1))
    return math.ceil(heads / groups)


def forward_scalars(work: Workload, spec: CudaSpec, decoded: int) -> ForwardScalars:
    """The forward's inner loop is over K and V, which a group of query heads shares."""
    keys = max(work.lengths.max_seqlen_k, 1)
    bytes_per_kv_head = keys * work.k.element_size() * (spec.dim + spec.value_dim)
    swizzle = l2_swizzle(work, work.q.shape[0] * work.heads, bytes_per_kv_head / work.group)
    return ForwardScalars(l2_swizzle=swizzle, decoded=decoded)


def schedule_allocator(sequences: int) -> Allocate:
    """Allocates a schedule: a row per sequence, and the row with the tile scheduler's counter."""
    return allocator((sequences + 1, len(Scheduled._fields)), torch.int32)


@dataclass(frozen=True)
class DeviceSchedule:
    """Makes a packed batch's table of `Scheduled` rows with a kernel, so that the host never waits."""

    lengths: tuple[str, ...]  # the tensors that the kernel reads
    allocate: Allocate
    launch: Launch

    @classmethod
    def of(
        cls, gpu: Gpu, work: Workload, rule: ScheduleRule, *, tile: int, max_tasks: int
    ) -> "DeviceSchedule":
        """Plans the schedule of a kernel whose outer loop takes `tile` rows per task."""
        mask = work.problem.mask
        q0, q1, q2, _ = work.q.shape
        k0, k1, k2, _ = work.k.shape
        scalars = ScheduleScalars(
            q0,
            q1,
            q2,
            k0,
            k1,
            k2,
            work.batch,
            work.appended,
            mask.left,
            mask.right,
            size=tile,
            tasks=max_tasks,
        )
        spec = CudaSchedule(Variant("", tensor_types(work.length_tensors)), type(rule))
        return cls(
            tuple(work.length_tensors), schedule_allocator(work.batch), bind_groups(gpu, spec, scalars, rule)
        )

    def __call__(self, tensors: Tensors) -> Tensor:
        schedule = self.allocate(tensors["q"])
        inputs = {"schedule": schedule}
        for name in self.lengths:
            inputs[name] = tensors[name]
        self.launch(inputs)
        return schedule
