"""Makes plans: picks kernels and their grids from a call's metadata, and binds all but the tensors."""

from attention.plan.common import Planner
from attention.plan.cpu import CpuPlanner
from attention.plan.sm80 import Sm80Planner
from attention.plan.sm90 import Sm90Planner
from fused_softmax.runtime.targets import Cpu, Target


def planner_for(target: Target) -> type[Planner]:
    """This is where the CPU and CUDA part ways."""
    return CpuPlanner if isinstance(target, Cpu) else Sm90Planner if target.has_wgmma else Sm80Planner
