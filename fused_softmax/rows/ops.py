"""The row operations as PyTorch custom ops.

Exported programs store these schemas, and the strings that their arguments hold. The planners here parse
those strings, and nothing below them sees one.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fused_softmax.rows.operations.descriptors import Number, Settings, X, by_name
from fused_softmax.rows.operations.losses import (
    CLASSES,
    CROSS_ENTROPY_BACKWARDS,
    DIVERGENCE_BACKWARDS,
    IGNORE_INDEX,
    KL_DIVERGENCE,
    LOGIT_SCALE,
    SAVED_Z_LOSS,
    SMOOTHING,
    SOFTCAP,
    TARGET,
    TEACHER,
    TOTALS,
    WEIGHT,
    Z_LOSS,
    Learned,
    LossReduction,
    Side,
    totals_dtype,
)
from fused_softmax.rows.operations.reductions import CORRECTION, KEEPDIM, REDUCTIONS, SCANS
from fused_softmax.rows.operations.sampling import SAMPLE
from fused_softmax.rows.operations.softmax import (
    BIAS,
    CAUSAL,
    FACTOR,
    GRAD,
    LOGSUMEXP_BACKWARD,
    MASK,
    SCALE,
    SOFTMAX_BACKWARDS,
    SOFTMAXES,
)
from fused_softmax.rows.plan.linear import LinearCall, LinearGradientsPlan, LinearLossPlan, plan_linear_loss
from fused_softmax.rows.plan.linear_divergence import DivergenceCall, LinearDivergencePlan
from fused_softmax.rows.plan.losses import LossCall, LossResults, plan_cross_entropy, plan_divergence
from fused_softmax.rows.plan.sampling import plan_sampling
from fused_softmax.rows.plan.sharded import plan_class_range
from fused_softmax.rows.row_op import RowOp, required_parameters
from fused_softmax.runtime.pytorch.dispatch import Plan
from fused_softmax.runtime.pytorch.op import Op
from fused_softmax.runtime.pytorch.schema import Parameter, SchemaType, parameters_of
from fused_softmax.runtime.spec import Tensors
from fused_softmax.runtime.targets import Target

_SCORING = (TARGET, WEIGHT, CLASSES, IGNORE_INDEX, SMOOTHING, LOGIT_SCALE, SOFTCAP)
_SAVED = (FACTOR, TOTALS)

# The ops that run one kernel.

softmax = RowOp("softmax", SOFTMAXES, released=(MASK, BIAS, SCALE, CAUSAL))
softmax_backward = RowOp("softmax_backward", SOFTMAX_BACKWARDS, released=(GRAD, SCALE))
reduce = RowOp("reduce", REDUCTIONS, released=(KEEPDIM, CORRECTION))
logsumexp_backward = RowOp("logsumexp_backward", {"softmax": LOGSUMEXP_BACKWARD}, released=(FACTOR,))
scan = RowOp("scan", SCANS)
sample = RowOp("sample", by_name(SAMPLE), planner=plan_sampling)
cross_entropy_backward = RowOp(
    "cross_entropy_backward",
    CROSS_ENTROPY_BACKWARDS,
    released=(*_SCORING, *_SAVED),
)
kl_divergence_backward = RowOp(
    "kl_divergence_backward",
    DIVERGENCE_BACKWARDS,
    released=(TEACHER, LOGIT_SCALE, *_SAVED),
)

# The losses. `group` names a process group, or is empty. With one, `classes` is the result of `class_range`.
# With `predicts`, the totals end with the `PredictionTotals`.


def _plan_cross_entropy(
    target: Target,
    tensors: Tensors,
    dim: int,
    dtype: torch.dtype,
    reduction: str,
    group: str,
    predicts: bool,
    **options: Number,
) -> Plan:
    call = LossCall.parse(reduction, group, options, predicts)
    return plan_cross_entropy(target, tensors, call, dim, dtype).__call__  # for speed, as in `plan_rows`


def _plan_linear_loss(
    target: Target,
    tensors: Tensors,
    compute: torch.dtype,
    dtype: torch.dtype,
    reduction: str,
    group: str,
    predicts: bool,
    early: str | None = None,
    **options: Number,
) -> Plan:
    """Only the training op has `early`: the gradients that its forward pass makes."""
    loss = LossCall.parse(reduction, group, options, predicts)
    if early is None:
        return LinearLossPlan(plan_linear_loss(target, tensors, LinearCall(loss, compute), dtype))
    return plan_linear_loss(target, tensors, LinearCall(loss, compute, Learned.parse(early)), dtype)


def _plan_linear_gradients(
    target: Target,
    _: Tensors,
    compute: torch.dtype,
    reduction: str,
    group: str,
    wanted: str,
    **options: Number,
) -> Plan:
    loss = LossCall.parse(reduction, group, options)
    return LinearGradientsPlan(LinearCall(loss, compute, Learned.parse(wanted)), target.checks_values)


def _plan_divergence(
    target: Target, tensors: Tensors, dim: int, dtype: torch.dtype, **options: Number
) -> Plan:
    return plan_divergence(target, tensors, dim, dtype, Settings.parse(KL_DIVERGENCE.options, options))


def _empty_loss(
    x: Tensor,
    target: Tensor,
    dtype: torch.dtype,
    reduction: str,
    predicts: bool,
    compute: torch.dtype | None = None,
    **_: Any,
) -> LossResults:
    """Only a linear loss has `compute`, the dtype of its logits."""
    parsed = LossReduction(reduction)
    count = parsed.totals_count(predicts)
    totals = x.new_empty((count, *target.shape), dtype=totals_dtype(dtype, compute or x.dtype))
    return x.new_empty(parsed.result_shape(target.shape), dtype=dtype), totals, totals.new_empty(count)


def _empty_gradients(wanted: str, side: Side = Side.MODEL, **arguments: Any) -> tuple[Tensor, ...]:
    gradients = []
    for learned in Learned:
        if learned in Learned.parse(wanted):
            like = arguments[side.named(learned.value)]
            gradients.append(like.new_empty(like.shape))
        else:
            gradients.append(arguments[X.name].new_empty(0))
    return tuple(gradients)


def _empty_loss_and_gradients(early: str, **arguments: Any) -> tuple[Tensor, ...]:
    return *_empty_loss(**arguments), *_empty_gradients(early, **arguments)


def _empty_divergence(x: Tensor, dim: int, dtype: torch.dtype, **_: Any) -> tuple[Tensor, Tensor]:
    totals = x.new_empty(KL_DIVERGENCE.result_shape(x.shape, dim), dtype=dtype)
    return totals.new_empty(totals.shape[1:]), totals


_REDUCTION_AND_GROUP = parameters_of(reduction=SchemaType.STR, group=SchemaType.STR)
_LOSS = (
    parameters_of(dtype=SchemaType.DTYPE) + required_parameters((*_SCORING, Z_LOSS)) + _REDUCTION_AND_GROUP
)
_LINEAR = parameters_of(
    x=SchemaType.TENSOR,
    linear_weight=SchemaType.TENSOR,
    linear_bias=SchemaType.OPTIONAL_TENSOR,
    compute=SchemaType.DTYPE,
)
_PREDICTS = (Parameter("predicts", SchemaType.BOOL, False),)
_LOSS_RESULTS = 3  # the `LossResults`

class_range = Op(
    "class_range",
    parameters_of(target=SchemaType.TENSOR, count=SchemaType.SYM_INT, group=SchemaType.STR),
    plan_class_range,
    lambda target, **_: target.new_empty(2),
)
cross_entropy = Op(
    "cross_entropy",
    parameters_of(x=SchemaType.TENSOR, dim=SchemaType.INT) + _LOSS + _PREDICTS,
    _plan_cross_entropy,
    _empty_loss,
    results=_LOSS_RESULTS,
)
linear_loss = Op(
    "linear_loss", _LINEAR + _LOSS + _PREDICTS, _plan_linear_loss, _empty_loss, results=_LOSS_RESULTS
)
linear_loss_training = Op(
    "linear_loss_training",
    _LINEAR + _LOSS + parameters_of(early=SchemaType.STR) + _PREDICTS,
    _plan_linear_loss,
    _empty_loss_and_gradients,
    results=_LOSS_RESULTS + len(Learned),
)
linear_loss_backward = Op(
    "linear_loss_backward",
    (
        *_LINEAR,
        *required_parameters((*_SCORING, *_SAVED)),
        *_REDUCTION_AND_GROUP,
        *parameters_of(wanted=SchemaType.STR),
        Parameter(SAVED_Z_LOSS.name, SchemaType.FLOAT, SAVED_Z_LOSS.default),
    ),
    _plan_linear_gradients,
    _empty_gradients,
    results=len(Learned),
)
kl_divergence = Op(
    "kl_divergence",
    (
        *required_parameters((X, TEACHER)),
        *parameters_of(dim=SchemaType.INT, dtype=SchemaType.DTYPE),
        *required_parameters((LOGIT_SCALE,)),
    ),
    _plan_divergence,
    _empty_divergence,
    results=2,
)

# The divergence from hidden states. Each side has these parameters, and one without a weight is logits.


def _of_each_side(**types: SchemaType) -> tuple[Parameter, ...]:
    return tuple(Parameter(side.named(name), kind) for side in Side for name, kind in types.items())


def _plan_linear_divergence(target: Target, gradients: str | None, **scalars: Any) -> LinearDivergencePlan:
    """`gradients` is each side's parameter that names those the op makes, if it has one."""
    call = DivergenceCall(
        compute={side: scalars[side.named("compute")] for side in Side},
        gradients={side: Learned.parse(scalars[side.named(gradients)]) if gradients else () for side in Side},
        dtype=scalars["dtype"],
        settings=Settings.parse(KL_DIVERGENCE.options, {LOGIT_SCALE.name: scalars[LOGIT_SCALE.name]}),
        reduction=LossReduction(scalars["reduction"]),
    )
    return LinearDivergencePlan(call, target.checks_values)


