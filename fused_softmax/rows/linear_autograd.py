"""The gradients of the losses that start from hidden states. Importing this registers them.

The forward pass makes the *early* gradients from the logits that it has, and the backward pass only scales
those. For the others, it makes the logits again.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fused_softmax.rows import ops
from fused_softmax.rows.loss_autograd import SavedOptions, refused_weight_gradient, save_for_backward
from fused_softmax.rows.operations.descriptors import X
from fused_softmax.rows.operations.gradient_steps import SCALE_ROWS
from fused_softmax.rows.operations.losses import (
    CLASSES,
    IGNORE_INDEX,
    TARGET,
    WEIGHT,
    Learned,
    LossReduction,
    Side,
)
from fused_softmax.rows.operations.softmax import FACTOR
from fused_softmax.rows.plan.planner import run_rows
from fused_softmax.rows.plan.problem import RowCall
from fused_softmax.runtime.pytorch.dispatch import is_kernel_readable
from fused_softmax.runtime.pytorch.op import OpCall
from fused_softmax.runtime.spec import Tensors
from fused_softmax.torch_internals import is_differentiated, is_forward_ad, is_intercepted, is_last_backward


def _learning(arguments: dict[str, Any], side: Side = Side.MODEL) -> list[Learned]:
    """Returns those of a side's tensors that need a gradient."""
    tensors = {learned: arguments[side.named(learned.value)] for learned in Learned}
    return [learned for learned, x in tensors.items() if x is not None and x.requires_grad]


def _underflows_early(arguments: dict[str, Any], side: Side = Side.MODEL) -> bool:
    """Returns whether a side has float16 gradients, which underflow until they have the loss's scale."""
    dtypes = [arguments[side.named(learned.value)].dtype for learned in _learning(arguments, side)]
    return bool(dtypes) and torch.float16 in (*dtypes, arguments[side.named("compute")])


def _early_names(inputs: dict[str, Any], sides: Iterable[Side]) -> list[str]:
    """Returns the names of the tensors whose gradients a call of a training op makes."""
    return [side.named(each.value) for side in sides for each in Learned.parse(inputs[side.named("early")])]


def _usable_early(ctx: Any) -> list[str]:
    """Early gradients have no derivatives. Where those may be needed, the backward op makes all gradients."""
    return [] if is_differentiated() else ctx.early


def _scaled(gradient: Tensor, factor: Tensor) -> Tensor:
    """Returns an early gradient times `factor`, a scalar or one per row. A factor of 0 cancels even a NaN."""
    if is_intercepted() or not (is_kernel_readable(gradient) and is_kernel_readable(factor)):
        if factor.dim() > 0:  # a scalar stays one, and so does not widen the product
            factor = factor[..., None]
        return (gradient.masked_fill(factor == 0, 0) * factor).to(gradient.dtype)
    # Another backward pass would want the original, and a hook on saved tensors may have moved it.
    is_as_made = gradient.is_contiguous() and gradient.storage_offset() == 0
    out = gradient if is_last_backward() and is_as_made else None
    tensors = {X.name: gradient, FACTOR.name: factor.expand(gradient.shape[:-1])}
    return run_rows(RowCall(SCALE_ROWS, gradient.dim() - 1, gradient.dtype), tensors, out)


# Cross-entropy


def _loss_training_call(arguments: dict[str, Any]) -> OpCall:
    reduction = LossReduction(arguments["reduction"])
    early = _learning(arguments)
    must_wait = arguments["group"] or reduction is LossReduction.WITH_ENTROPY or _underflows_early(arguments)
    if must_wait or is_forward_ad():
        early = []
    elif reduction is LossReduction.NONE:  # the parameters' gradients mix rows whose factors will differ
        early = [learned for learned in early if learned is Learned.INPUT]
    return ops.linear_loss_training, dict(arguments, early=Learned.join(early))


