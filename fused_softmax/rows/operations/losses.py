"""The descriptors of the losses' kernels.

A loss's forward kernel writes a few *totals* per row: the loss, and what its gradient needs in place of the
probabilities.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, NamedTuple

import torch

from fused_softmax.checks import check_finite, check_fraction, check_integer, check_not_negative
from fused_softmax.rows.operations.descriptors import Operand, Option, Passing, RowOperation, Span, X, by_name
from fused_softmax.rows.operations.reductions import ARGMAX
from fused_softmax.rows.operations.softmax import FACTOR, SCALE, SOFTMAX_STATE_SIZE

_CROSS_ENTROPY_KERNELS = "fused_softmax.rows.kernels.common.cross_entropy"
_DIVERGENCE_KERNELS = "fused_softmax.rows.kernels.common.divergence"

Value = Any  # a TIR expression in a kernel, and outside one a tensor with a value per row


class LossTotals(NamedTuple):
    """Cross-entropy's totals. The kernel `ENTROPY` writes the entropy after them."""

    loss: Value
    target_weight: Value  # NaN for a target that is no class, and 0 for an ignored one
    shift: Value  # the softmax's
    grad_scale: Value  # the factor of exp(score - shift) in the gradient


class ShardTotals(NamedTuple):
    """What the other processes need to know of one process's classes."""

    shift: Value
    sum: Value  # of exp(score - shift)
    has_target: Value  # 1 or 0; with 0, so are the next two
    target_score: Value
    target_weight: Value
    weights: Value  # sum(w), with smoothing
    distances: Value  # sum(w * (shift - score)), with smoothing


class PredictionTotals(NamedTuple):
    """A row's most probable class. A kernel that `predicts` writes these after its other totals.

    Float32 holds only small integers exactly, so the class is in two parts. Zeros stand for no class.
    """

    logit: Value  # signed as the scale is; processes compare it
    group: Value  # of `CLASSES_PER_GROUP` classes, counted from 0
    ordinal: Value  # within that group, counted from 1

    @staticmethod
    def within(totals: torch.Tensor) -> "PredictionTotals":
        """Returns the last values along the first dimension of `totals`."""
        return PredictionTotals(*totals[-len(PredictionTotals._fields) :].unbind())

    def classes(self) -> torch.Tensor:
        """Returns each row's class, or -1 for none."""
        return self.group.long() * CLASSES_PER_GROUP + (self.ordinal.long() - 1)


class DivergenceTotals(NamedTuple):
    """The totals of the KL divergence, which kernels/common/divergence.py explains."""

    loss: Value
    shift: Value
    normaliser: Value
    teacher_shift: Value
    teacher_normaliser: Value
    mean_excess: Value


# Positions along the first dimension of the totals.
LOSS_INDEX = LossTotals._fields.index("loss")
TARGET_WEIGHT_INDEX = LossTotals._fields.index("target_weight")
ENTROPY_INDEX = len(LossTotals._fields)
DIVERGENCE_INDEX = DivergenceTotals._fields.index("loss")

CLASSES_PER_GROUP = 2**24  # float32 holds every integer up to this
NEVER_IGNORED = -(2**62)  # an ignore_index that stands for none

IGNORE_INDEX = Option("ignore_index", -100, Passing.SCALAR, check=check_integer)
SMOOTHING = Option("smoothing", 0.0, state_size=2, check=check_fraction, public_name="label_smoothing")
LOGIT_SCALE = replace(SCALE, check=check_finite)
SOFTCAP = Option("softcap", 0.0, check=check_not_negative)
Z_LOSS = Option("z_loss", 0.0, check=check_not_negative)

GRADIENT_OPTIONS = (IGNORE_INDEX, SMOOTHING, LOGIT_SCALE, SOFTCAP)
LOSS_OPTIONS = (*GRADIENT_OPTIONS, Z_LOSS)
# The totals' `grad_scale` has all that z_loss does to a gradient, so only that gradient's derivatives read
# this. The default stands for "unknown", in programs that were exported before the backward ops took it.
SAVED_Z_LOSS = Option(Z_LOSS.name, -1.0, Passing.NEVER)

