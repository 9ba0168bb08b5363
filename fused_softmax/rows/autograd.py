"""The derivatives of the softmaxes, reductions and scans. Importing this registers them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_softmax.checks import no_tangent_error
from fused_softmax.rows import ops
from fused_softmax.rows.fused_op import fused_rows
from fused_softmax.rows.operations.descriptors import (
    Gradient,
    Number,
    Option,
    RowOperation,
    SavedCall,
    Span,
    X,
    at_least_float32,
)
from fused_softmax.rows.operations.reductions import KEEPDIM, SUM
from fused_softmax.rows.operations.softmax import BIAS, GRAD, LOG_SOFTMAX, SCALE, SoftmaxBackward
from fused_softmax.rows.programs.softmax import tangent_program
from fused_softmax.rows.row_op import RowOp, row_ops
from fused_softmax.runtime.pytorch.op import OpCall
from fused_softmax.runtime.pytorch.refusal import refused
from fused_softmax.runtime.pytorch.tangents import ResultTangents
from fused_softmax.runtime.spec import Tensors, dtype_name
from fused_softmax.torch_internals import is_differentiated


def _run(operation: RowOperation, x: Tensor, dim: int, dtype: torch.dtype, given: dict[str, Any]) -> Tensor:
    """Runs a step of a formula through its op, so that autograd sees it. A reduction keeps `dim`."""
    if KEEPDIM.name in operation.declared:
        given = given | {KEEPDIM.name: True}
    op = RowOp.by_operation[operation]
    return op(**op.arguments(operation, x, dim, dtype, given))


# The operations that have a `Gradient`.


class _SavedCall(NamedTuple):
    """The `SavedCall` of a `RowOp`."""

    operation: RowOperation
    dim: int
    shape: torch.Size
    dtype: torch.dtype
    options: dict[str, Number]
    tensors: tuple[Tensor, ...]

    @property
    def x(self) -> Tensor:
        return self.tensors[0]

    @property
    def length(self) -> int:
        return self.shape[self.dim] if self.shape else 1

    def option(self, option: Option) -> Number:
        return self.options[option.name]

    def run(
        self, operation: RowOperation, x: Tensor, dtype: torch.dtype | None = None, **operands: Tensor
    ) -> Tensor:
        return _run(operation, x, self.dim, dtype or x.dtype, operands)

    def rerun(self, x: Tensor) -> Tensor:
        return _run(self.operation, x, self.dim, x.dtype, self.options)


def register_formulas(op: RowOp[Any]) -> None:
    """Gives `x` the derivatives that each of the op's operations describes. Any other is refused."""
    op.register_autograd(partial(_save_for_formula, op), _gradients_by_formula)
    op.register_tangents(partial(_tangent_by_formula, op))


def _save_for_formula(op: RowOp[RowOperation], ctx: Any, inputs: dict[str, Any], result: Tensor) -> None:
    operation = op.operations[inputs["op"]]
    x = inputs[X.name]
    ctx.operation = operation
    ctx.dim = inputs["dim"]
    ctx.dtype = x.dtype
    ctx.options = {option.name: inputs[option.name] for option in operation.options}
    ctx.shapes = {name: inputs[name].shape for name in ctx.names}
    if operation.gradient is not None and operation.gradient.needs_input:
        ctx.save_for_backward(x)


def _gradients_by_formula(ctx: Any, grad: Tensor) -> Tensors:
    operation: RowOperation = ctx.operation
    gradient = operation.gradient
    grads = {}
    for name in ctx.needed:
        if name == X.name and gradient is not None:
            tensors = ctx.saved_tensors if gradient.needs_input else ()
            call = _SavedCall(operation, ctx.dim, ctx.shapes[name], ctx.dtype, ctx.options, tensors)
            grads[name] = _gradient_of_x(call, gradient, grad)
        else:
            message = f"{operation.name} has no gradient for {name}: detach it"
            grads[name] = refused(grad, ctx.shapes[name], message)
    return grads


def _gradient_of_x(call: _SavedCall, gradient: Gradient, grad: Tensor) -> Tensor:
    if call.operation.result.span is Span.ELEMENT:
        return gradient.formula(call, grad)
    if len(call.shape) > 0 and not call.options.get(KEEPDIM.name):
        grad = grad.unsqueeze(call.dim)
    return gradient.formula(call, grad).to(call.dtype).expand(call.shape)


def _tangent_by_formula(
    op: RowOp[RowOperation], inputs: dict[str, Any], tangents: Tensors
) -> tuple[tuple[Tensor], ResultTangents]:
    operation = op.operations[inputs["op"]]
    result = op(**inputs)
    if not result.is_floating_point():
        return (result,), (None,)
    formula = _tangent_formula(operation)
    for name in tangents:
        if name != X.name or formula is None:
            raise no_tangent_error(name, f"{operation.name} has no forward mode for it, so detach it")
    assert formula is not None
    x = inputs[X.name]
    options = {option.name: inputs[option.name] for option in operation.options}
    call = _SavedCall(operation, inputs["dim"], x.shape, x.dtype, options, (x,))
    wide = torch.promote_types(torch.promote_types(x.dtype, result.dtype), torch.float32)
    return (result,), (formula(call, tangents[X.name].to(wide)).reshape(result.shape),)


