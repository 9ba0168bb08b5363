"""Plays a program's host code: checks a call's arguments, and works out the launches that they lead to."""

import ctypes
import math
import operator
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch

from fused_softmax.runtime.spec import Arguments, check_declared

Expression = list[Any]  # [operator, dtype, *operands], as written by translate.py

_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": lambda a, b: (
        a / b if isinstance(a, float) else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
    ),
    "Mod": lambda a, b: abs(a) % abs(b) * (-1 if a < 0 else 1),
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "Min": min,
    "Max": max,
    "Cast": lambda value: value,
    "Select": lambda condition, yes, no: yes if condition else no,
    "if_then_else": lambda condition, yes, no: yes if condition else no,
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
    "Not": operator.not_,
    **{name: getattr(operator, name.lower()) for name in ("EQ", "NE", "LT", "LE", "GT", "GE")},
    **dict.fromkeys(("And", "bitwise_and"), operator.and_),
    **dict.fromkeys(("Or", "bitwise_or"), operator.or_),
}
_FLOAT_TYPES: dict[str, Callable[[float], Any]] = {  # ctypes makes infinity of what is too large
    "float16": struct.Struct("e").pack,
    "float32": ctypes.c_float,
    "float64": ctypes.c_double,
}
_INTEGERS = {  # the lowest value, and how many there are
    f"{sign}int{bits}": (0 if sign else -(2 ** (bits - 1)), 2**bits)
    for sign in ("", "u")
    for bits in (8, 16, 32, 64)
}
_GEOMETRY_TAGS = [f"{level}.{axis}" for level in ("blockIdx", "threadIdx") for axis in "xyz"]
_SHARED_TAG = "tirx.use_dyn_shared_memory"
_CLUSTER_TAGS = [f"tir.cluster_dim_{axis}" for axis in "xyz"]
_TENSOR_MAP = "__tvm_tensormap_create_tiled"


class UnsupportedHostCode(NotImplementedError):
    """None of the library's kernels, and none made of its blocks, has any."""


@dataclass(frozen=True)
class Geometry:
    grid: tuple[int, ...]
    block: tuple[int, ...]
    dynamic_shared_bytes: int
    cluster: int = 1  # blocks, along x
    programmatic: bool = False  # programmatic stream serialisation: it may overlap the previous kernel


class TensorMap(NamedTuple):
    """The arguments of cuTensorMapEncodeTiled, but with the innermost stride too. Strides are in bytes."""

    dtype: int
    tensor: str
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    steps: tuple[int, ...]
    modes: tuple[int, ...]  # interleave, swizzle, L2 promotion, fill


class KernelCall(NamedTuple):
    name: str
    geometry: Geometry
    params: list[bytes | str | TensorMap]  # a scalar in 8 bytes; or a tensor's name, for its address


class HostProgram:
    def __init__(self, translation: dict[str, Any]) -> None:
        self.kernels, self._calls = translation["kernels"], translation["calls"]
        self._parameters = {parameter["name"]: parameter for parameter in translation["parameters"]}
        self.tensors = [name for name, parameter in self._parameters.items() if "shape" in parameter]
        if unsupported := next(self._unsupported(), None):
            raise UnsupportedHostCode(f"unsupported: {unsupported}")

    def bind(self, arguments: Arguments) -> list[KernelCall]:
        check_declared(self._parameters.keys(), arguments)
        variables, calls = _bind(self._parameters, arguments), []
        for name, *operands in self._calls:
            if name == _TENSOR_MAP:
                variables[operands[0][2]] = _tensor_map(
                    *(_evaluate(each, variables) for each in operands[1:])
                )
                continue
            values = [_evaluate(operand, variables) for operand in operands]
            count = len(values) - len(self.kernels[name]["tags"])
            params = [
                _param(value, operand[1]) for value, operand in zip(values[:count], operands, strict=False)
            ]
            calls.append(KernelCall(name, self._geometry(name, values[count:]), params))
        return calls

    def last_block(self) -> tuple[str, Geometry]:
        """The last launch's kernel and its block, which no argument changes."""
        name, *operands = self._calls[-1]
        values = [operand[2] if operand[0] == "Constant" else 1 for operand in operands]
        return name, self._geometry(name, values[-len(self.kernels[name]["tags"]) :])

    def _geometry(self, name: str, values: list[int]) -> Geometry:
        given = dict(zip(self.kernels[name]["tags"], values, strict=True))
        extents = tuple(given.get(tag, 1) for tag in _GEOMETRY_TAGS)
        shared_bytes, cluster = given.get(_SHARED_TAG, 0), given.get(_CLUSTER_TAGS[0], 1)
        return Geometry(extents[:3], extents[3:], shared_bytes, cluster, self.kernels[name]["programmatic"])

    def _unsupported(self) -> Iterator[str]:
        known = {operands[0][2] for name, *operands in self._calls if name == _TENSOR_MAP}
        for name, parameter in self._parameters.items():
            if name not in self.tensors and parameter["value"][1] == "handle":
                yield f"the pointer {name}"
            declared = parameter["value"], *parameter.get("shape", ()), *parameter.get("strides", ())
            known |= {each[2] for each in declared if each[0] == "Var"}
        for name, *operands in self._calls:
            if name in self.kernels:
                tags = self.kernels[name]["tags"]
                given = dict(zip(tags, operands[-len(tags) :], strict=True))
                if self.kernels[name]["cooperative"]:
                    yield "the launch attribute of a cooperative launch"
                if unknown := given.keys() - {*_GEOMETRY_TAGS, *_CLUSTER_TAGS, _SHARED_TAG}:
                    yield f"the launch attributes {sorted(unknown)}"
                if any(given[tag][2] != 1 for tag in _CLUSTER_TAGS[1:] if tag in given):
                    yield "a cluster along y or z"
            elif name != _TENSOR_MAP:
                yield f"{name} in the host code"
            yield from _unknown_parts(operands, known)


