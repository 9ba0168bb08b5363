"""The gradients of the losses' custom ops. Importing this registers them."""

from typing import Any

import torch
from torch import Tensor

from fused_softmax.rows import ops
from fused_softmax.rows.plan.linear import LEARNED, block_rows
from fused_softmax.rows.plan.losses import kernel_of
from fused_softmax.runtime.pytorch.dispatch import is_kernel_readable
from fused_softmax.runtime.pytorch.op import OpCall, refused
from fused_softmax.runtime.spec import Tensors
from fused_softmax.torch_internals import is_intercepted, is_last_backward

WEIGHT_HAS_NO_GRADIENT = "weight requires a gradient, which cross_entropy does not have: pass weight.detach()"

_OPTIONS = ("ignore_index", "smoothing", "scale", "softcap")
_SCALED_ROWS = 1024  # at a time, because PyTorch widens a half-precision operand in a copy


def _save_totals(ctx: Any, inputs: dict[str, Any], output: tuple[Tensor, ...], *names: str) -> None:
    """Saves every result but the first, and the inputs in `names`."""
    ctx.save_for_backward(*output[1:], *(inputs[name] for name in names))
    ctx.options = {name: value for name, value in inputs.items() if not isinstance(value, Tensor | None)}
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _chosen(options: dict[str, Any], *more: str) -> dict[str, Any]:
    return {name: options[name] for name in (*_OPTIONS, *more)}


def _factor(ctx: Any, grad: Tensor, sums: Tensor) -> Tensor:
    """The gradient of each row's loss."""
    return grad.to(sums.dtype) / sums[1] if ctx.options["reduction"] == "mean" else grad


def _of_class_weights(ctx: Any, grad: Tensor, weight: Tensor) -> Tensors:
    return {"weight": refused(grad, weight.shape, WEIGHT_HAS_NO_GRADIENT)} if "weight" in ctx.needed else {}


def _save_loss(ctx: Any, inputs: dict[str, Any], output: tuple[Tensor, ...]) -> None:
    _save_totals(ctx, inputs, output, "x", "target", "weight", "classes")


def _loss_backward_call(inputs: dict[str, Any], output: tuple[Tensor, ...]) -> OpCall:
    loss, totals, sums = output
    factor, op = sums.new_empty(()) if inputs["reduction"] == "mean" else loss, kernel_of(inputs["reduction"])
    more = dict(op=f"{op}_backward", dtype=inputs["x"].dtype, factor=factor, totals=totals)
    return ops.cross_entropy_backward, inputs | more


def _loss_gradients(ctx: Any, grad: Tensor | None, *_: Any) -> Tensors:
    totals, sums, x, target, weight, classes = ctx.saved_tensors
    if grad is None:
        return {}
    tensors = dict(x=x, target=target, weight=weight, classes=classes, totals=totals)
    op, options = f"{kernel_of(ctx.options['reduction'])}_backward", _chosen(ctx.options, "dim")
    of_x = ops.cross_entropy_backward(
        op=op, dtype=x.dtype, factor=_factor(ctx, grad, sums), **tensors, **options
    )
    return {"x": of_x} | _of_class_weights(ctx, grad, weight)


def _save_divergence(ctx: Any, inputs: dict[str, Any], output: tuple[Tensor, ...]) -> None:
    _save_totals(ctx, inputs, output, "x", "teacher")


def _divergence_gradients(ctx: Any, grad: Tensor | None, _: Any) -> Tensors:
    totals, x, teacher = ctx.saved_tensors
    kernels = {"x": ("kl_divergence_backward", x.dtype), "teacher": ("kl_teacher_backward", teacher.dtype)}
    arguments = ctx.options | dict(x=x, teacher=teacher, factor=grad, totals=totals)
    return {
        name: ops.kl_divergence_backward(**arguments | dict(op=op, dtype=dtype))
        for name, (op, dtype) in kernels.items()
        if name in ctx.needed and grad is not None
    }


def _linear_for_training(arguments: dict[str, Any]) -> OpCall:
    """The forward pass makes each gradient that the incoming one can only scale.

    Not in float16, whose gradients underflow until they have the loss's scale.
    """
    compute, reduction = arguments["compute"], arguments["reduction"]
    early: tuple[str, ...] = LEARNED
    if arguments["group"] or reduction == "entropy" or compute == torch.float16:
        early = ()
    elif reduction == "none" or (compute.itemsize == 2 and not _is_one_block(arguments)):
        early = ("x",)
    needed = [name for name in early if arguments[name] is not None and arguments[name].requires_grad]
    return ops.linear_loss_training, arguments | {"early": " ".join(needed)}


def _is_one_block(arguments: dict[str, Any]) -> bool:
    """A tracer's symbolic sizes are not compared, or it would keep the answer."""
    weight, rows = arguments["linear_weight"], arguments["target"].numel()
    is_known = isinstance(rows, int) and isinstance(weight.shape[0], int)
    return is_known and weight.dtype == arguments["compute"] and rows <= block_rows(weight.shape[0])


def _save_linear(ctx: Any, inputs: dict[str, Any], output: tuple[Tensor, ...]) -> None:
    _save_totals(ctx, inputs, output, *LEARNED, "target", "weight", "classes")


def _linear_gradients(ctx: Any, grad: Tensor | None, *_: Any) -> Tensors:
    totals, sums, *saved, target, weight, classes = ctx.saved_tensors
    if grad is None:
        return {}
    made, inputs = (dict(zip(LEARNED, each, strict=True)) for each in (saved[:3], saved[3:]))
    factor, counts = _factor(ctx, grad, sums), target != ctx.options["ignore_index"]
    # Under create_graph, the op below is what refuses a second derivative.
    early = [name for name in ctx.options["early"].split() if not torch.is_grad_enabled()]
    grads = _of_class_weights(ctx, grad, weight)
    for name in early:  # with no row to count, a mean's factor is infinite
        own = (
            torch.where(counts[..., None], factor[..., None], 0)
            if name == "x"
            else factor.where(counts.any(), 0)
        )
        grads[name] = _scaled(made[name], own)
    if wanted := [name for name in LEARNED if name in ctx.needed and name not in early]:
        tensors = inputs | dict(target=target, weight=weight, classes=classes, factor=factor, totals=totals)
        options = _chosen(ctx.options, "compute", "reduction", "group")
        late = ops.linear_loss_backward(**tensors, **options, wanted=" ".join(wanted))
        grads |= {name: each for name, each in zip(LEARNED, late, strict=True) if name in wanted}
    return grads


def _scaled(gradient: Tensor, factor: Tensor) -> Tensor:
    """Their product, which is 0 wherever `factor` is, even if `gradient` is NaN there.

    It is made in place, unless another backward pass or a tracer may want the original.
    """
    if is_intercepted() or not (is_last_backward() and all(map(is_kernel_readable, (gradient, factor)))):
        return (gradient.masked_fill(factor == 0, 0) * factor).to(gradient.dtype)
    gradient.masked_fill_(factor == 0, 0)
    if factor.dim() == 0:
        return gradient.mul_(factor)
    rows = gradient.view(factor.numel(), gradient.shape[-1]), factor.reshape(-1, 1)
    for part, own in zip(*(each.split(_SCALED_ROWS) for each in rows), strict=True):
        part.mul_(own)
    return gradient


ops.cross_entropy.register_autograd(_save_loss, _loss_gradients, _loss_backward_call)
ops.kl_divergence.register_autograd(_save_divergence, _divergence_gradients)
ops.linear_loss.register_training_call(_linear_for_training)
ops.linear_loss_training.register_autograd(_save_linear, _linear_gradients)
