"""The gradients of the losses that start from logits. Importing this registers them."""

from typing import Any, NamedTuple

from torch import Tensor

from fused_softmax.rows import ops
from fused_softmax.rows.operations.descriptors import Number, X
from fused_softmax.rows.operations.losses import (
    CLASSES,
    KL_MODEL_BACKWARD,
    KL_TEACHER_BACKWARD,
    LOGIT_SCALE,
    LOSS_OPTIONS,
    TARGET,
    TARGET_WEIGHT_INDEX,
    TEACHER,
    WEIGHT,
    LossReduction,
)
from fused_softmax.runtime.pytorch.op import OpCall
from fused_softmax.runtime.pytorch.refusal import refused
from fused_softmax.runtime.spec import Tensors


class SavedOptions(NamedTuple):
    """What the backward pass needs of a loss's scalar arguments."""

    reduction: LossReduction
    numbers: dict[str, Number]  # of the `LOSS_OPTIONS`, by name

    @staticmethod
    def of(inputs: dict[str, Any]) -> "SavedOptions":
        numbers = {option.name: inputs[option.name] for option in LOSS_OPTIONS}
        return SavedOptions(LossReduction(inputs["reduction"]), numbers)

    def factor(self, grad: Tensor, sums: Tensor) -> Tensor:
        """Returns the gradient of each row's loss, from that of the op's first result."""
        if self.reduction is LossReduction.MEAN:
            return grad.to(sums.dtype) / sums[TARGET_WEIGHT_INDEX]
        return grad


def save_for_backward(ctx: Any, results: tuple[Tensor, ...], *inputs: Tensor | None) -> None:
    """Saves every result but the first, which alone has a gradient, and then `inputs`."""
    ctx.save_for_backward(*results[1:], *inputs)
    ctx.mark_non_differentiable(*results[1:])
    ctx.set_materialize_grads(False)


def refused_weight_gradient(ctx: Any, grad: Tensor, weight: Tensor) -> Tensors:
    """A traced program can be run with a `weight` that needs a gradient, which validation would refuse."""
    if WEIGHT.name in ctx.needed:
        return {WEIGHT.name: refused(grad, weight.shape, WEIGHT.no_gradient)}
    return {}


# Cross-entropy


def _save_cross_entropy(ctx: Any, inputs: dict[str, Any], results: tuple[Tensor, ...]) -> None:
    ctx.options = SavedOptions.of(inputs)
    ctx.dim = inputs["dim"]
    save_for_backward(
        ctx, results, inputs[X.name], inputs[TARGET.name], inputs[WEIGHT.name], inputs[CLASSES.name]
    )


def _cross_entropy_backward_call(inputs: dict[str, Any], results: tuple[Tensor, ...]) -> OpCall:
    loss, totals, sums = results
    reduction = LossReduction(inputs["reduction"])
    factor = sums.new_empty(()) if reduction is LossReduction.MEAN else loss
    op = reduction.operation.backward.name
    return ops.cross_entropy_backward, dict(
        inputs, op=op, dtype=inputs[X.name].dtype, factor=factor, totals=totals
    )


def _cross_entropy_gradients(ctx: Any, grad: Tensor | None, *_: Any) -> Tensors:
    totals, sums, x, target, weight, classes = ctx.saved_tensors
    if grad is None:
        return {}
    options: SavedOptions = ctx.options
    of_x = ops.cross_entropy_backward(
        x=x,
        op=options.reduction.operation.backward.name,
        dim=ctx.dim,
        dtype=x.dtype,
        target=target,
        weight=weight,
        classes=classes,
        factor=options.factor(grad, sums),
        totals=totals,
        **options.numbers,
    )
    return {X.name: of_x} | refused_weight_gradient(ctx, grad, weight)


# The KL divergence


def _save_divergence(ctx: Any, inputs: dict[str, Any], results: tuple[Tensor, ...]) -> None:
    ctx.dim = inputs["dim"]
    ctx.scale = inputs[LOGIT_SCALE.name]
    save_for_backward(ctx, results, inputs[X.name], inputs[TEACHER.name])


def _divergence_gradients(ctx: Any, grad: Tensor | None, _: Any) -> Tensors:
    totals, x, teacher = ctx.saved_tensors
    if grad is None:
        return {}
    shared = dict(x=x, teacher=teacher, dim=ctx.dim, scale=ctx.scale, factor=grad, totals=totals)
    grads = {}
    if X.name in ctx.needed:
        grads[X.name] = ops.kl_divergence_backward(op=KL_MODEL_BACKWARD.name, dtype=x.dtype, **shared)
    if TEACHER.name in ctx.needed:
        grads[TEACHER.name] = ops.kl_divergence_backward(
            op=KL_TEACHER_BACKWARD.name, dtype=teacher.dtype, **shared
        )
    return grads


ops.cross_entropy.register_autograd(
    _save_cross_entropy, _cross_entropy_gradients, _cross_entropy_backward_call
)
ops.kl_divergence.register_autograd(_save_divergence, _divergence_gradients)