def _unknown_parts(expressions: list[Expression], variables: set[str]) -> Iterator[str]:
    for name, _, *operands in expressions:
        if name in _OPERATORS:
            yield from _unknown_parts(operands, variables)
        elif name != "Constant" and not (name == "Var" and operands[0] in variables):
            yield f"{name} {operands} in the host code"


def _bind(parameters: dict[str, Any], arguments: Arguments) -> dict[str, Any]:
    """Reads each variable from the arguments, and checks them against the declared shapes and strides."""
    variables: dict[str, Any] = {}
    claims = []
    for name, parameter in parameters.items():
        value, (_, scalar_type, variable) = arguments[name], parameter["value"]
        if "shape" not in parameter:
            is_real = "float" in scalar_type
            if not isinstance(value, Real if is_real else Integral):
                raise TypeError(
                    f"{name} must be {'a float' if is_real else 'an int'}, not {type(value).__name__}"
                )
            variables[variable] = _convert(value, scalar_type)
            continue
        dtype, rank = parameter["dtype"], len(parameter["shape"])
        if not isinstance(value, torch.Tensor) or str(value.dtype) != f"torch.{dtype}":
            raise TypeError(f"{name} must be a tensor of dtype {dtype}")
        if value.dim() != rank:
            raise ValueError(f"{name} must have {rank} dimensions, not {value.dim()}")
        variables[variable] = name
        for axis, size in enumerate(value.shape):
            claims.append(("{}.shape[{}]", name, axis, parameter["shape"][axis], size))
            stride = parameter["strides"][axis] if parameter["strides"] else _dense_stride(value, axis)
            if size > 1 or stride[0] == "Var":
                claims.append(("{}.stride({})", name, axis, stride, value.stride(axis)))
    for *_, declared, actual in claims:
        if declared[0] == "Var":
            variables.setdefault(declared[2], _convert(actual, declared[1]))
    for subject, name, axis, declared, actual in claims:
        if (expected := _evaluate(declared, variables)) != actual:
            raise ValueError(
                f"{subject.format(name, axis)} is {actual}, but the kernel's signature requires {expected}"
            )
    return variables


def _dense_stride(tensor: torch.Tensor, axis: int) -> Expression:
    return ["Constant", "int64", math.prod(tensor.shape[axis + 1 :])]


def _evaluate(expression: Expression, variables: dict[str, Any]) -> Any:
    if (name := expression[0]) == "Var":
        return variables[expression[2]]
    if name == "Constant":
        return expression[2]
    return _convert(_OPERATORS[name](*[_evaluate(each, variables) for each in expression[2:]]), expression[1])


def _convert(value: Any, dtype: str) -> Any:
    """Integers wrap around as they would in C."""
    if dtype not in _INTEGERS:
        return float(value) if "float" in dtype else value
    lowest, span = _INTEGERS[dtype]
    return (int(value) - lowest) % span + lowest


def _tensor_map(dtype: int, rank: int, tensor: str, *rest: int) -> TensorMap:
    extents, strides, box, steps = (rest[at * rank : (at + 1) * rank] for at in range(4))
    return TensorMap(dtype, tensor, extents, strides, box, steps, rest[4 * rank :])


def _param(value: Any, dtype: str) -> bytes | str | TensorMap:
    if isinstance(value, str | TensorMap):
        return value
    if dtype.startswith("float"):
        return bytes(_FLOAT_TYPES[dtype](value)).ljust(8, b"\0")
    return (value % 2**64).to_bytes(8, "little")
