"""A call of a row operation, and what a back end sees of it."""

from collections.abc import Mapping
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
from fused_softmax.runtime.spec import Tensors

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
    placements: Mapping[str, Placement]  # of the task's operands, by name
    geometry: Geometry

    @property
    def x(self) -> Placement:
        return self.placements[X.name]


def problem_of(call: RowCall, tensors: Tensors) -> Problem | None:
    """Returns the problem for these meta tensors, or None if their strides need more axes than a kernel's.

    Raises if the operation does not declare one of the tensors or options.
    """
    result = Placement.contiguous(call.dtype, call.result_shape(tensors[X.name]))
    return placed_problem(call, placements_of(tensors) | {call.operation.result.name: result})


def placements_of(tensors: Tensors) -> dict[str, Placement]:
    placements = {}
    for name, x in tensors.items():
        dtype = MASK_DTYPE if x.dtype == torch.bool else x.dtype
        placements[name] = Placement(dtype, x.shape, x.stride(), x.data_ptr())
    return placements


def placed_problem(call: RowCall, placements: Mapping[str, Placement]) -> Problem | None:
    """As `problem_of`, from the placements of the tensors and of the results."""
    dtypes = tuple((name, placement.dtype) for name, placement in placements.items())
    task = Task.of(call.operation, dtypes, tuple(option for option, _ in call.settings.changed))
    geometry = geometry_of(task.operands, placements, call.dim, task.has(CAUSAL))
    return None if geometry is None else Problem(call, task, placements, geometry)


def contiguous_problem(call: RowCall, tensors: Tensors) -> Problem:
    """Returns the problem for contiguous meta tensors, whose strides never need too many axes."""
    problem = problem_of(call, tensors)
    assert problem is not None
    return problem