TARGET = Operand("target", Span.ROW, dtypes=(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8))
WEIGHT = Operand(
    "weight",
    Span.COLUMN,
    optional=True,
    loaded_with=SMOOTHING,  # otherwise only the target's weight is read
    no_gradient="weight requires a gradient, which cross_entropy does not have: pass weight.detach()",
)
TEACHER = Operand("teacher", Span.ELEMENT, public_name="teacher_logits")

# It is given where `x` has only some of the classes. It holds the first of those, and the number of all.
CLASSES = Operand("classes", Span.CALL, optional=True, dtypes=(torch.int64,))
FIRST_CLASS_INDEX = 0
CLASS_COUNT_INDEX = 1

# Each row's factor of its loss. For `ENTROPY_BACKWARD`, that of its entropy follows.
ENTROPY_FACTOR_INDEX = 1

TOTALS = Operand("totals", Span.TOTALS, count=len(LossTotals._fields))
_TOTALS_WITH_ENTROPY = replace(TOTALS, count=TOTALS.count + 1)
_SHARD_TOTALS = replace(TOTALS, count=len(ShardTotals._fields))
_DIVERGENCE_TOTALS = replace(TOTALS, count=len(DivergenceTotals._fields))


@dataclass(frozen=True, kw_only=True, eq=False)
class Loss(RowOperation):
    """An operation whose gradient is one kernel, which needs its totals."""

    backward: RowOperation = field(repr=False)
    predicts: bool = False  # its totals end with the `PredictionTotals`


CROSS_ENTROPY_BACKWARD = RowOperation(
    name="cross_entropy_backward",
    kernel=f"{_CROSS_ENTROPY_KERNELS}:cross_entropy_backward",
    operands=(X, TARGET, WEIGHT, CLASSES, FACTOR, TOTALS),
    options=(*GRADIENT_OPTIONS, SAVED_Z_LOSS),
    state_size=0,
    precision_of=TOTALS,
)
CROSS_ENTROPY = Loss(
    name="cross_entropy",
    kernel=f"{_CROSS_ENTROPY_KERNELS}:cross_entropy",
    operands=(X, TARGET, WEIGHT),
    options=LOSS_OPTIONS,
    result=TOTALS,
    state_size=SOFTMAX_STATE_SIZE,
    precision_of=TOTALS,
    backward=CROSS_ENTROPY_BACKWARD,
)
SHARD_STATISTICS = replace(
    CROSS_ENTROPY,
    name="shard_statistics",
    kernel=f"{_CROSS_ENTROPY_KERNELS}:shard_statistics",
    operands=(X, TARGET, WEIGHT, CLASSES),
    result=_SHARD_TOTALS,
)

ENTROPY_BACKWARD = replace(
    CROSS_ENTROPY_BACKWARD,
    name="entropy_backward",
    kernel=f"{_CROSS_ENTROPY_KERNELS}:entropy_backward",
    operands=(X, TARGET, CLASSES, FACTOR, _TOTALS_WITH_ENTROPY),
    options=(IGNORE_INDEX, LOGIT_SCALE, SOFTCAP, SAVED_Z_LOSS),
)
# Cross-entropy, and the entropy of each row beside it.
ENTROPY = Loss(
    name="entropy",
    kernel=f"{_CROSS_ENTROPY_KERNELS}:entropy",
    operands=(X, TARGET),
    options=(IGNORE_INDEX, LOGIT_SCALE, SOFTCAP),
    result=_TOTALS_WITH_ENTROPY,
    state_size=SOFTMAX_STATE_SIZE + 1,
    precision_of=TOTALS,
    backward=ENTROPY_BACKWARD,
)

