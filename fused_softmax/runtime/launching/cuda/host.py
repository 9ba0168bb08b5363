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
Call = list[Any]  # a launch, a tensor map, a loop or a branch, likewise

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
_GRID_TAGS = [f"blockIdx.{axis}" for axis in "xyz"]
_BLOCK_TAGS = [f"threadIdx.{axis}" for axis in "xyz"]
_SHARED_TAG = "tirx.use_dyn_shared_memory"
_CLUSTER_TAGS = [f"tir.cluster_dim_{axis}" for axis in "xyz"]
_KNOWN_TAGS = {*_GRID_TAGS, *_BLOCK_TAGS, *_CLUSTER_TAGS, _SHARED_TAG}
_TENSOR_MAP = "__tvm_tensormap_create_tiled"


class UnsupportedHostCode(NotImplementedError):
    """A user's program does more on the host than launch kernels. The library's blocks never do."""

    def __init__(self, subject: str) -> None:
        super().__init__(
            f"kernel has {subject}, which `launch` does not support: outside T.Kernel, use only integer "
            "arithmetic, `for` and `if`; or run it with tilelang.compile"
        )


@dataclass(frozen=True)
class Geometry:
    grid: tuple[int, ...]
    block: tuple[int, ...]
    dynamic_shared_bytes: int
    cluster_dims: tuple[int, ...] = (1, 1, 1)
    programmatic: bool = False  # programmatic stream serialisation: it may overlap the previous kernel
    cooperative: bool = False  # all its blocks are resident at once, so that they can wait for each other

    @property
    def cluster(self) -> int:
        """How many blocks a cluster has."""
        return math.prod(self.cluster_dims)


class TensorMap(NamedTuple):
    """The arguments of cuTensorMapEncodeTiled, but with the innermost stride too. Strides are in bytes."""

    dtype: int
    tensor: str
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    steps: tuple[int, ...]
    modes: tuple[int, ...]  # interleave, swizzle, L2 promotion, fill


Param = bytes | str | TensorMap  # a scalar in 8 bytes; or a tensor's name, for its address


class KernelCall(NamedTuple):
    name: str
    geometry: Geometry
    params: list[Param]


class HostProgram:
    def __init__(self, translation: dict[str, Any]) -> None:
        self.kernels, self._calls = translation["kernels"], translation["calls"]
        self._parameters = {parameter["name"]: parameter for parameter in translation["parameters"]}
        self.tensors = [name for name, parameter in self._parameters.items() if "shape" in parameter]
        self._check_calls(self._calls, self._declared_variables())

    def bind(self, arguments: Arguments) -> list[KernelCall]:
        check_declared(self._parameters.keys(), arguments)
        return list(self._play(self._calls, _bind(self._parameters, arguments)))

    def last_block(self) -> tuple[str, Geometry]:
        """The last launch's kernel and its block, which no argument changes."""
        name, *operands = self._calls[-1]
        values = [operand[2] if operand[0] == "Constant" else 1 for operand in operands]
        return name, self._geometry(name, values[-len(self.kernels[name]["tags"]) :])

    def _play(self, calls: list[Call], variables: dict[str, Any]) -> Iterator[KernelCall]:
        for name, *operands in calls:
            if name == "for":
                counter, *bounds, body = operands
                start, extent, step = (_evaluate(each, variables) for each in bounds)
                for value in range(start, start + extent, step):
                    yield from self._play(body, variables | {counter[2]: value})
            elif name == "if":
                condition, then, otherwise = operands
                yield from self._play(then if _evaluate(condition, variables) else otherwise, variables)
            elif name == _TENSOR_MAP:
                variable, *fields = operands
                variables[variable[2]] = _tensor_map(*(_evaluate(each, variables) for each in fields))
            else:
                values = [_evaluate(operand, variables) for operand in operands]
                count = len(values) - len(self.kernels[name]["tags"])
                params = [_param(values[at], dtype=operands[at][1]) for at in range(count)]
                yield KernelCall(name, self._geometry(name, values[count:]), params)

    def _geometry(self, name: str, values: list[int]) -> Geometry:
        kernel = self.kernels[name]
        given = dict(zip(kernel["tags"], values, strict=True))
        return Geometry(
            grid=tuple(given.get(tag, 1) for tag in _GRID_TAGS),
            block=tuple(given.get(tag, 1) for tag in _BLOCK_TAGS),
            dynamic_shared_bytes=given.get(_SHARED_TAG, 0),
            cluster_dims=tuple(given.get(tag, 1) for tag in _CLUSTER_TAGS),
            programmatic=kernel["programmatic"],
            cooperative=kernel["cooperative"],
        )

    def _declared_variables(self) -> set[str]:
        variables = set()
        for name, parameter in self._parameters.items():
            if name not in self.tensors and parameter["value"][1] == "handle":
                raise UnsupportedHostCode(f"the untyped pointer {name}")
            declared = parameter["value"], *parameter.get("shape", ()), *parameter.get("strides", ())
            variables |= {each[2] for each in declared if each[0] == "Var"}
        return variables

    def _check_calls(self, calls: list[Call], variables: set[str]) -> None:
        """Raises unless `_play` can play them, given these variables."""
        for name, *operands in calls:
            if name == "for":
                counter, *bounds, body = operands
                _check_expressions(bounds, variables)
                self._check_calls(body, variables | {counter[2]})
            elif name == "if":
                condition, then, otherwise = operands
                _check_expressions([condition], variables)
                self._check_calls(then + otherwise, variables)
            elif name == _TENSOR_MAP:
                variable, *fields = operands
                _check_expressions(fields, variables)
                variables = variables | {variable[2]}
            elif name in self.kernels:
                _check_expressions(operands, variables)
                unknown = set(self.kernels[name]["tags"]) - _KNOWN_TAGS
                if unknown:
                    raise UnsupportedHostCode(f"the launch attributes {sorted(unknown)}")
            else:
                raise UnsupportedHostCode(f"{name} in its host code")