def _save_loss(ctx: Any, inputs: dict[str, Any], results: tuple[Tensor, ...]) -> None:
    ctx.options = SavedOptions.of(inputs)
    ctx.compute = inputs["compute"]
    ctx.group = inputs["group"]
    ctx.early = _early_names(inputs, [Side.MODEL])
    learned = (inputs[each.value] for each in Learned)
    save_for_backward(ctx, results, *learned, inputs[TARGET.name], inputs[WEIGHT.name], inputs[CLASSES.name])


def _loss_gradients(ctx: Any, grad: Tensor | None, *_: Any) -> Tensors:
    totals, sums, *made, x, linear_weight, linear_bias, target, weight, classes = ctx.saved_tensors
    if grad is None:
        return {}
    options: SavedOptions = ctx.options
    factor = options.factor(grad, sums)
    counts = target != options.numbers[IGNORE_INDEX.name]
    early = _usable_early(ctx)
    late = [each for each in Learned if each.value in ctx.needed and each.value not in early]

    grads = refused_weight_gradient(ctx, grad, weight)
    for learned, gradient in zip(Learned, made, strict=True):
        if learned.value in early:
            # Where no row counts, a mean's factor is infinite, and the gradient must still be 0.
            is_used = counts if learned is Learned.INPUT else counts.any()
            grads[learned.value] = _scaled(gradient, factor.where(is_used, 0))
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


# The KL divergence

_DIVERGENCE_TENSORS = [side.named(learned.value) for side in Side for learned in Learned]


def _divergence_training_call(arguments: dict[str, Any]) -> OpCall:
    """All gradients are early, or none: once the backward pass has the logits, it makes any as cheaply."""
    learning = {side: _learning(arguments, side) for side in Side}
    mixes_rows = any(learned is not Learned.INPUT for side in Side for learned in learning[side])
    needs_factors = mixes_rows and LossReduction(arguments["reduction"]) is LossReduction.NONE
    must_wait = needs_factors or any(_underflows_early(arguments, side) for side in Side)
    if must_wait or is_forward_ad():
        learning = {side: [] for side in Side}
    early = {side.named("early"): Learned.join(learning[side]) for side in Side}
    return ops.linear_divergence_training, arguments | early


def _save_divergence(ctx: Any, inputs: dict[str, Any], results: tuple[Tensor, ...]) -> None:
    ctx.early = _early_names(inputs, Side)
    shared = (each.name for each in ops.linear_divergence.parameters)
    ctx.scalars = {name: inputs[name] for name in shared if name not in _DIVERGENCE_TENSORS}
    save_for_backward(ctx, results, *(inputs[name] for name in _DIVERGENCE_TENSORS))


def _divergence_gradients(ctx: Any, grad: Tensor | None, *_: Any) -> Tensors:
    saved = ctx.saved_tensors
    if grad is None:
        return {}
    count = len(_DIVERGENCE_TENSORS)
    if set(ctx.needed) <= set(_usable_early(ctx)):
        made = dict(zip(_DIVERGENCE_TENSORS, saved[:count], strict=True))
        return {name: _scaled(made[name], grad) for name in ctx.needed}
    inputs = dict(zip(_DIVERGENCE_TENSORS, saved[count:], strict=True))
    wanted = {
        side.named("wanted"): Learned.join(each for each in Learned if side.named(each.value) in ctx.needed)
        for side in Side
    }
    results = ops.linear_divergence_backward(**inputs, **ctx.scalars, factor=grad, **wanted)
    return {
        name: result for name, result in zip(_DIVERGENCE_TENSORS, results, strict=True) if name in ctx.needed
    }


ops.linear_loss.register_training_call(_loss_training_call)
ops.linear_loss_training.register_autograd(_save_loss, _loss_gradients)
ops.linear_divergence.register_training_call(_divergence_training_call)
ops.linear_divergence_training.register_autograd(_save_divergence, _divergence_gradients)