def _empty_linear_divergence(x: Tensor, dtype: torch.dtype, reduction: str, **_: Any) -> Tensor:
    return x.new_empty(LossReduction(reduction).result_shape(x.shape[:-1]), dtype=dtype)


def _empty_gradients_of_sides(gradients: str, **arguments: Any) -> tuple[Tensor, ...]:
    tensors = linear_divergence.tensors_in(arguments)
    return tuple(
        x for side in Side for x in _empty_gradients(arguments[side.named(gradients)], side, **tensors)
    )


_LINEAR_DIVERGENCE = (
    *_of_each_side(
        x=SchemaType.TENSOR,
        linear_weight=SchemaType.OPTIONAL_TENSOR,
        linear_bias=SchemaType.OPTIONAL_TENSOR,
        compute=SchemaType.DTYPE,
    ),
    *parameters_of(dtype=SchemaType.DTYPE, reduction=SchemaType.STR),
    *required_parameters((LOGIT_SCALE,)),
)
_GRADIENTS_OF_SIDES = len(Side) * len(Learned)

linear_divergence = Op(
    "linear_divergence",
    _LINEAR_DIVERGENCE,
    lambda target, _, **scalars: _plan_linear_divergence(target, None, **scalars).loss,
    _empty_linear_divergence,
)
linear_divergence_training = Op(
    "linear_divergence_training",
    _LINEAR_DIVERGENCE + _of_each_side(early=SchemaType.STR),
    lambda target, _, **scalars: _plan_linear_divergence(target, "early", **scalars).loss_and_gradients,
    lambda **arguments: (
        _empty_linear_divergence(**arguments),
        *_empty_gradients_of_sides("early", **arguments),
    ),
    results=1 + _GRADIENTS_OF_SIDES,
)
linear_divergence_backward = Op(
    "linear_divergence_backward",
    _LINEAR_DIVERGENCE + required_parameters((FACTOR,)) + _of_each_side(wanted=SchemaType.STR),
    lambda target, _, **scalars: _plan_linear_divergence(target, "wanted", **scalars).gradients,
    partial(_empty_gradients_of_sides, "wanted"),
    results=_GRADIENTS_OF_SIDES,
)
