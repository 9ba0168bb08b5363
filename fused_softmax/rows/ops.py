"""The row operations as PyTorch custom ops. Their tensors have the names that specs.py explains."""

from typing import Any

import torch
from torch import Tensor

from fused_softmax.rows.plan import losses
from fused_softmax.rows.plan.linear import LEARNED, plan_linear_gradients, plan_linear_loss
from fused_softmax.rows.plan.planner import plan_rows, result_shape
from fused_softmax.rows.specs import ROW_TOTALS
from fused_softmax.runtime.pytorch.dispatch import Plan
from fused_softmax.runtime.pytorch.op import Op
from fused_softmax.runtime.pytorch.schema import Parameter, parameters_of
from fused_softmax.runtime.pytorch.schema import SchemaType as Type


def _result(x: Tensor, op: str, dim: int, dtype: torch.dtype, keepdim: bool = False, **_: Any) -> Tensor:
    return x.new_empty(result_shape(op, x.shape, dim, keepdim), dtype=dtype)


def _loss(
    x: Tensor,
    target: Tensor,
    dtype: torch.dtype,
    reduction: str,
    compute: torch.dtype | None = None,
    **_: Any,
) -> tuple[Tensor, ...]:
    count = len(ROW_TOTALS[losses.kernel_of(reduction)])
    totals = x.new_empty((count, *target.shape), dtype=losses.totals_dtype(dtype, compute or x.dtype))
    shape = {"none": target.shape, "entropy": (*target.shape, 2)}.get(reduction, ())
    return x.new_empty(shape, dtype=dtype), totals, totals.new_empty(count)


def _linear_gradients(wanted: str, **tensors: Any) -> tuple[Tensor, ...]:
    like = {name: tensors[name] for name in wanted.split()}
    return tuple(
        like[n].new_empty(like[n].shape) if n in like else tensors["x"].new_empty(0) for n in LEARNED
    )


def _linear_loss(early: str, **arguments: Any) -> tuple[Tensor, ...]:
    return *_loss(**arguments), *_linear_gradients(early, **arguments)


def _plan_linear_inference(*call: Any, **options: Any) -> Plan:
    plan = plan_linear_loss(*call, **options)
    return lambda tensors: plan(tensors)[:3]


def _divergence(x: Tensor, dim: int, dtype: torch.dtype, **_: Any) -> tuple[Tensor, Tensor]:
    totals = _result(x, "kl_divergence", dim, dtype)
    return totals.new_empty(totals.shape[1:]), totals


def _row_op(name: str, parameters: tuple[Parameter, ...], no_gradient: str = "") -> Op:
    """`op` names the kernel, and `dtype` is that of the result."""
    first = parameters_of(x=Type.TENSOR, op=Type.STR, dim=Type.INT, dtype=Type.DTYPE)
    return Op(name, first + parameters, plan_rows, _result, no_gradient=no_gradient)


softmax = _row_op(
    "softmax",
    parameters_of(mask=Type.OPTIONAL_TENSOR, bias=Type.OPTIONAL_TENSOR, scale=Type.FLOAT, causal=Type.BOOL),
)
softmax_backward = _row_op("softmax_backward", parameters_of(grad=Type.TENSOR, scale=Type.FLOAT))
reduce = _row_op("reduce", parameters_of(keepdim=Type.BOOL, correction=Type.FLOAT))
logsumexp_backward = _row_op("logsumexp_backward", parameters_of(factor=Type.TENSOR))
scan = _row_op("scan", ())

# With `group`, the name of a process group, `classes` is the result of `class_range`.
_SCORING = parameters_of(
    target=Type.TENSOR,
    weight=Type.OPTIONAL_TENSOR,
    classes=Type.OPTIONAL_TENSOR,
    ignore_index=Type.SYM_INT,
    smoothing=Type.FLOAT,
    scale=Type.FLOAT,
    softcap=Type.FLOAT,
)
_LOSS = (
    parameters_of(dtype=Type.DTYPE)
    + _SCORING
    + parameters_of(z_loss=Type.FLOAT, reduction=Type.STR, group=Type.STR)
)
_LINEAR = parameters_of(
    x=Type.TENSOR, linear_weight=Type.TENSOR, linear_bias=Type.OPTIONAL_TENSOR, compute=Type.DTYPE
)
_SAVED = parameters_of(factor=Type.TENSOR, totals=Type.TENSOR)
_ONCE = "the fused losses have no second derivative: build the loss from log_softmax where one is needed"

class_range = Op(
    "class_range",
    parameters_of(target=Type.TENSOR, count=Type.SYM_INT, group=Type.STR),
    losses.plan_class_range,
    lambda target, **_: target.new_empty(2),
)
cross_entropy = Op(
    "cross_entropy", parameters_of(x=Type.TENSOR, dim=Type.INT) + _LOSS, losses.plan_cross_entropy, _loss, 3
)
cross_entropy_backward = _row_op("cross_entropy_backward", _SCORING + _SAVED, _ONCE)
linear_loss = Op("linear_loss", _LINEAR + _LOSS, _plan_linear_inference, _loss, 3)
linear_loss_training = Op(
    "linear_loss_training", _LINEAR + _LOSS + parameters_of(early=Type.STR), plan_linear_loss, _linear_loss, 6
)
linear_loss_backward = Op(
    "linear_loss_backward",
    _LINEAR + _SCORING + _SAVED + parameters_of(reduction=Type.STR, group=Type.STR, wanted=Type.STR),
    plan_linear_gradients,
    _linear_gradients,
    3,
    _ONCE,
)
kl_divergence = Op(
    "kl_divergence",
    parameters_of(x=Type.TENSOR, teacher=Type.TENSOR, dim=Type.INT, dtype=Type.DTYPE, scale=Type.FLOAT),
    losses.plan_divergence,
    _divergence,
    2,
)
kl_divergence_backward = _row_op(
    "kl_divergence_backward", parameters_of(teacher=Type.TENSOR, scale=Type.FLOAT) + _SAVED, _ONCE
)
