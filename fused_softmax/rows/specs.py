"""The compile-time choices of the row kernels, and the names of their parameters."""

import functools
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, ClassVar, NamedTuple

import torch

from fused_softmax.rows.operations.descriptors import (
    Holds,
    Operand,
    Option,
    Passing,
    RowOperation,
    Span,
)
from fused_softmax.runtime.spec import Spec, dtype_name

WORKSPACE = "workspace"  # the parameter that holds a split's partial results
DIAGONAL = "diagonal"  # the parameter that holds a causal call's keys minus its queries


class PerAxis(NamedTuple):
    """A size, an index or a stride for each of the four axes by which a kernel finds an element."""

    outer: Any
    inner: Any
    row: Any
    column: Any  # what is reduced


class Sizes(NamedTuple):
    """The run-time sizes that every row kernel takes."""

    outers: int
    inners: int
    rows: int
    cols: int
    tile_rows: int
    tile_cols: int
    parts: int  # into which a split cuts a row
    part_cols: int  # in such a part, or in one block's share of a cluster's row
    copies: int  # the blocks that are launched for one tile of rows


@functools.cache
def stride_parameters(name: str) -> PerAxis:
    """Returns the names of the parameters that hold an operand's strides."""
    return PerAxis._make(f"{name}_{axis}" for axis in PerAxis._fields)


@dataclass(frozen=True)
class Task:
    """What a kernel computes: an operation, with the operands and options that are on. `of` makes it."""

    operation: RowOperation
    operands: tuple[Operand, ...] = field(hash=False)  # the results are last
    operand_dtypes: tuple[str, ...]
    options: tuple[Option, ...] = field(hash=False)

    @staticmethod
    @functools.cache  # a new shape seldom has a new task
    def of(
        operation: RowOperation, dtypes: tuple[tuple[str, torch.dtype], ...], changed: tuple[Option, ...]
    ) -> "Task":
        """Returns the task of a call, and refuses what its operation does not declare.

        `dtypes` has the name and dtype of each tensor and of the result. `changed` has the options that do
        not have their defaults.
        """
        given = dict(dtypes)
        for name in (*given, *(option.name for option in changed)):
            if name not in operation.declared:
                raise TypeError(f"{operation.name} does not declare {name}: leave it out")
        operands = []
        for operand in (*operation.operands, *operation.results):
            if operand.name in given:
                operands.append(operand)
            elif not operand.optional:
                raise TypeError(f"{operation.name} needs the tensor {operand.name}: pass it")
        return Task(
            operation,
            tuple(operands),
            operand_dtypes=tuple(dtype_name(given[operand.name]) for operand in operands),
            options=tuple(option for option in operation.options if _reaches_kernel(option, changed)),
        )

    @functools.cached_property
    def dtypes(self) -> dict[str, str]:
        """The operands' dtypes, by name."""
        return {each.name: dtype for each, dtype in zip(self.operands, self.operand_dtypes, strict=True)}

    def has(self, parameter: Operand | Option) -> bool:
        if isinstance(parameter, Operand):
            return parameter.name in self.dtypes
        return parameter in self.options

    @functools.cached_property
    def scalars(self) -> list[Option]:
        """The options that are run-time parameters."""
        return [option for option in self.options if option.passing is not Passing.FLAG]

    @functools.cached_property
    def inputs(self) -> list[str]:
        """The names of the operands that are loaded a tile at a time."""
        return [
            operand.name
            for operand in self.operands[: -len(self.operation.results)]
            if operand.span is Span.ELEMENT or operand.loaded_with in self.options
        ]

    @functools.cached_property
    def outputs(self) -> list[str]:
        """The names of the results that are stored a tile at a time."""
        return [result.name for result in self.operation.results if result.span is Span.ELEMENT]

    @property
    def has_optional_operands(self) -> bool:
        return any(operand.optional for operand in self.operands)

    @property
    def is_masked(self) -> bool:
        """Whether a row can be left with no element."""
        return any(operand.masks for operand in self.operands) or any(option.masks for option in self.options)

    @functools.cached_property
    def writes_elements(self) -> bool:
        return bool(self.outputs)

    @functools.cached_property
    def rereads(self) -> bool:
        """Whether the task reads a row again after reducing it, and so gains by holding all of it."""
        return self.operation.holds is not Holds.NOTHING

    @functools.cached_property
    def accumulator(self) -> str:
        """The dtype of the arithmetic."""
        dtype = self.dtypes[self.operation.precision_of.name]
        is_widened = dtype == "float32" and self.operation.widens
        if dtype == "float64" or is_widened or self.operation.in_float64:
            return "float64"
        return "float32"

    @functools.cached_property
    def state_size(self) -> int:
        """How many values sum up a part of a row."""
        if self.operation.state_size == 0:  # it reduces nothing, whatever its options
            return 0
        return self.operation.state_size + sum(option.state_size for option in self.options)


