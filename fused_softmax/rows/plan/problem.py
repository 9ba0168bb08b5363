"""A call of a row operation, and what a back end sees of it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fused_softmax.rows.operations.descriptors import RowOperation, Settings, X
from fused_softmax.rows.operations.reductions import KEEPDIM
from fused_softmax.rows.operations.softmax import CAUSAL
from fused_softmax.rows.plan.geometry import Geometry, Placement, geometry_of
from fused_softmax.rows.plan.tiling import UNFORCED, Forced
from fused_softmax.rows.specs import Task
from fused_softmax.runtime.launching.pages import meta
from fused_softmax.runtime.spec import Tensors, dtype_name

MASK_DTYPE = torch.uint8  # as which kernels read a boolean tensor


class RowCall(NamedTuple):
    """All of a call but its tensors. With their metadata, it is the key of a plan."""

    operation: RowOperation
    dim: int  # counted from the front
    dtype: torch.dtype  # the result's
    settings: Settings = Settings()
    forced: Forced = UNFORCED

    def result_shape(self, x: Tensor) -> tuple[int, ...]:
        return self.operation.result_shape(x.shape, self.dim, bool(self.settings[KEEPDIM]))


@dataclass(frozen=True)
class Problem:
    """A call on tensors of known shapes, strides and alignment."""

    call: RowCall
    task: Task
    placements: tuple[Placement, ...]  # of the task's operands: `x` is first, and the result last
    geometry: Geometry


def problem_of(call: RowCall, tensors: Tensors) -> Problem | None:
    """Returns the problem for these meta tensors, or None if their strides need more axes than a kernel's.

    Raises if the operation does not declare one of the tensors or options.
    """
    result = meta(call.result_shape(tensors[X.name]), call.dtype)
    tensors = tensors | {call.operation.result.name: result}
    dtypes = {name: MASK_DTYPE if x.dtype == torch.bool else x.dtype for name, x in tensors.items()}
    task = Task.of(call.operation, {name: dtype_name(dtype) for name, dtype in dtypes.items()}, call.settings)
    placements = []
    for operand in task.operands:
        x = tensors[operand.name]
        placements.append(Placement(operand, dtypes[operand.name], x.shape, x.stride(), x.data_ptr()))
    geometry = geometry_of(placements, call.dim, task.has(CAUSAL))
    return None if geometry is None else Problem(call, task, tuple(placements), geometry)


def contiguous_problem(call: RowCall, tensors: Tensors) -> Problem:
    """Returns the problem for contiguous meta tensors, whose strides never need too many axes."""
    problem = problem_of(call, tensors)
    assert problem is not None
    return problem
