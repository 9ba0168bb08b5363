"""The types that describe a row operation, its tensors and its options.

Validation, the op's schema, the kernel's parameters, the choice of tiles, autograd and the rules for `vmap`
and DTensors all read these descriptors. None of them knows an operation by its name, and a descriptor is a
plain value, so one can be made at run time.

A *row* is the elements of the operand `x` along `dim`, and its *columns* are the positions in it.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from fused_softmax.checks import FLOATS, check_number

Number = bool | int | float


class Passing(Enum):
    """How an option reaches the kernel."""

    SCALAR_IF_SET = auto()  # as a run-time scalar; at its default, the kernel has no code for it
    SCALAR = auto()  # as a run-time scalar, whatever its value
    FLAG = auto()  # as a compile-time choice
    NEVER = auto()  # it only shapes the result


@dataclass(frozen=True)
class Option:
    """A number or a flag of a row operation."""

    name: str  # in the op's schema and among the kernel's parameters
    default: Number  # its type is the option's
    passing: Passing = Passing.SCALAR_IF_SET
    masks: bool = False  # it can leave a row with no element
    state_size: int = 0  # the values that it adds to a reduction's state
    # From the argument's public name and its value to the Python value, or an error.
    check: Callable[[str, Any], Any] = field(default=check_number, compare=False, repr=False)
    public_name: str = ""  # for errors, where the public functions call it otherwise

    def __hash__(self) -> int:
        return hash(self.name)

    def checked(self, value: Any) -> Any:
        return self.check(self.public_name or self.name, value)


@dataclass(frozen=True)
class Settings:
    """The values of a call's options. It holds those that differ from their defaults."""

    changed: tuple[tuple[Option, Number], ...] = ()

    @staticmethod
    def parse(options: Iterable[Option], values: Mapping[str, Number]) -> "Settings":
        """Returns the settings that an op's arguments, by name, give to `options`."""
        known = {option.name: option for option in options}
        changed = []
        for name, value in values.items():
            if name not in known:
                raise TypeError(f"the option {name} is not declared: use one of {', '.join(known)}")
            if value != known[name].default:
                changed.append((known[name], value))
        return Settings(tuple(changed))

    def __getitem__(self, option: Option) -> Number:
        value = self.if_set(option)
        return option.default if value is None else value

    def if_set(self, option: Option) -> Number | None:
        """Returns the option's value, or None if that is its default."""
        for each, value in self.changed:
            if each.name == option.name:
                return value
        return None

    def without(self, option: Option) -> "Settings":
        return Settings(tuple((each, value) for each, value in self.changed if each.name != option.name))


class Span(Enum):
    """What an operand has one value for, which gives its shape."""

    ELEMENT = auto()  # the shape of x
    ROW = auto()  # that shape without `dim`, or with a few values along it
    TOTALS = auto()  # (count, *rows): `count` values per row, each kind contiguous
    COLUMN = auto()  # (columns,), which all rows share
    CALL = auto()  # a few values in one dimension, which all rows share


@dataclass(frozen=True)
class Operand:
    """A tensor that a row kernel reads or writes."""

    name: str  # in the op's schema and among the kernel's parameters
    span: Span
    optional: bool = False
    broadcasts: bool = False  # it may lack dimensions of x, or have size 1 in them
    masks: bool = False  # it can leave a row with no element
    count: int = 1  # of `Span.TOTALS`
    loaded_with: Option | None = None  # tiles hold a `Span.COLUMN` only while this option is set
    dtypes: tuple[torch.dtype, ...] = FLOATS
    dtype_remedy: str = ""  # for the error, where listing `dtypes` would not say enough
    no_gradient: str = ""  # the error for a floating-point operand that needs a gradient and has none
    public_name: str = ""  # for errors, where the public functions call it otherwise

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def is_shared_by_rows(self) -> bool:
        return self.span is Span.COLUMN or self.span is Span.CALL


X = Operand("x", Span.ELEMENT)  # every operation's first operand
OUT = Operand("out", Span.ELEMENT)  # a result with a value per element
RESULT = Operand("result", Span.ROW)  # a result with a value per row


class Holds(Enum):
    """What a kernel keeps on chip between reducing a row and writing that row's elements."""

    NOTHING = auto()  # it makes one pass
    SCORES = auto()  # one value per element, which is cheap to compute again
    EXPONENTIALS = auto()  # one value per element, which is not
    INPUTS = auto()  # two operands, as they were loaded


