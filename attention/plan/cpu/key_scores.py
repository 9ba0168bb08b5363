"""The CPU's kernel for the scores of `select_keys`."""

import torch

from attention.calls import KeySelection
from attention.kernels.cpu.specs import CpuKeyScores
from attention.kernels.specs import KeyScoresGrid
from attention.plan.cpu.platform import HEAD_ACCESS, Threads
from attention.plan.launches import bind_groups
from attention.plan.protocols import KeyScorer
from attention.plan.workload import Workload
from fused_softmax.runtime.spec import Launch
from fused_softmax.runtime.targets import Cpu

_KEYS_PER_TASK = 1024  # enough to repay packing the task's queries
_SCRATCH_FLOATS = 2**22  # 16 MiB, which malloc reuses, and most L3 caches hold


def key_scorer(cpu: Cpu, work: Workload, call: KeySelection) -> KeyScorer:
    instructions = cpu.matmul_instructions(work.q.dtype)
    spec = CpuKeyScores(work.variant, call.has_key_scales, _KEYS_PER_TASK, instructions)

    def bind(grid: KeyScoresGrid) -> Launch:
        return bind_groups(cpu, spec, grid, Threads.for_tasks(grid.tasks), **call.scalars)

    return KeyScorer(
        bind=bind,
        access=HEAD_ACCESS,
        keys_per_task=spec.keys,
        max_rows_per_task=spec.max_lines // work.heads,
        workers=torch.get_num_threads(),
        scratch_floats=_SCRATCH_FLOATS,
    )
