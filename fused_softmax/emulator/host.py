"""Plays a program's host code: checks the arguments, builds tensor maps and launches the kernels."""

import math
import operator
import struct
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from fused_softmax.emulator.driver import check_launch, encode_tensor_map
from fused_softmax.emulator.errors import EmulationError
from fused_softmax.emulator.machine import Executable, Geometry, Schedule
from fused_softmax.emulator.ptx import PtxKernel
from fused_softmax.runtime.targets import Gpu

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
_FLOAT_FORMATS = {"float16": "e", "float32": "f", "float64": "d"}
_GEOMETRY_TAGS = [f"{level}.{axis}" for level in ("blockIdx", "threadIdx") for axis in "xyz"]
_SHARED_TAG = "tirx.use_dyn_shared_memory"
_CLUSTER_TAGS = [f"tir.cluster_dim_{axis}" for axis in "xyz"]

traffic: Counter[str] = Counter()  # the global bytes that all launches have moved, by parameter name


class HostProgram:
    def __init__(self, translation: dict[str, Any]) -> None:
        self.parameters, self.calls = translation["parameters"], translation["calls"]
        self.launch_tags, self.programmatic = translation["launch_tags"], translation["programmatic"]
        self.executables = {
            name: Executable(PtxKernel(translation["ptx"], name)) for name in self.launch_tags
        }

    def block_needs(self) -> tuple[int, int]:
        """The threads and shared bytes of the last launch's blocks, which no argument changes."""
        name, *operands = self.calls[-1]
        kernel, tags = self.executables[name].kernel, self.launch_tags[name]
        values = [operand[2] if operand[0] == "Constant" else 1 for operand in operands[-len(tags) :]]
        geometry = _geometry(tags, values, name in self.programmatic)
        return math.prod(geometry.block), kernel.shared_bytes(geometry.dynamic_shared_bytes)

    def run(self, gpu: Gpu, schedule: Schedule, *given: Any) -> None:
        variables, pairs = _bind(self.parameters, given), zip(self.parameters, given, strict=True)
        tensors = {parameter["name"]: value for parameter, value in pairs if "shape" in parameter}
        regions = [_addresses(tensor) for tensor in tensors.values()]
        for name, *operands in self.calls:
            if name == "__tvm_tensormap_create_tiled":
                variables[operands[0][2]] = encode_tensor_map(
                    *(_evaluate(e, variables) for e in operands[1:])
                )
            elif name in self.executables:
                executable = self.executables[name]
                count = len(executable.kernel.params.variables)
                values = [_evaluate(operand, variables) for operand in operands]
                geometry = _geometry(self.launch_tags[name], values[count:], name in self.programmatic)
                check_launch(gpu, executable.kernel, geometry)
                params = _pack(executable.kernel, operands, values)
                traffic.update(
                    dict(zip(tensors, executable.run(geometry, params, regions, schedule), strict=True))
                )
            else:
                raise EmulationError(f"unsupported: the host call {name}")


def _bind(parameters: list[dict[str, Any]], given: tuple[Any, ...]) -> dict[str, Any]:
    """Reads each variable from the arguments, and checks them against the declared shapes and strides."""
    variables: dict[str, Any] = {}
    claims = []
    for parameter, value in zip(parameters, given, strict=True):
        name, (_, scalar_type, variable) = parameter["name"], parameter["value"]
        if "shape" not in parameter:
            variables[variable] = _convert(value, scalar_type)
            continue
        dtype, rank = parameter["dtype"], len(parameter["shape"])
        if not isinstance(value, torch.Tensor) or not value.is_cpu or str(value.dtype) != f"torch.{dtype}":
            raise TypeError(f"{name} must be a CPU tensor of dtype {dtype}")
        if value.dim() != rank:
            raise ValueError(f"{name} must have {rank} dimensions, not {value.dim()}")
        variables[variable] = value.data_ptr()
        for axis, size in enumerate(value.shape):
            claims.append((f"{name}.shape[{axis}]", parameter["shape"][axis], size))
            stride = parameter["strides"][axis] if parameter["strides"] else _dense_stride(value, axis)
            if size > 1 or stride[0] == "Var":
                claims.append((f"{name}.stride({axis})", stride, value.stride(axis)))
    for _, declared, actual in claims:
        if declared[0] == "Var":
            variables.setdefault(declared[2], _convert(actual, declared[1]))
    for subject, declared, actual in claims:
        if (expected := _evaluate(declared, variables)) != actual:
            raise ValueError(f"{subject} is {actual}, but the kernel's signature requires {expected}")
    return variables


def _dense_stride(tensor: torch.Tensor, axis: int) -> Expression:
    return ["Constant", "int64", math.prod(tensor.shape[axis + 1 :])]


def _evaluate(expression: Expression, variables: dict[str, Any]) -> Any:
    name, dtype, *operands = expression
    if name == "Constant":
        return operands[0]
    if name == "Var" and operands[0] in variables:
        return variables[operands[0]]
    if name not in _OPERATORS:
        raise EmulationError(f"unsupported: {name} {operands} in the host code")
    return _convert(_OPERATORS[name](*(_evaluate(operand, variables) for operand in operands)), dtype)


def _convert(value: Any, dtype: str) -> Any:
    """Integers wrap around as they would in the real host code."""
    if "int" not in dtype:
        return float(value) if "float" in dtype else value
    span = 2 ** int(dtype.partition("int")[2])
    lowest = 0 if dtype.startswith("u") else -span // 2
    return (int(value) - lowest) % span + lowest


def _addresses(tensor: torch.Tensor) -> range:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(
        tensor.data_ptr(), tensor.data_ptr() + (tensor.numel() and (last + 1) * tensor.element_size())
    )


def _geometry(tags: list[str], values: list[int], programmatic: bool) -> Geometry:
    if unknown := set(tags) - {*_GEOMETRY_TAGS, *_CLUSTER_TAGS, _SHARED_TAG}:
        raise EmulationError(f"unsupported: the launch attributes {sorted(unknown)}")
    given = dict(zip(tags, values, strict=True))
    extents = tuple(given.get(tag, 1) for tag in _GEOMETRY_TAGS)
    cluster, *other_axes = (given.get(tag, 1) for tag in _CLUSTER_TAGS)
    if other_axes != [1, 1]:
        raise EmulationError("unsupported: a cluster along y or z")
    programmatic |= cluster > 1  # TileLang's runtime sets it for every cluster
    return Geometry(extents[:3], extents[3:], given.get(_SHARED_TAG, 0), cluster, programmatic)


def _pack(kernel: PtxKernel, operands: list[Expression], values: list[Any]) -> bytes:
    params = bytearray(kernel.params.end)
    for (address, size), (_, dtype, *_), value in zip(
        kernel.params.variables, operands, values, strict=False
    ):
        if dtype in _FLOAT_FORMATS:
            value = struct.pack(_FLOAT_FORMATS[dtype], value)
        elif not isinstance(value, bytes):
            value = (value % 256**size).to_bytes(size, "little")
        params[address : address + size] = value
    return bytes(params)
