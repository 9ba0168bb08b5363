"""Makes the plan of a row operation: a function from a call's tensors to its result."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from fused_softmax.rows.operations.descriptors import Span, X
from fused_softmax.rows.operations.softmax import CAUSAL, MASK
from fused_softmax.rows.plan.backend import Backend, launcher
from fused_softmax.rows.plan.cpu import CpuBackend
from fused_softmax.rows.plan.cuda import CudaBackend
from fused_softmax.rows.plan.problem import MASK_DTYPE, RowCall, problem_of
from fused_softmax.runtime.launching.binding import Binding
from fused_softmax.runtime.launching.pages import allocator
from fused_softmax.runtime.pytorch.dispatch import Plan, plan_for
from fused_softmax.runtime.pytorch.shortcuts import Shortcut
from fused_softmax.runtime.spec import Launch, Tensors
from fused_softmax.runtime.targets import Cpu, Target


class RowPlan(Protocol):
    def __call__(self, tensors: Tensors, out: Tensor | None = None) -> Tensor:
        """Returns the result, for which it may use `out`. That must be contiguous and aligned."""


def backend_for(target: Target) -> Backend[Any]:
    """Returns the target's row kernels. This is the one place where the CPU and CUDA part ways."""
    if isinstance(target, Cpu):
        return CpuBackend(target)
    return CudaBackend(target)


def plan_rows(
    target: Target, tensors: Tensors, call: RowCall, backend: Backend[Any] | None = None
) -> RowPlan:
    """Returns the plan of `call` for tensors like these meta tensors. `backend` replaces the target's own."""
    x = tensors[X.name]
    problem = problem_of(call, tensors)
    new_result = allocator(call.result_shape(x), call.dtype, like=x)
    if x.numel() == 0:
        return _EmptyPlan(new_result, call.operation.empty_value or 0)
    if problem is None:
        return _CopyingPlan(call, backend)
    launch = viewing_masks(launcher(backend or backend_for(target), problem), tensors)
    return _KernelPlan(launch, new_result, call.operation.result.name)


def row_shortcut(plan: Plan | None, x: Tensor) -> Shortcut | None:
    """Returns a shortcut from a tensor like `x` to its result, if the plan is one launch on the CPU."""
    if not (isinstance(plan, _KernelPlan) and isinstance(plan.launch, Binding)):
        return None
    launch = plan.launch.by_address({X.name: x, plan.result_name: x})
    if launch is None:
        return None
    new_result = plan.new_result

    def shortcut(x: Tensor) -> Tensor:
        result = new_result(x)
        launch((x.data_ptr(), result.data_ptr()))
        return result

    return shortcut


def viewing_masks(launch: Launch, tensors: Tensors) -> Launch:
    """Returns the launch for operands like `tensors`, of which some may be boolean."""
    masks = tuple(name for name, tensor in tensors.items() if tensor.dtype == torch.bool)
    return _MaskedLaunch(launch, masks) if masks else launch


def run_rows(call: RowCall, tensors: Tensors, out: Tensor | None = None) -> Tensor:
    """Plans and runs `call`, for a plan that learns a row operation's shapes only as it runs."""
    return plan_for(plan_rows, tensors, call=call)(tensors, out)


@dataclass(frozen=True, slots=True)
class _KernelPlan:
    launch: Launch
    new_result: Callable[[Tensor], Tensor]
    result_name: str

    def __call__(self, tensors: Tensors, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = self.new_result(tensors["x"])
        tensors[self.result_name] = out
        self.launch(tensors)
        return out


@dataclass(frozen=True, slots=True)
class _MaskedLaunch:
    """A launch whose boolean tensors, `masks`, are first viewed in the dtype that the kernel declares."""

    launch: Launch
    masks: tuple[str, ...]

    def __call__(self, tensors: Tensors) -> None:
        for name in self.masks:
            tensors[name] = tensors[name].view(MASK_DTYPE)
        self.launch(tensors)


@dataclass(frozen=True)
class _EmptyPlan:
    """The plan for an `x` with no elements, which launches nothing."""

    new_result: Callable[[Tensor], Tensor]
    value: float  # of a row, if there are any

    def __call__(self, tensors: Tensors, out: Tensor | None = None) -> Tensor:
        return self.new_result(tensors[X.name]).fill_(self.value)


@dataclass(frozen=True)
class _CopyingPlan:
    """The plan for strides that need more axes than a kernel has. Dense copies need few."""

    call: RowCall
    backend: Backend[Any] | None

    def __call__(self, tensors: Tensors, out: Tensor | None = None) -> Tensor:
        x = tensors[X.name]
        if self.call.settings[CAUSAL]:  # it takes axes of its own, so it becomes a mask
            queries, keys = x.shape[-2:]
            keeps = x.new_ones((queries, keys), dtype=torch.bool).tril(keys - queries)
            if MASK.name in tensors:
                keeps = keeps & tensors[MASK.name]
            tensors = tensors | {MASK.name: keeps}
        copies = {}
        for operand in self.call.operation.operands:
            if operand.name in tensors:
                tensor = tensors[operand.name]
                expanded = tensor.expand(x.shape) if operand.span is Span.ELEMENT else tensor
                copies[operand.name] = expanded.contiguous()
        call = self.call._replace(settings=self.call.settings.without(CAUSAL))
        return plan_for(plan_rows, copies, call=call, backend=self.backend)(copies, out)