# Each of those forward kernels, as it is when it also finds each row's most probable class.
PREDICTING = {
    loss: replace(
        loss,
        name=f"{loss.name}_and_prediction",
        result=replace(loss.result, count=loss.result.count + len(PredictionTotals._fields)),
        state_size=loss.state_size + ARGMAX.state_size,
        predicts=True,
    )
    for loss in (CROSS_ENTROPY, SHARD_STATISTICS, ENTROPY)
}

KL_DIVERGENCE = RowOperation(
    name="kl_divergence",
    kernel=f"{_DIVERGENCE_KERNELS}:divergence",
    operands=(X, TEACHER),
    options=(LOGIT_SCALE,),
    result=_DIVERGENCE_TOTALS,
    state_size=2 * SOFTMAX_STATE_SIZE + 1,  # two softmaxes, and the sum behind `mean_excess`
    precision_of=TOTALS,
)
KL_MODEL_BACKWARD = RowOperation(
    name="kl_divergence_backward",
    kernel=f"{_DIVERGENCE_KERNELS}:model_backward",
    operands=(X, TEACHER, FACTOR, _DIVERGENCE_TOTALS),
    options=KL_DIVERGENCE.options,
    state_size=0,
    precision_of=TOTALS,
)
KL_TEACHER_BACKWARD = replace(
    KL_MODEL_BACKWARD, name="kl_teacher_backward", kernel=f"{_DIVERGENCE_KERNELS}:teacher_backward"
)

CROSS_ENTROPY_BACKWARDS = by_name(CROSS_ENTROPY_BACKWARD, ENTROPY_BACKWARD)
DIVERGENCE_BACKWARDS = by_name(KL_MODEL_BACKWARD, KL_TEACHER_BACKWARD)


class LossReduction(Enum):
    """What a loss's op returns for its rows. Exported programs store the values."""

    MEAN = "mean"
    SUM = "sum"
    NONE = "none"
    WITH_ENTROPY = "entropy"  # like NONE, and along a last dimension each loss is followed by the entropy

    @property
    def operation(self) -> Loss:
        """The forward kernel, where one process has all classes."""
        return ENTROPY if self is LossReduction.WITH_ENTROPY else CROSS_ENTROPY

    def totals_count(self, predicts: bool) -> int:
        """Returns how many totals the op gives per row."""
        return (PREDICTING[self.operation] if predicts else self.operation).result.count

    def result_shape(self, rows: tuple[int, ...]) -> tuple[int, ...]:
        if self is LossReduction.WITH_ENTROPY:
            return *rows, 2
        return rows if self is LossReduction.NONE else ()


class Learned(Enum):
    """The tensors of a linear loss that get gradients, in the order in which its ops return those."""

    INPUT = "x"
    WEIGHT = "linear_weight"
    BIAS = "linear_bias"

    @staticmethod
    def parse(names: str) -> tuple["Learned", ...]:
        """Reads an op's argument `early` or `wanted`, which exported programs store."""
        return tuple(map(Learned, names.split()))

    @staticmethod
    def join(members: Iterable["Learned"]) -> str:
        """The inverse of `parse`."""
        return " ".join(member.value for member in members)


class Side(Enum):
    """The two sides of a divergence, in the order in which its linear ops return their gradients."""

    MODEL = ""
    TEACHER = "teacher_"

    def named(self, name: str) -> str:
        """Returns the name of this side's parameter, in ops that have one for each side."""
        return self.value + name

    @property
    def backward(self) -> RowOperation:
        """The kernel for the gradient of this side's logits."""
        return KL_MODEL_BACKWARD if self is Side.MODEL else KL_TEACHER_BACKWARD


def totals_dtype(*dtypes: torch.dtype) -> torch.dtype:
    """Returns the dtype of the totals, for logits and results of these dtypes."""
    return torch.float64 if torch.float64 in dtypes else torch.float32
