"""An op's parameters as typed values, and their registration with PyTorch's dispatcher."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from string import ascii_lowercase
from typing import Any

import torch

NAMESPACE = "fused_softmax"


class SchemaType(Enum):
    """A parameter's type. The value is its spelling in a PyTorch schema."""

    TENSOR = "Tensor"
    OPTIONAL_TENSOR = "Tensor?"
    TENSOR_LIST = "Tensor[]"
    INT = "int"
    SYM_INT = "SymInt"  # an integer that a tracer may keep symbolic, such as a length
    FLOAT = "float"
    BOOL = "bool"
    STR = "str"
    DTYPE = "ScalarType"


class _NoDefault(Enum):
    REQUIRED = "required"


REQUIRED = _NoDefault.REQUIRED  # None is a default like any other


@dataclass(frozen=True)
class Parameter:
    """One parameter of an op. `mutated` is for a `TENSOR` that the op writes to."""

    name: str
    type: SchemaType
    default: object = REQUIRED
    mutated: bool = False

    def __post_init__(self) -> None:
        if self.mutated and self.type is not SchemaType.TENSOR:
            raise ValueError(f"{self.name} is a {self.type.value}, and only a Tensor can be mutated")


def parameters_of(**types: SchemaType) -> tuple[Parameter, ...]:
    """Returns parameters that have no default and are not mutated, in the order of the keywords."""
    return tuple(Parameter(name, kind) for name, kind in types.items())


def define_op(
    name: str,
    parameters: Sequence[Parameter],
    results: int | None,
    real: Callable[..., Any],
    fake: Callable[..., Any],
) -> Any:
    """Registers an op that returns `results` tensors, or with None a list of them, and returns its overload.

    A call takes a few microseconds less than one of `torch.library.custom_op`.
    """
    qualified_name = f"{NAMESPACE}::{name}"
    torch.library.define(qualified_name, _schema_text(parameters, results))
    torch.library.impl(qualified_name, "default", real)
    torch.library.register_fake(qualified_name, fake)
    return getattr(getattr(torch.ops, NAMESPACE), name).default


def _schema_text(parameters: Sequence[Parameter], results: int | None) -> str:
    alias_sets = iter(ascii_lowercase)  # each mutated tensor has its own
    declarations = []
    for parameter in parameters:
        kind = f"Tensor({next(alias_sets)}!)" if parameter.mutated else parameter.type.value
        default = "" if parameter.default is REQUIRED else f"={parameter.default!r}"
        declarations.append(f"{kind} {parameter.name}{default}")
    returns = "Tensor[]" if results is None else f"({', '.join(['Tensor'] * results)})"
    return f"({', '.join(declarations)}) -> {returns}"
