"""A PyTorch custom op that runs one row kernel. All about it follows from its operations' descriptors."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Generic

import torch
from torch import Tensor

from fused_softmax.checks import check_choice
from fused_softmax.rows.operations.descriptors import (
    Number,
    Operand,
    Operation,
    Option,
    RowOperation,
    Settings,
    X,
)
from fused_softmax.rows.operations.reductions import KEEPDIM
from fused_softmax.rows.plan.planner import RowPlan, plan_rows
from fused_softmax.rows.plan.problem import RowCall
from fused_softmax.runtime.pytorch.op import Op
from fused_softmax.runtime.pytorch.schema import Parameter, SchemaType, parameters_of
from fused_softmax.runtime.spec import Tensors
from fused_softmax.runtime.targets import Target

# `op` names the operation, and `dtype` is the result's.
_FIRST_PARAMETERS = parameters_of(
    x=SchemaType.TENSOR, op=SchemaType.STR, dim=SchemaType.INT, dtype=SchemaType.DTYPE
)
_OPTION_TYPES = {bool: SchemaType.BOOL, int: SchemaType.SYM_INT, float: SchemaType.FLOAT}


class RowOp(Op, Generic[Operation]):
    """The op for a family of operations, which its argument `op` chooses among.

    Exported programs store calls of it. So the keys of `operations` never change, and nor does `released`:
    the operands and options that its first release took, in their order. Any other that an operation declares
    follows them in the schema, with its default.
    """

    by_operation: ClassVar[dict[RowOperation, "RowOp[Any]"]] = {}

    def __init__(
        self,
        name: str,
        operations: Mapping[str, Operation],
        released: Sequence[Operand | Option] = (),
        no_gradient: str = "",
        planner: Callable[[Target, Tensors, RowCall], RowPlan] = plan_rows,
    ) -> None:
        self.operations = operations
        self._plan_call = planner
        # Of the parameters after `dtype`, by name.
        self.descriptors = {each.name: each for each in released}
        for operation in operations.values():
            for each in operation.parameters:
                self.descriptors.setdefault(each.name, each)
            self.by_operation[operation] = self
        added = list(self.descriptors.values())[len(released) :]
        self.options = [each for each in self.descriptors.values() if isinstance(each, Option)]
        self.left_out = {name: _default_of(each) for name, each in self.descriptors.items()}
        self._stored_names = {operation.name: stored for stored, operation in operations.items()}

        parameters = (*_FIRST_PARAMETERS, *required_parameters(released), *map(_added_parameter, added))
        no_gradient = no_gradient or f"fused_softmax::{name} has no gradient: detach its inputs"
        super().__init__(name, parameters, self._plan, self._empty_result, no_gradient=no_gradient)

    def parse(self, op: str) -> Operation:
        """Returns the operation that the argument `op` names."""
        check_choice("op", op, self.operations)
        return self.operations[op]

    def arguments(
        self, operation: RowOperation, x: Tensor, dim: int, dtype: torch.dtype, given: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Returns the op's arguments by name. What `given` lacks is absent, or has its default."""
        op = self._stored_names[operation.name]
        return {X.name: x, "op": op, "dim": dim, "dtype": dtype, **self.left_out, **given}

    def _plan(
        self, target: Target, tensors: Tensors, op: str, dim: int, dtype: torch.dtype, **options: Number
    ) -> RowPlan:
        call = RowCall(self.parse(op), dim, dtype, Settings.parse(self.options, options))
        return self._plan_call(target, tensors, call)

    def _empty_result(self, x: Tensor, op: str, dim: int, dtype: torch.dtype, **others: Any) -> Tensor:
        keepdim = others.get(KEEPDIM.name, KEEPDIM.default)
        return x.new_empty(self.parse(op).result_shape(x.shape, dim, keepdim), dtype=dtype)


def row_ops() -> list[RowOp[Any]]:
    """Returns every `RowOp` that has been made."""
    return list(dict.fromkeys(RowOp.by_operation.values()))


def required_parameters(descriptors: Iterable[Operand | Option]) -> tuple[Parameter, ...]:
    """Returns an op's parameters for these operands and options, without defaults."""
    return tuple(Parameter(each.name, _schema_type(each)) for each in descriptors)


def _added_parameter(descriptor: Operand | Option) -> Parameter:
    if isinstance(descriptor, Operand) and not descriptor.optional:
        return Parameter(descriptor.name, SchemaType.TENSOR)
    return Parameter(descriptor.name, _schema_type(descriptor), _default_of(descriptor))


def _schema_type(descriptor: Operand | Option) -> SchemaType:
    if isinstance(descriptor, Option):
        return _OPTION_TYPES[type(descriptor.default)]
    return SchemaType.OPTIONAL_TENSOR if descriptor.optional else SchemaType.TENSOR


def _default_of(descriptor: Operand | Option) -> Number | None:
    return descriptor.default if isinstance(descriptor, Option) else None
