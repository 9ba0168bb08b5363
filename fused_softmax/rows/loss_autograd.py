"""The gradients of the losses' custom ops. Importing this registers them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_softmax.rows import ops
from fused_softmax.rows.operations.descriptors import Number, X
from fused_softmax.rows.operations.losses import (
    CLASSES,
    GRADIENT_OPTIONS,
    IGNORE_INDEX,
    KL_MODEL_BACKWARD,
    KL_TEACHER_BACKWARD,
    LOGIT_SCALE,
    TARGET,
    TARGET_WEIGHT_INDEX,
    TEACHER,
    WEIGHT,
    Learned,
    LossReduction,
)
from fused_softmax.rows.plan.logit_blocks import block_rows
from fused_softmax.runtime.pytorch.dispatch import is_kernel_readable
from fused_softmax.runtime.pytorch.op import OpCall
from fused_softmax.runtime.pytorch.refusal import refused
from fused_softmax.runtime.spec import Tensors
from fused_softmax.torch_internals import is_intercepted, is_last_backward

_SCALED_ROWS = 1024  # at a time, because PyTorch widens a half-precision operand in a copy


class _LossOptions(NamedTuple):
    """What the backward pass needs of a loss's scalar arguments."""

    reduction: LossReduction
    numbers: dict[str, Number]  # of the `GRADIENT_OPTIONS`, by name

    @staticmethod
    def of(inputs: dict[str, Any]) -> "_LossOptions":
        numbers = {option.name: inputs[option.name] for option in GRADIENT_OPTIONS}
        return _LossOptions(LossReduction(inputs["reduction"]), numbers)

    def factor(self, grad: Tensor, sums: Tensor) -> Tensor:
        """Returns the gradient of each row's loss, from that of the op's first result."""
        if self.reduction is LossReduction.MEAN:
            return grad.to(sums.dtype) / sums[TARGET_WEIGHT_INDEX]
        return grad


def _save_for_backward(ctx: Any, results: tuple[Tensor, ...], *inputs: Tensor | None) -> None:
    """Saves every result but the first, which alone has a gradient, and then `inputs`."""
    ctx.save_for_backward(*results[1:], *inputs)
    ctx.mark_non_differentiable(*results[1:])
    ctx.set_materialize_grads(False)


def _refused_weight_gradient(ctx: Any, grad: Tensor, weight: Tensor) -> Tensors:
    """A traced program can be run with a `weight` that needs a gradient, which validation would refuse."""
    if WEIGHT.name in ctx.needed:
        return {WEIGHT.name: refused(grad, weight.shape, WEIGHT.no_gradient)}
    return {}


# Cross-entropy