def _tangent_formula(operation: RowOperation) -> Callable[[SavedCall, Tensor], Tensor] | None:
    gradient = operation.gradient
    if gradient is None:
        return None
    if gradient.tangent is not None or operation.result.span is Span.ELEMENT:
        return gradient.tangent

    def of_reduction(call: SavedCall, tangent: Tensor) -> Tensor:
        """A row has one result, so its gradient for an incoming 1 holds every element's slope."""
        ones = tangent.new_ones(operation.result_shape(tangent.shape, call.dim, keepdim=True))
        return call.run(SUM, gradient.formula(call, ones) * tangent)

    return of_reduction


# The softmaxes, whose gradient is a kernel.

# With the value that each has in a call that leaves it out.
_MASKING = {name: ops.softmax.left_out[name] for name, each in ops.softmax.descriptors.items() if each.masks}


def _is_masked(inputs: dict[str, Any]) -> bool:
    for name, left_out in _MASKING.items():  # quicker than `any`
        if inputs[name] is not left_out:
            return True
    return False


def _backward_of(inputs: dict[str, Any]) -> SoftmaxBackward:
    operation = ops.softmax.operations[inputs["op"]]
    return operation.masked_backward if _is_masked(inputs) else operation.backward


def _softmax_backward_call(inputs: dict[str, Any], result: Tensor) -> OpCall:
    given = {GRAD.name: result, SCALE.name: inputs[SCALE.name]}
    op = ops.softmax_backward
    return op, op.arguments(_backward_of(inputs), result, inputs["dim"], inputs[X.name].dtype, given)


def _save_softmax(ctx: Any, inputs: dict[str, Any], result: Tensor) -> None:
    bias = inputs[BIAS.name]
    ctx.backward_operation = _backward_of(inputs)
    ctx.dim = inputs["dim"]
    ctx.scale = inputs[SCALE.name]
    ctx.dtype = inputs[X.name].dtype
    if bias is not None:
        ctx.bias_shape = bias.shape
        ctx.bias_dtype = bias.dtype
    ctx.save_for_backward(result)


def _softmax_gradients(ctx: Any, grad: Tensor) -> Tensors:
    (result,) = ctx.saved_tensors  # read once, as activation checkpointing requires
    grads = {}
    if X.name in ctx.needed:
        grads[X.name] = _scaled_gradient(ctx.backward_operation, result, grad, ctx.dim, ctx.dtype, ctx.scale)
    if BIAS.name in ctx.needed:
        if X.name in grads and ctx.scale == 1 and ctx.bias_dtype == ctx.dtype:
            of_scores = grads[X.name]
        else:
            of_scores = _scaled_gradient(ctx.backward_operation, result, grad, ctx.dim, ctx.bias_dtype, 1.0)
        grads[BIAS.name] = of_scores.sum_to_size(ctx.bias_shape)
    return grads


def _scaled_gradient(
    backward: SoftmaxBackward, result: Tensor, grad: Tensor, dim: int, dtype: torch.dtype, scale: float
) -> Tensor:
    """Returns the gradient of a softmax's scores, times `scale`."""
    if not is_differentiated():
        return ops.softmax_backward(x=result, op=backward.name, dim=dim, dtype=dtype, grad=grad, scale=scale)

    # The kernel has no derivative, and the formula's steps have.
    def row_sum(x: Tensor) -> Tensor:
        return _run(SUM, x, dim, x.dtype, {})

    return (backward.formula(at_least_float32(result), at_least_float32(grad), row_sum) * scale).to(dtype)


def _softmax_tangent(inputs: dict[str, Any], tangents: Tensors) -> tuple[tuple[Tensor], ResultTangents]:
    """Like the gradient, the tangent is one kernel that needs only the result."""
    result = ops.softmax(**inputs)
    factors = {X.name: inputs[SCALE.name], BIAS.name: 1.0}
    program = tangent_program(
        is_log=ops.softmax.operations[inputs["op"]] is LOG_SOFTMAX,
        is_masked=_is_masked(inputs),
        dtype=dtype_name(result.dtype),
        terms=tuple((dtype_name(x.dtype), factors[name]) for name, x in tangents.items()),
    )
    dim = inputs["dim"]
    rows = [x.expand_as(result).movedim(dim, -1) for x in (result, *tangents.values())]
    (tangent,) = fused_rows(inputs=rows, program=program)
    return (result,), (tangent.movedim(-1, dim).reshape(result.shape),)


ops.softmax.register_autograd(_save_softmax, _softmax_gradients, _softmax_backward_call)
ops.softmax.register_tangents(_softmax_tangent)
for _op in row_ops():
    if any(operation.gradient is not None for operation in _op.operations.values()):
        register_formulas(_op)
