"""What a translator makes of a TileLang program: source code, and how to call it. The cache holds it as JSON.

A GPU program also has host code, which computes grids and tensor maps from a call's arguments. It is kept as
a small tree, which launching/cuda/host.py evaluates, so that a launch needs neither TileLang nor g++.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Record:
    """A dataclass that `to_json` can write."""


@dataclass(frozen=True)
class CpuTranslation(Record):
    """A C++ library. Its `entry` takes words: the scalars, and then each tensor's shape and strides."""

    source: str
    word_format: str  # for `struct.pack`
    scalars: Sequence[str]
    tensors: Sequence[str]


@dataclass(frozen=True)
class Constant(Record):
    dtype: str
    value: int | float


@dataclass(frozen=True)
class Variable(Record):
    dtype: str
    name: str  # unique in its program


@dataclass(frozen=True)
class Operation(Record):
    dtype: str
    operator: str  # TIR's name for it, such as "FloorDiv" or "shift_left"
    operands: Sequence["Expression"]


Expression = Constant | Variable | Operation


@dataclass(frozen=True)
class ScalarParameter(Record):
    name: str
    variable: Variable


@dataclass(frozen=True)
class TensorParameter(Record):
    name: str
    dtype: str
    address: Variable
    shape: Sequence[Expression]
    strides: Sequence[Expression]  # none, if it is dense


@dataclass(frozen=True)
class LaunchKernel(Record):
    """Launches a kernel. `attributes` are the grid, the block and so on, by TIR's tags."""

    kernel: str
    arguments: Sequence[Expression]
    attributes: Sequence["LaunchAttribute"]
    programmatic: bool  # it may overlap the previous kernel
    cooperative: bool


@dataclass(frozen=True)
class LaunchAttribute(Record):
    tag: str  # such as "blockIdx.x"
    value: Expression


@dataclass(frozen=True)
class EncodeTensorMap(Record):
    """Sets `variable` to a tensor map, from the arguments of TileLang's `create_tma_descriptor`."""

    variable: Variable
    arguments: Sequence[Expression]


@dataclass(frozen=True)
class Loop(Record):
    counter: Variable
    start: Expression
    extent: Expression
    step: Expression
    body: Sequence["Statement"]


@dataclass(frozen=True)
class Branch(Record):
    condition: Expression
    then: Sequence["Statement"]
    otherwise: Sequence["Statement"]


@dataclass(frozen=True)
class Unsupported(Record):
    """Host code that `launch` refuses."""

    description: str


Statement = LaunchKernel | EncodeTensorMap | Loop | Branch | Unsupported


@dataclass(frozen=True)
class CudaTranslation(Record):
    source: str
    flags: Sequence[str]  # for NVRTC
    parameters: Sequence[ScalarParameter | TensorParameter]
    host_code: Sequence[Statement]


@dataclass(frozen=True)
class ProgramOutline:
    """What `launch` must know of a user's program before it can pick a target and compile it."""

    parameters: Sequence[ScalarParameter | TensorParameter]
    needs_gpu: bool  # TileLang can lower any other for the CPU too
    has_clusters: bool
    cpu_threads: int


_RECORD_TYPES = {kind.__name__: kind for kind in Record.__subclasses__()}


def to_json(record: Record) -> bytes:
    return json.dumps(record, default=lambda each: {"record": type(each).__name__, **vars(each)}).encode()


def from_json(stored: bytes) -> Any:
    """The inverse of `to_json`."""
    return json.loads(stored, object_hook=lambda fields: _RECORD_TYPES[fields.pop("record")](**fields))