def _save_cross_entropy(ctx: Any, inputs: dict[str, Any], results: tuple[Tensor, ...]) -> None:
    ctx.options = _LossOptions.of(inputs)
    ctx.dim = inputs["dim"]
    _save_for_backward(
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
    options: _LossOptions = ctx.options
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
    return {X.name: of_x} | _refused_weight_gradient(ctx, grad, weight)


# The KL divergence


def _save_divergence(ctx: Any, inputs: dict[str, Any], results: tuple[Tensor, ...]) -> None:
    ctx.dim = inputs["dim"]
    ctx.scale = inputs[LOGIT_SCALE.name]
    _save_for_backward(ctx, results, inputs[X.name], inputs[TEACHER.name])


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


# The linear losses


def _linear_training_call(arguments: dict[str, Any]) -> OpCall:
    early = [
        learned
        for learned in _possible_early(arguments)
        if arguments[learned.value] is not None and arguments[learned.value].requires_grad
    ]
    return ops.linear_loss_training, dict(arguments, early=Learned.join(early))


def _possible_early(arguments: dict[str, Any]) -> tuple[Learned, ...]:
    """Returns the gradients that the forward pass can make, because the incoming one can only scale them."""
    compute = arguments["compute"]
    reduction = LossReduction(arguments["reduction"])
    if arguments["group"] or reduction is LossReduction.WITH_ENTROPY:
        return ()
    if compute == torch.float16:  # its gradients underflow until they have the loss's scale
        return ()
    if reduction is LossReduction.NONE or (compute.itemsize == 2 and not _is_one_block(arguments)):
        return (Learned.INPUT,)
    return tuple(Learned)


def _is_one_block(arguments: dict[str, Any]) -> bool:
    """Returns whether one product gives the weight's whole gradient, in the weight's dtype."""
    weight = arguments[Learned.WEIGHT.value]
    rows = arguments[TARGET.name].numel()
    classes = weight.shape[0]
    if not (isinstance(rows, int) and isinstance(classes, int)):  # a tracer would keep the answer
        return False
    return weight.dtype == arguments["compute"] and rows <= block_rows(classes)


def _save_linear(ctx: Any, inputs: dict[str, Any], results: tuple[Tensor, ...]) -> None:
    ctx.options = _LossOptions.of(inputs)
    ctx.compute = inputs["compute"]
    ctx.group = inputs["group"]
    ctx.early = Learned.parse(inputs["early"])
    learned = (inputs[each.value] for each in Learned)
    _save_for_backward(ctx, results, *learned, inputs[TARGET.name], inputs[WEIGHT.name], inputs[CLASSES.name])


def _linear_gradients(ctx: Any, grad: Tensor | None, *_: Any) -> Tensors:
    totals, sums, *made, x, linear_weight, linear_bias, target, weight, classes = ctx.saved_tensors
    if grad is None:
        return {}
    options: _LossOptions = ctx.options
    factor = options.factor(grad, sums)
    counts = target != options.numbers[IGNORE_INDEX.name]
    # Under `create_graph` all come from the backward op, which is what refuses a second derivative.
    early = () if torch.is_grad_enabled() else ctx.early
    late = [each for each in Learned if each.value in ctx.needed and each not in early]

    grads = _refused_weight_gradient(ctx, grad, weight)
    for learned, gradient in zip(Learned, made, strict=True):
        if learned in early:
            grads[learned.value] = _scaled(gradient, _early_factor(learned, factor, counts))
    if late:
        results = ops.linear_loss_backward(
            x=x,
            linear_weight=linear_weight,
            linear_bias=linear_bias,
            compute=ctx.compute,
            target=target,
            weight=weight,
            classes=classes,
            factor=factor,
            totals=totals,
            reduction=options.reduction.value,
            group=ctx.group,
            wanted=Learned.join(late),
            **options.numbers,
        )
        grads |= {each.value: result for each, result in zip(Learned, results, strict=True) if each in late}
    return grads


def _early_factor(learned: Learned, factor: Tensor, counts: Tensor) -> Tensor:
    """Returns what scales an early gradient: 0 where no row counts, though a mean's factor is infinite."""
    if learned is Learned.INPUT:
        return torch.where(counts[..., None], factor[..., None], 0)
    return factor.where(counts.any(), 0)


def _scaled(gradient: Tensor, factor: Tensor) -> Tensor:
    """Returns their product, which is 0 wherever `factor` is, even if `gradient` is NaN there."""
    # Another backward pass, or a tracer, may want the original.
    may_overwrite = not is_intercepted() and is_last_backward()
    if not (may_overwrite and is_kernel_readable(gradient) and is_kernel_readable(factor)):
        return (gradient.masked_fill(factor == 0, 0) * factor).to(gradient.dtype)
    gradient.masked_fill_(factor == 0, 0)
    if factor.dim() == 0:
        return gradient.mul_(factor)
    blocks = gradient.view(factor.numel(), gradient.shape[-1]).split(_SCALED_ROWS)
    factors = factor.reshape(-1, 1).split(_SCALED_ROWS)
    for block, own in zip(blocks, factors, strict=True):
        block.mul_(own)
    return gradient


ops.cross_entropy.register_autograd(
    _save_cross_entropy, _cross_entropy_gradients, _cross_entropy_backward_call
)
ops.kl_divergence.register_autograd(_save_divergence, _divergence_gradients)
ops.linear_loss.register_training_call(_linear_training_call)
ops.linear_loss_training.register_autograd(_save_linear, _linear_gradients)
