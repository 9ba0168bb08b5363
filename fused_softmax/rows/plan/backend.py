"""What a back end does for the row operations, and the launches that are made of that."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fused_softmax.rows.operations.descriptors import X
from fused_softmax.rows.operations.softmax import CAUSAL
from fused_softmax.rows.plan.geometry import extent_of
from fused_softmax.rows.plan.problem import Problem
from fused_softmax.rows.plan.tiling import Kernel, Tiling
from fused_softmax.rows.specs import DIAGONAL, WORKSPACE, EndTest, Layout, Phase, Sizes, stride_parameters
from fused_softmax.runtime.launching.pages import allocator, meta
from fused_softmax.runtime.spec import Launch, Tensors

WORKSPACE_DTYPE = torch.float64  # it holds every accumulator exactly, and argmax's columns


class TileReport(NamedTuple):
    """What `fused_softmax.plan` tells of a tiling."""

    rows: int  # on chip at a time, like `cols`
    cols: int
    layout: Layout | None
    bounds: EndTest


class Backend(Protocol[Kernel]):
    """The row kernels of one target."""

    def tiling(self, problem: Problem) -> Tiling[Kernel]:
        """Chooses the kernel and its tiles. Raises if it cannot do what the call forces."""

    def bind(self, problem: Problem, tiling: Tiling[Kernel]) -> Launch:
        """Returns one launch of the tiling's kernel, and starts to compile it."""

    def report(self, tiling: Tiling[Kernel]) -> TileReport: ...


@dataclass(frozen=True)
class SplitLaunch:
    """The launches for split rows, which share a workspace."""

    phases: tuple[Launch, ...]
    new_workspace: Callable[[Tensor], Tensor]

    def __call__(self, tensors: Tensors) -> None:
        tensors[WORKSPACE] = self.new_workspace(tensors[X.name])
        for launch in self.phases:
            launch(tensors)


def launcher(backend: Backend[Kernel], problem: Problem) -> Launch:
    """Returns what runs the problem on a call's tensors, which include its result."""
    tiling = backend.tiling(problem)
    if tiling.parts == 1:
        return backend.bind(problem, tiling)
    phases = (Phase.FOLD, Phase.MERGE) if problem.task.state_size > 0 else (Phase.MERGE,)
    return SplitLaunch(
        phases=tuple(backend.bind(problem, tiling.in_phase(phase)) for phase in phases),
        new_workspace=allocator(_workspace_shape(problem, tiling), WORKSPACE_DTYPE),
    )


def kernel_arguments(problem: Problem, tiling: Tiling[Kernel]) -> dict[str, object]:
    """Returns a value for each parameter in kernels/common/operands.py. Meta tensors stand for the call's."""
    geometry = problem.geometry
    sizes = Sizes(
        outers=geometry.outers,
        inners=geometry.inners,
        rows=geometry.rows,
        cols=geometry.cols,
        tile_rows=tiling.rows,
        tile_cols=tiling.cols,
        parts=tiling.parts,
        part_cols=tiling.part_cols,
        copies=tiling.copies,
    )
    arguments: dict[str, object] = sizes._asdict()
    for name, strides in geometry.strides.items():
        arguments.update(zip(stride_parameters(name), strides, strict=True))
    for option in problem.task.scalars:
        arguments[option.name] = problem.call.settings[option]
    for name, each in problem.placements.items():  # a kernel sees each tensor as flat
        arguments[name] = meta([extent_of(each.shape, each.strides)], each.dtype)
    if problem.task.has(CAUSAL):
        queries, keys = problem.x.shape[-2:]
        arguments[DIAGONAL] = keys - queries
    if tiling.parts > 1:
        arguments[WORKSPACE] = meta(_workspace_shape(problem, tiling), WORKSPACE_DTYPE)
    return arguments


def _workspace_shape(problem: Problem, tiling: Tiling[Kernel]) -> tuple[int]:
    """It is never empty, so that it has an address."""
    return (max(tiling.workspace_size(problem.geometry), 1),)