def _reaches_kernel(option: Option, changed: tuple[Option, ...]) -> bool:
    if option.passing is Passing.NEVER:
        return False
    return option.passing is Passing.SCALAR or option in changed


class Phase(Enum):
    """Which of a call's launches a kernel is. Split rows take two."""

    WHOLE = "whole"
    FOLD = "fold"  # each block reduces its part of a row into the workspace
    MERGE = "merge"  # the parts are combined, and the results written


class Layout(Enum):
    """Which GPU thread holds which element of a tile. docs/plans.md explains the choice."""

    COALESCED = "coalesced"
    CONTIGUOUS = "contiguous"
    SPLIT_ROWS = "split_rows"


class EndTest(Enum):
    """Which tiles test for the end of the row."""

    NONE = "none"
    EVERY_TILE = "masked"
    LAST_TILE = "branched"


@dataclass(frozen=True)
class RowKernel(Spec):
    """What the row kernels of every back end are specialised by."""

    task: Task
    across: bool  # vectors hold neighbouring rows, rather than neighbouring columns
    streams: bool  # a row may be wider than a tile
    phase: Phase

    @property
    def title(self) -> str:
        return self.task.operation.name

    def program_modules(self) -> list[str]:
        module, _ = self.task.operation.kernel.split(":")
        return [*super().program_modules(), module]


@dataclass(frozen=True)
class CpuRows(RowKernel):
    program = "fused_softmax.rows.kernels.cpu.row_kernel:row_kernel"
    schedule = "static"  # tasks are equal, and a thread finds its rows in its own cache

    vector: ClassVar[int] = 16  # kStagedLanes in blocks/cpu/include/staging.h
    max_rows: ClassVar[int] = 256  # in a tile

    capacity: int  # the max elements in a tile
    lanes: int  # of float32, in one of the processor's own vectors
    in_place: bool = False  # a tile across adjacent rows is read once, where it lies
    stacks: bool = False  # a tile has many short rows, with vectors along them

    @property
    def accumulator_lanes(self) -> int:
        return self.lanes // 2 if self.task.accumulator == "float64" else self.lanes

    @property
    def run(self) -> int:
        """The elements in one step of a loop.

        Four vectors hide an addition's latency, and more would spill. In a stack, the next row hides it.
        """
        vectors = 2 if self.stacks else 4
        return max(vectors * self.accumulator_lanes, self.vector)


@dataclass(frozen=True)
class TileShape:
    rows: int
    cols: int
    threads: int
    lanes: int  # the threads that share a row

    @property
    def elements_per_thread(self) -> int:
        return self.rows * self.cols // self.threads


@dataclass(frozen=True)
class CudaRows(RowKernel):
    program = "fused_softmax.rows.kernels.cuda.row_kernel:row_kernel"

    tile: TileShape
    layout: Layout
    vector: int
    aligned: tuple[str, ...]  # the operands that move in vectors
    bounds: EndTest
    unaligned_ends: bool = False  # rows begin or end inside a vector; those elements move one per lane
    cluster: int = 1  # the blocks that share a row, with one tile each
    flat: bool = False  # the outer and inner axes have size 1, so a block finds its rows without dividing
    resident: int = 1  # ptxas leaves registers for this many blocks per SM
