"""The descriptors of softmax and log_softmax, and of their gradients' kernels."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fused_softmax.checks import check_flag
from fused_softmax.rows.operations.descriptors import (
    OUT,
    Holds,
    Operand,
    Option,
    Passing,
    RowOperation,
    Span,
    X,
    by_name,
)

_KERNELS = "fused_softmax.rows.kernels.common.softmax"

MASK = Operand(
    "mask",
    Span.ELEMENT,
    optional=True,
    broadcasts=True,
    masks=True,
    dtypes=(torch.bool,),
    dtype_remedy="use torch.bool, where True keeps, or pass it as bias",
)
BIAS = Operand("bias", Span.ELEMENT, optional=True, broadcasts=True, masks=True)  # it masks by -inf
GRAD = Operand("grad", Span.ELEMENT)  # the gradient of a result with a value per element
FACTOR = Operand("factor", Span.ROW)  # the gradient of a result with a value per row

SCALE = Option("scale", 1.0)
CAUSAL = Option("causal", False, Passing.FLAG, masks=True, check=check_flag)

SOFTMAX_STATE_SIZE = 2  # the max and the sum

RowSum = Callable[[Tensor], Tensor]


@dataclass(frozen=True, kw_only=True, eq=False)
class SoftmaxBackward(RowOperation):
    """The kernel for the gradient of a softmax's scores. Its `x` is the softmax's result."""

    # The same in differentiable steps, for a second derivative: a function of the result and its gradient.
    formula: Callable[[Tensor, Tensor, RowSum], Tensor] = field(repr=False)


@dataclass(frozen=True, kw_only=True, eq=False)
class Softmax(RowOperation):
    """An operation whose gradient is one kernel, which needs only the result."""

    backward: SoftmaxBackward = field(repr=False)
    masked_backward: SoftmaxBackward = field(repr=False)  # for a call with a parameter that `masks`


def _softmax_gradient(y: Tensor, dy: Tensor, row_sum: RowSum) -> Tensor:
    return y * (dy - row_sum(dy * y))


def _log_softmax_gradient(y: Tensor, dy: Tensor, row_sum: RowSum) -> Tensor:
    return dy - y.exp() * row_sum(dy)


def _masked_log_softmax_gradient(y: Tensor, dy: Tensor, row_sum: RowSum) -> Tensor:
    return _log_softmax_gradient(y, dy, row_sum).masked_fill(y == -torch.inf, 0)


SOFTMAX_BACKWARD = SoftmaxBackward(
    name="softmax_backward",
    kernel=f"{_KERNELS}:softmax_backward",
    formula=_softmax_gradient,
    operands=(X, GRAD),
    options=(SCALE,),
    state_size=1,
    holds=Holds.INPUTS,
)
LOG_SOFTMAX_BACKWARD = replace(
    SOFTMAX_BACKWARD,
    name="log_softmax_backward",
    kernel=f"{_KERNELS}:log_softmax_backward",
    formula=_log_softmax_gradient,
)
MASKED_LOG_SOFTMAX_BACKWARD = replace(
    SOFTMAX_BACKWARD,
    name="masked_log_softmax_backward",
    kernel=f"{_KERNELS}:masked_log_softmax_backward",
    formula=_masked_log_softmax_gradient,
)

SOFTMAX = Softmax(
    name="softmax",
    kernel=f"{_KERNELS}:softmax",
    operands=(X, MASK, BIAS),
    options=(SCALE, CAUSAL),
    state_size=SOFTMAX_STATE_SIZE,
    holds=Holds.EXPONENTIALS,
    precision_of=OUT,
    autocast_devices=("cuda",),
    backward=SOFTMAX_BACKWARD,
    masked_backward=SOFTMAX_BACKWARD,  # a masked element's probability is 0, and so is its gradient
)
LOG_SOFTMAX = replace(
    SOFTMAX,
    name="log_softmax",
    kernel=f"{_KERNELS}:log_softmax",
    holds=Holds.SCORES,
    backward=LOG_SOFTMAX_BACKWARD,
    masked_backward=MASKED_LOG_SOFTMAX_BACKWARD,
)
# The softmax times a factor per row.
LOGSUMEXP_BACKWARD = RowOperation(
    name="logsumexp_backward",
    kernel=f"{_KERNELS}:softmax",
    operands=(X, FACTOR),
    state_size=SOFTMAX_STATE_SIZE,
    holds=Holds.EXPONENTIALS,
    precision_of=OUT,
)

SOFTMAXES = by_name(SOFTMAX, LOG_SOFTMAX)
SOFTMAX_BACKWARDS = by_name(SOFTMAX_BACKWARD, LOG_SOFTMAX_BACKWARD, MASKED_LOG_SOFTMAX_BACKWARD)
