"""Validates a call of a row operation against its descriptor."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_softmax.checks import check_device, check_dim, check_dtype, check_tensor
from fused_softmax.rows.operations.descriptors import Operand, Operation, Option, RowOperation, Span
from fused_softmax.rows.row_op import RowOp
from fused_softmax.runtime.pytorch.op import OpCall


def checked_call(
    op: RowOp[Operation], operation: Operation, x: Tensor, dim: int, dtype: torch.dtype, **given: Any
) -> OpCall:
    """Returns the call of `op` that runs `operation`. `given` has the other operands and the options."""
    for name, value in given.items():
        parameter = op.descriptors[name]
        if isinstance(parameter, Option):
            given[name] = parameter.checked(value)
        elif value is not None or not parameter.optional:
            check_operand(parameter, value, x.shape, x.device)
        if name not in operation.declared:
            _check_left_out(op, operation, parameter, given[name])
    dim = check_dim(dim, x.dim())
    check_reducible(operation, x.shape, dim)
    return op, op.arguments(operation, x, dim, dtype, given)


def check_operand(
    operand: Operand, value: Tensor, shape: Sequence[int], device: torch.device, x_name: str = "x"
) -> None:
    """Checks an operand with a value per element of `shape`, or per column of its last dimension."""
    name = operand.public_name or operand.name
    check_tensor(name, value)
    check_device(name, value, device)
    if operand.dtype_remedy and value.dtype not in operand.dtypes:
        raise TypeError(f"{name} is {value.dtype}: {operand.dtype_remedy}")
    check_dtype(name, value.dtype, operand.dtypes)
    if operand.span is Span.COLUMN:
        if value.shape != (shape[-1],):
            raise ValueError(
                f"{name} is {tuple(value.shape)}: give it one value for each of the {shape[-1]} classes"
            )
    elif operand.broadcasts:
        if not _broadcasts(value.shape, shape):
            raise ValueError(
                f"{name} is {tuple(value.shape)}: give it a shape that broadcasts to {tuple(shape)}"
            )
    elif value.shape != shape:
        raise ValueError(
            f"{name} is {tuple(value.shape)}: expand or slice it to {tuple(shape)}, the shape of {x_name}"
        )
    if operand.no_gradient and value.requires_grad and torch.is_grad_enabled():
        raise ValueError(operand.no_gradient)


def check_reducible(operation: RowOperation, shape: Sequence[int], dim: int) -> None:
    if operation.empty_value is None and len(shape) > 0 and shape[dim] == 0:
        raise IndexError(
            f"dim {dim} has size 0, and {operation.name} of nothing has no value: "
            "reduce a dimension with elements"
        )


def result_dtype(operation: RowOperation, x: Tensor) -> torch.dtype:
    """Returns the dtype that PyTorch's own function would give, under autocast too."""
    if operation.result_dtype is not None:
        return operation.result_dtype
    device = autocast_device(x)
    if device in operation.autocast_devices and torch.is_autocast_enabled(device):
        return torch.promote_types(x.dtype, torch.float32)
    return x.dtype


def autocast_device(x: Tensor) -> str:
    """Returns the device type whose autocast applies to `x`. A meta tensor follows the CPU's."""
    return "cuda" if x.is_cuda else "cpu"


def _check_left_out(
    op: RowOp[Operation], operation: Operation, parameter: Operand | Option, value: Any
) -> None:
    """Refuses a value for a parameter that only others of the op's operations have."""
    is_left_out = value == parameter.default if isinstance(parameter, Option) else value is None
    if not is_left_out:
        others = " and ".join(each.name for each in op.operations.values() if parameter.name in each.declared)
        name = parameter.public_name or parameter.name
        raise ValueError(f"{name} applies to {others}: leave it out for {operation.name}")


def _broadcasts(shape: Sequence[int], whole: Sequence[int]) -> bool:
    pairs = zip(shape[::-1], whole[::-1], strict=False)
    return len(shape) <= len(whole) and not any(size != wanted and size != 1 for size, wanted in pairs)