class SavedCall(Protocol):
    """What a gradient's formula knows of the forward call."""

    @property
    def x(self) -> Tensor:
        """The input. It is saved only for a gradient that `needs_input`."""

    @property
    def dim(self) -> int: ...

    @property
    def dtype(self) -> torch.dtype:
        """The input's dtype."""

    @property
    def length(self) -> int:
        """The elements in a row."""

    def option(self, option: Option) -> Number: ...

    def run(
        self, operation: "RowOperation", x: Tensor, dtype: torch.dtype | None = None, **operands: Tensor
    ) -> Tensor:
        """Runs another operation along `dim`, with its default options. A reduction keeps `dim`."""

    def rerun(self, x: Tensor) -> Tensor:
        """Runs the forward call's operation on `x`, with that call's options. A reduction keeps `dim`."""


@dataclass(frozen=True)
class Gradient:
    """The gradient of `x`, as a formula of differentiable steps, so that it has a derivative too.

    The formula gets the result's gradient, in which a reduction has kept `dim`. What it returns for a
    reduction is converted and expanded to `x`.

    `tangent` is the formula of forward mode, from the tangent of `x` to the result's. A reduction needs
    none, since its gradient gives it. Any other operation without one refuses a tangent.
    """

    formula: Callable[[SavedCall, Tensor], Tensor]
    needs_input: bool = True
    tangent: Callable[[SavedCall, Tensor], Tensor] | None = None


@dataclass(frozen=True, kw_only=True)
class RowOperation:
    """What one row kernel computes, from which tensors and options."""

    name: str  # exported programs and tuning tables store it
    # "module:function", of a `RowTile`. It is a name, so that a warm cache never imports TileLang.
    kernel: str
    operands: tuple[Operand, ...] = (X,)  # in the order of the kernel's parameters
    options: tuple[Option, ...] = ()
    result: Operand = OUT
    result_dtype: torch.dtype | None = None  # where the input's does not decide it
    other_results: tuple[Operand, ...] = ()

    state_size: int  # the values that sum up a part of a row; 0 if the kernel reduces nothing
    holds: Holds = Holds.NOTHING
    scans: bool = False  # an element's result depends on the columns before it
    iterates: bool = False  # its passes and merges are in a loop whose length depends on the values
    splits_safely: bool = True  # reducing a row in parts changes only the rounding
    # The bytes of each state that it merges in turn, unless that is one of `state_size` accumulators.
    merges: tuple[int, ...] = ()
    temporaries: int = 0  # the values per element, besides its inputs, that it keeps between passes

    precision_of: Operand = X  # the arithmetic is float64 if this operand is, and otherwise float32
    widens: bool = False  # it is float64 for float32 too, which would lose digits that PyTorch's CPU keeps
    in_float64: bool = False  # it is float64 whatever the operands are
    heeds_denormals: bool = False  # otherwise a GPU flushes them to zero
    autocast_devices: tuple[str, ...] = ()  # where PyTorch's autocast gives a result of at least float32

    empty_value: float | None = 0.0  # the result for a row of no elements, or None if that is an error
    gradient: Gradient | None = field(default=None, compare=False, repr=False)

    declared: frozenset[str] = field(init=False, compare=False, repr=False)  # its tensors' and options' names

    def __post_init__(self) -> None:
        names = frozenset(each.name for each in (X, *self.results, *self.parameters))
        object.__setattr__(self, "declared", names)

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def parameters(self) -> list[Operand | Option]:
        """What a call gives the operation besides `x`."""
        return [*self.operands[1:], *self.options]

    @property
    def results(self) -> tuple[Operand, ...]:
        return self.result, *self.other_results

    @property
    def can_split(self) -> bool:
        """Whether two launches can share its work on a row. They have one merge between them."""
        return len(self.merges) <= 1

    def result_shape(self, shape: Sequence[int], dim: int, keepdim: bool = False) -> tuple[int, ...]:
        """Returns the result's shape for an `x` of `shape`."""
        if self.result.span is Span.ELEMENT:
            return tuple(shape)
        before, after = shape[:dim], shape[dim + 1 :]
        if self.result.span is Span.TOTALS:
            return self.result.count, *before, *after
        if keepdim and len(shape) > 0:
            return *before, 1, *after
        return *before, *after


Operation = TypeVar("Operation", bound=RowOperation)


def by_name(*operations: Operation) -> dict[str, Operation]:
    return {operation.name: operation for operation in operations}


def at_least_float32(x: Tensor) -> Tensor:
    """Returns `x` in the dtype in which a gradient's formula computes."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
