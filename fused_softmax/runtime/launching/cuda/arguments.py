"""Checks a call's arguments against a GPU program's signature, and reads the host code's variables."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import torch

from fused_softmax.runtime.compiling.records import Constant, ScalarParameter, TensorParameter, Variable
from fused_softmax.runtime.launching.cuda.expressions import Variables, convert, evaluate
from fused_softmax.runtime.spec import Arguments, check_declared


class Signature:
    """A GPU program's parameters. A size or a stride that is a variable takes its first tensor's value."""

    def __init__(self, parameters: Sequence[ScalarParameter | TensorParameter]) -> None:
        self._names = {each.name for each in parameters}
        self.scalars = [each for each in parameters if isinstance(each, ScalarParameter)]
        self.tensors = [each for each in parameters if isinstance(each, TensorParameter)]

    def variable_names(self) -> set[str]:
        """Returns the names of the variables that `read` sets."""
        names = {scalar.variable.name for scalar in self.scalars}
        for tensor in self.tensors:
            declared = (tensor.address, *tensor.shape, *tensor.strides)
            names.update(each.name for each in declared if isinstance(each, Variable))
        return names

    def read(self, arguments: Arguments) -> Variables:
        """Returns the variables' values. Raises unless the arguments' types, shapes and strides fit."""
        check_declared(self._names, arguments)
        variables: Variables = {}
        for scalar in self.scalars:
            variables[scalar.variable.name] = _scalar_value(scalar, arguments[scalar.name])
        for tensor in self.tensors:
            _read_tensor(tensor, arguments[tensor.name], variables)
        for tensor in self.tensors:  # all shapes first, because strides follow from them
            _check_shape(tensor, arguments[tensor.name], variables)
        for tensor in self.tensors:
            _check_strides(tensor, arguments[tensor.name], variables)
        return variables


def _scalar_value(parameter: ScalarParameter, value: Any) -> Any:
    dtype = parameter.variable.dtype
    is_real = "float" in dtype
    if not isinstance(value, Real if is_real else Integral):
        wanted = "a float" if is_real else "an int"
        raise TypeError(f"{parameter.name} must be {wanted}, not {type(value).__name__}")
    return convert(value, dtype)


def _read_tensor(parameter: TensorParameter, value: Any, variables: Variables) -> None:
    if not isinstance(value, torch.Tensor) or str(value.dtype) != f"torch.{parameter.dtype}":
        raise TypeError(f"{parameter.name} must be a tensor of dtype {parameter.dtype}")
    if value.dim() != len(parameter.shape):
        known = [size.value if isinstance(size, Constant) else "any" for size in parameter.shape]
        raise _wrong_shape(parameter, value, known)
    variables[parameter.address.name] = parameter.name
    sizes = zip(parameter.shape, value.shape, strict=True)
    strides = zip(parameter.strides, value.stride(), strict=False)  # a dense tensor declares none
    for declared, actual in (*sizes, *strides):
        if isinstance(declared, Variable):
            variables.setdefault(declared.name, convert(actual, declared.dtype))


def _check_shape(parameter: TensorParameter, tensor: torch.Tensor, variables: Variables) -> None:
    wanted = [evaluate(size, variables) for size in parameter.shape]
    if list(tensor.shape) != wanted:
        raise _wrong_shape(parameter, tensor, wanted)


def _wrong_shape(parameter: TensorParameter, tensor: torch.Tensor, wanted: Sequence[object]) -> ValueError:
    return ValueError(
        f"{parameter.name} has shape {tuple(tensor.shape)}, but the kernel's signature requires "
        f"({', '.join(map(str, wanted))})"
    )


def _check_strides(parameter: TensorParameter, tensor: torch.Tensor, variables: Variables) -> None:
    for axis, size in enumerate(tensor.shape):
        if parameter.strides:
            declared = parameter.strides[axis]
        else:
            declared = Constant("int64", math.prod(tensor.shape[axis + 1 :]))
        wanted = evaluate(declared, variables)
        given = tensor.stride(axis)
        # An axis of size 1 may have any stride, unless its variable serves another axis too.
        if given != wanted and (size > 1 or isinstance(declared, Variable)):
            raise ValueError(
                f"{parameter.name}.stride({axis}) is {given}, but the kernel's signature requires {wanted}"
            )
