"""Makes plans: picks kernels and their grids from a call's metadata, and binds all but the tensors."""

import torch

from attention.plan.common import Planner
from attention.plan.cpu import CpuPlanner
from attention.plan.sm80 import Sm80Planner
from attention.plan.sm90 import Sm90Planner
from attention.plan.tiles import Dims, uses_wgmma
from fused_softmax.runtime.spec import dtype_name
from fused_softmax.runtime.targets import Cpu, Target


def planner_for(
    target: Target, dtype: torch.dtype, program: str = "forward", dims: Dims = (1,), float8: bool = False
) -> type[Planner]:
    """This is where the CPU and CUDA part ways. `float8` says whether the keys have 8 bits."""
    if isinstance(target, Cpu):
        return CpuPlanner
    return Sm90Planner if uses_wgmma(target, dtype_name(dtype), program, dims, float8) else Sm80Planner