def _check_expressions(expressions: list[Expression], variables: set[str]) -> None:
    for name, _, *operands in expressions:
        if name in _OPERATORS:
            _check_expressions(operands, variables)
        elif name != "Constant" and not (name == "Var" and operands[0] in variables):
            raise UnsupportedHostCode(f"{name} {operands} in its host code")


def _bind(parameters: dict[str, Any], arguments: Arguments) -> dict[str, Any]:
    """Reads each variable from the arguments, and checks them against the declared shapes and strides."""
    variables: dict[str, Any] = {}
    tensors: dict[str, torch.Tensor] = {}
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
        dtype = parameter["dtype"]
        if not isinstance(value, torch.Tensor) or str(value.dtype) != f"torch.{dtype}":
            raise TypeError(f"{name} must be a tensor of dtype {dtype}")
        if value.dim() != len(parameter["shape"]):
            raise _wrong_shape(name, value, [_as_declared(size) for size in parameter["shape"]])
        variables[variable] = name
        tensors[name] = value
    for name, tensor in tensors.items():
        sizes = zip(parameters[name]["shape"], tensor.shape, strict=True)
        strides = zip(parameters[name]["strides"], tensor.stride(), strict=False)  # none, if it is dense
        for declared, actual in (*sizes, *strides):
            if declared[0] == "Var":
                variables.setdefault(declared[2], _convert(actual, declared[1]))
    for name, tensor in tensors.items():  # all shapes first, because strides follow from them
        wanted = [_evaluate(size, variables) for size in parameters[name]["shape"]]
        if list(tensor.shape) != wanted:
            raise _wrong_shape(name, tensor, wanted)
    for name, tensor in tensors.items():
        _check_strides(name, tensor, parameters[name]["strides"], variables)
    return variables


def _as_declared(size: Expression) -> int | str:
    """A declared size, for a message. One that is known only at run time is "any"."""
    return size[2] if size[0] == "Constant" else "any"


def _wrong_shape(name: str, tensor: torch.Tensor, wanted: list[int | str]) -> ValueError:
    return ValueError(
        f"{name} has shape {tuple(tensor.shape)}, but the kernel's signature requires "
        f"({', '.join(map(str, wanted))})"
    )


def _check_strides(
    name: str, tensor: torch.Tensor, declared: list[Expression], variables: dict[str, Any]
) -> None:
    for axis, size in enumerate(tensor.shape):
        stride = declared[axis] if declared else _dense_stride(tensor, axis)
        wanted = _evaluate(stride, variables)
        given = tensor.stride(axis)
        if (size > 1 or stride[0] == "Var") and given != wanted:
            raise ValueError(
                f"{name}.stride({axis}) is {given}, but the kernel's signature requires {wanted}"
            )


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


def _param(value: Any, dtype: str) -> Param:
    if isinstance(value, str | TensorMap):
        return value
    if dtype.startswith("float"):
        return bytes(_FLOAT_TYPES[dtype](value)).ljust(8, b"\0")
    return (value % 2**64).to_bytes(8, "little")
