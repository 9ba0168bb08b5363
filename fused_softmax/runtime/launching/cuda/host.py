"""Runs a GPU program's host code: computes the grids and the tensor maps from a call's shapes."""

import ctypes
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fused_softmax.runtime.compiling import records
from fused_softmax.runtime.launching.cuda.arguments import Signature
from fused_softmax.runtime.launching.cuda.expressions import OPERATORS, Variables, evaluate
from fused_softmax.runtime.spec import Arguments

WORD_BYTES = 8  # of a scalar or an address, as a launch passes it

_FLOAT_TYPES: dict[str, Callable[[float], Any]] = {  # ctypes makes infinity of what is too large
    "float16": struct.Struct("e").pack,
    "float32": ctypes.c_float,
    "float64": ctypes.c_double,
}
_GRID_TAGS = ("blockIdx.x", "blockIdx.y", "blockIdx.z")
_BLOCK_TAGS = ("threadIdx.x", "threadIdx.y", "threadIdx.z")
_CLUSTER_TAGS = ("tir.cluster_dim_x", "tir.cluster_dim_y", "tir.cluster_dim_z")
_SHARED_TAG = "tirx.use_dyn_shared_memory"
_KNOWN_TAGS = {*_GRID_TAGS, *_BLOCK_TAGS, *_CLUSTER_TAGS, _SHARED_TAG}


class UnsupportedHostCode(NotImplementedError):
    """A user's program does more on the host than launch kernels. The library's blocks never do."""

    def __init__(self, subject: str) -> None:
        super().__init__(
            f"kernel has {subject}, which `launch` does not support: outside T.Kernel, use only integer "
            "arithmetic, `for` and `if`; or run it with tilelang.compile"
        )


@dataclass(frozen=True)
class Geometry:
    """How one launch spreads over the GPU."""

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


Param = bytes | str | TensorMap  # a scalar in one word; or a tensor's name, for its address


class KernelCall(NamedTuple):
    """One launch, complete except for its tensors' addresses."""

    name: str
    geometry: Geometry
    params: list[Param]


class HostProgram:
    """A program's host code. Making one raises `UnsupportedHostCode` unless `bind` can run all of it."""

    def __init__(self, translation: records.CudaTranslation) -> None:
        self._signature = Signature(translation.parameters)
        self._statements = translation.host_code
        self.tensors = [each.name for each in self._signature.tensors]
        for scalar in self._signature.scalars:
            if scalar.variable.dtype == "handle":
                raise UnsupportedHostCode(f"the untyped pointer {scalar.name}")
        _check_statements(self._statements, self._signature.variable_names())
        self.launches = list(_launches_in(self._statements))

    def bind(self, arguments: Arguments) -> list[KernelCall]:
        """Checks a call's arguments, and returns the launches that they lead to."""
        return list(_run(self._statements, self._signature.read(arguments)))

    def last_block(self) -> tuple[str, Geometry]:
        """Returns the last launch's kernel, and the part of its geometry that no argument changes."""
        launch = self.launches[-1]
        constants = {
            each.tag: int(each.value.value)
            for each in launch.attributes
            if isinstance(each.value, records.Constant)
        }
        return launch.kernel, _geometry(launch, constants)


def _run(statements: Sequence[records.Statement], variables: Variables) -> Iterator[KernelCall]:
    for statement in statements:
        if isinstance(statement, records.LaunchKernel):
            params = [_param(evaluate(each, variables), each.dtype) for each in statement.arguments]
            attributes = {each.tag: evaluate(each.value, variables) for each in statement.attributes}
            yield KernelCall(statement.kernel, _geometry(statement, attributes), params)
        elif isinstance(statement, records.EncodeTensorMap):
            arguments = [evaluate(each, variables) for each in statement.arguments]
            variables[statement.variable.name] = _tensor_map(*arguments)
        elif isinstance(statement, records.Loop):
            start = evaluate(statement.start, variables)
            stop = start + evaluate(statement.extent, variables)
            for value in range(start, stop, evaluate(statement.step, variables)):
                yield from _run(statement.body, variables | {statement.counter.name: value})
        elif isinstance(statement, records.Branch):
            taken = statement.then if evaluate(statement.condition, variables) else statement.otherwise
            yield from _run(taken, variables)


def _geometry(launch: records.LaunchKernel, attributes: dict[str, int]) -> Geometry:
    return Geometry(
        grid=tuple(attributes.get(tag, 1) for tag in _GRID_TAGS),
        block=tuple(attributes.get(tag, 1) for tag in _BLOCK_TAGS),
        dynamic_shared_bytes=attributes.get(_SHARED_TAG, 0),
        cluster_dims=tuple(attributes.get(tag, 1) for tag in _CLUSTER_TAGS),
        programmatic=launch.programmatic,
        cooperative=launch.cooperative,
    )


def _tensor_map(dtype: int, rank: int, tensor: str, *rest: int) -> TensorMap:
    extents, strides, box, steps = (rest[at * rank : (at + 1) * rank] for at in range(4))
    return TensorMap(dtype, tensor, extents, strides, box, steps, modes=rest[4 * rank :])


def _param(value: Any, dtype: str) -> Param:
    if isinstance(value, str | TensorMap):
        return value
    if dtype.startswith("float"):
        return bytes(_FLOAT_TYPES[dtype](value)).ljust(WORD_BYTES, b"\0")
    return (value % 2**64).to_bytes(WORD_BYTES, "little")


def _launches_in(statements: Sequence[records.Statement]) -> Iterator[records.LaunchKernel]:
    for statement in statements:
        if isinstance(statement, records.LaunchKernel):
            yield statement
        elif isinstance(statement, records.Loop):
            yield from _launches_in(statement.body)
        elif isinstance(statement, records.Branch):
            yield from _launches_in([*statement.then, *statement.otherwise])


def _check_statements(statements: Sequence[records.Statement], defined: set[str]) -> None:
    """Raises unless `_run` can run the statements, given the variables that are `defined`."""
    for statement in statements:
        if isinstance(statement, records.LaunchKernel):
            _check_expressions(statement.arguments, defined)
            _check_expressions([each.value for each in statement.attributes], defined)
            unknown = {each.tag for each in statement.attributes} - _KNOWN_TAGS
            if unknown:
                raise UnsupportedHostCode(f"the launch attributes {sorted(unknown)}")
        elif isinstance(statement, records.EncodeTensorMap):
            _check_expressions(statement.arguments, defined)
            defined = defined | {statement.variable.name}
        elif isinstance(statement, records.Loop):
            _check_expressions([statement.start, statement.extent, statement.step], defined)
            _check_statements(statement.body, defined | {statement.counter.name})
        elif isinstance(statement, records.Branch):
            _check_expressions([statement.condition], defined)
            _check_statements([*statement.then, *statement.otherwise], defined)
        else:
            raise UnsupportedHostCode(f"{statement.description} in its host code")


def _check_expressions(expressions: Sequence[records.Expression], defined: set[str]) -> None:
    for expression in expressions:
        if isinstance(expression, records.Variable) and expression.name not in defined:
            raise UnsupportedHostCode(f"the variable {expression.name} in its host code")
        if isinstance(expression, records.Operation):
            if expression.operator not in OPERATORS:
                raise UnsupportedHostCode(f"{expression.operator} in its host code")
            _check_expressions(expression.operands, defined)
