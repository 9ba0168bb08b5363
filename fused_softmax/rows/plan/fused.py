"""The plan of a fused function: one row kernel, with any number of inputs and results."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from fused_softmax.rows.operations.descriptors import Option, Settings, Span, X
from fused_softmax.rows.operations.fused import MINUS_ZERO, fused_operation, number_name
from fused_softmax.rows.plan.backend import launcher
from fused_softmax.rows.plan.planner import backend_for, viewing_masks
from fused_softmax.rows.plan.problem import RowCall, placed_problem, placements_of
from fused_softmax.rows.programs.lowering import Lowered, lower, with_index_check
from fused_softmax.rows.programs.program import INPUTS, Program, Result, decode
from fused_softmax.runtime.launching.pages import allocator, meta
from fused_softmax.runtime.pytorch.dispatch import Plan, plan_for
from fused_softmax.runtime.spec import Launch, Tensors
from fused_softmax.runtime.targets import Target


def broadcast_shape(shapes: Sequence[Sequence[int]]) -> tuple[int, ...] | None:
    """Returns the shape that all broadcast to, or None. PyTorch's own function imports SymPy."""
    sizes = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(sizes) - len(shape)):
            if sizes[axis] == 1:
                sizes[axis] = size
            elif size != 1 and size != sizes[axis]:
                return None
    return tuple(sizes)


def whole_shape(inputs: Sequence[Tensor]) -> tuple[int, ...]:
    """Returns (*rows, columns). Each input's last dimension is the columns, which for a row input is 1."""
    shape = broadcast_shape([(1,), *(x.shape for x in inputs)])
    if shape is None:
        raise ValueError(f"inputs of the shapes {[tuple(x.shape) for x in inputs]} do not broadcast")
    return shape


def result_shape(result: Result, whole: Sequence[int]) -> tuple[int, ...]:
    return tuple(whole) if result.has_columns else (*whole[:-1], 1)


def plan_fused(target: Target, tensors: Tensors, program: str) -> Plan:
    """Returns the plan for inputs like these meta tensors, which are in the program's order."""
    decoded = decode(program)
    checked = with_index_check(decoded) if target.checks_values else None
    own = checked or decoded
    whole = whole_shape(list(tensors.values()))
    new_results = [allocator(result_shape(each, whole), getattr(torch, each.dtype)) for each in own.results]

    has_work = any(math.prod(result_shape(result, whole)) > 0 for result in own.results)
    kernel = _kernel_for(target, tensors, own, whole) if has_work else _launch_nothing
    if kernel is None:
        return _CopyingPlan(program, whole)
    if checked is None:
        return _FusedPlan(kernel, tuple(new_results))
    # This passes the check where a stand-in target launches nothing, as in compiling ahead of time.
    new_check = partial(Tensor.new_ones, size=result_shape(own.results[-1], whole), dtype=torch.bool)
    return _IndexCheckingPlan(_FusedPlan(kernel, (*new_results[:-1], new_check)), whole[-1])


Kernel = Callable[[Tensors, list[Tensor]], None]  # of the inputs, and all the results


@dataclass(frozen=True)
class _FusedPlan:
    kernel: Kernel
    new_results: tuple[Callable[[Tensor], Tensor], ...]

    def __call__(self, tensors: Tensors) -> tuple[Tensor, ...]:
        like = next(iter(tensors.values()))
        results = [new(like) for new in self.new_results]
        self.kernel(tensors, results)
        return tuple(results)


@dataclass(frozen=True)
class _IndexCheckingPlan:
    """Raises unless the last result, which `with_index_check` has added, is true for every row."""

    plan: _FusedPlan
    columns: int

    def __call__(self, tensors: Tensors) -> tuple[Tensor, ...]:
        *results, is_valid = self.plan(tensors)
        if not is_valid.all():
            raise IndexError(
                f"gather's index must be from 0 to {self.columns - 1}: clamp it, and mask the result"
            )
        return tuple(results)


@dataclass(frozen=True)
class _CopyingPlan:
    """The plan for strides that need more axes than a kernel has. Dense copies need one."""

    program: str
    whole: tuple[int, ...]

    def __call__(self, tensors: Tensors) -> tuple[Tensor, ...]:
        copies = {
            name: x.expand(*self.whole[:-1], x.shape[-1] if x.dim() else 1).contiguous()
            for name, x in tensors.items()
        }
        return plan_for(plan_fused, copies, program=self.program)(copies)


@dataclass(frozen=True)
class _BoundKernel:
    """A launch, and which of a call's tensors each of its operands is."""

    launch: Launch
    inputs: dict[str, str]  # the op's name for each operand
    results: dict[str, int]  # each operand's index among all the results

    def __call__(self, tensors: Tensors, results: list[Tensor]) -> None:
        operands = {operand: tensors[name] for operand, name in self.inputs.items()}
        if X.name not in operands:  # no input has columns, but a tile must load something
            operands[X.name] = results[0].new_zeros(1, dtype=torch.float32)
        for operand, index in self.results.items():
            operands[operand] = results[index]
        self.launch(operands)


def _launch_nothing(tensors: Tensors, results: list[Tensor]) -> None:
    """For results that have no elements."""


def _kernel_for(target: Target, tensors: Tensors, program: Program, whole: tuple[int, ...]) -> Kernel | None:
    """Returns None if the inputs' strides need more axes than a kernel has."""
    names = list(tensors)
    inputs = list(tensors.values())
    has_no_columns = whole[-1] == 0
    uniform = {
        index for index, x in enumerate(inputs) if x.dim() == 0 or x.shape[-1] == 1 or x.stride(-1) == 0
    }
    lowered = lower(program, uniform, has_no_columns)
    operation = fused_operation(lowered.program, lowered.real, _first_input(lowered.program, inputs))

    rows = whole[:-1]
    shape = (*rows, max(whole[-1], 1))
    metas = {X.name: meta((1,), torch.float32).expand(shape)}
    input_names = {}
    for step in lowered.program.steps:
        if step.op in INPUTS:
            operand = operation.input(step.value)
            x = inputs[int(step.value)]
            metas[operand.name] = (
                x.expand(shape) if operand.span is Span.ELEMENT else x.expand(shape)[..., :1]
            )
            input_names[operand.name] = names[int(step.value)]
    written = [
        index for index, each in enumerate(program.results) if not (has_no_columns and each.has_columns)
    ]
    for operand, result in zip(operation.results, lowered.program.results, strict=True):
        metas[operand.name] = meta(result_shape(result, shape), getattr(torch, result.dtype))

    call = RowCall(
        operation, len(rows), metas[operation.result.name].dtype, _settings(operation.options, lowered)
    )
    problem = placed_problem(call, placements_of(metas))
    if problem is None:
        return None
    launch = viewing_masks(launcher(backend_for(target), problem), metas)
    return _BoundKernel(
        launch,
        input_names,
        {each.name: index for each, index in zip(operation.results, written, strict=True)},
    )


def _first_input(program: Program, inputs: Sequence[Tensor]) -> int | None:
    """Returns the input that tiles and vectors should suit: the largest, and among those a float."""
    with_columns = [int(step.value) for step in program.steps if step.op == "input"]
    return max(
        with_columns, key=lambda index: (inputs[index].dim(), inputs[index].is_floating_point()), default=None
    )


def _settings(options: Sequence[Option], lowered: Lowered) -> Settings:
    values = {number_name(index): number for index, number in enumerate(lowered.numbers)}
    values[MINUS_ZERO.name] = -0.0
    return Settings(tuple((option, values[option.name]) for option in options))
