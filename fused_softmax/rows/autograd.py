"""The gradients of the custom ops. Importing this registers them.

Under `create_graph`, formulas of differentiable steps stand in for the fused backward kernels.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from fused_softmax.rows import ops
from fused_softmax.runtime.dispatch import refuse


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _per_row(x: Tensor, op: str, dim: int) -> Tensor:
    return ops.reduce(x, op, dim, True, 0.0, x.dtype)


def _save_softmax(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ctx.dim, _, log, ctx.scale, mask, bias, causal = inputs
    masked = causal or mask is not None or bias is not None
    ctx.op = "softmax" if not log else "masked_log_softmax" if masked else "log_softmax"
    ctx.dtype, ctx.bias = x.dtype, None if bias is None else (bias.shape, bias.dtype)
    ctx.save_for_backward(output)


def _softmax_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (result,) = ctx.saved_tensors
    needs = ctx.needs_input_grad  # it ends at the last argument that is not a default

    def of_scores(dtype: torch.dtype, scale: float) -> Tensor:
        if not torch.is_grad_enabled():
            return ops.softmax_backward(grad, result, ctx.dim, dtype, ctx.op, scale)
        y, dy = _wide(result), _wide(grad)
        if ctx.op == "softmax":
            return (y * (dy - _per_row(dy * y, "sum", ctx.dim)) * scale).to(dtype)
        scores = dy - y.exp() * _per_row(dy, "sum", ctx.dim)
        if ctx.op == "masked_log_softmax":
            scores = scores.masked_fill(y == -torch.inf, 0)
        return (scores * scale).to(dtype)

    dx, dbias = of_scores(ctx.dtype, ctx.scale) if needs[0] else None, None
    if any(needs[1:]):
        shape, dtype = ctx.bias
        reusable = dx is not None and ctx.scale == 1 and dtype == dx.dtype
        dbias = (dx if dx is not None and reusable else of_scores(dtype, 1.0)).sum_to_size(shape)
    return (dx, None, None, None, None, None, dbias, None)[: len(needs)]


def _save_reduction(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ctx.op, ctx.dim, keepdim, ctx.correction, _ = inputs
    ctx.shape, ctx.dtype, ctx.squeezed = x.shape, x.dtype, not keepdim and x.dim() > 0
    if ctx.op not in ("sum", "mean", "prod"):
        ctx.save_for_backward(x)


def _reduction_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grad = grad.unsqueeze(ctx.dim) if ctx.squeezed else grad
    return _reduction_gradient(ctx, grad).to(ctx.dtype).expand(ctx.shape), None, None, None, None, None


def _reduction_gradient(ctx: Any, grad: Tensor) -> Tensor:
    op, dim, count = ctx.op, ctx.dim, ctx.shape[ctx.dim] if ctx.shape else 1
    if op == "prod":
        return refuse(grad, "reduce(x, 'prod') has no gradient: use torch.prod where x needs one")
    if op in ("sum", "mean"):
        return grad if op == "sum" else grad / count
    (x,) = ctx.saved_tensors
    if op == "logsumexp":
        if torch.is_grad_enabled():
            return grad * ops.softmax(x, dim, grad.dtype, False, 1.0, None, None, False)
        return ops.logsumexp_backward(grad, x, dim)
    if op in ("max", "min"):  # ties share it evenly, as in torch.amax
        tied = _wide(x == _per_row(x.detach(), op, dim))
        return grad / _per_row(tied, "sum", dim) * tied
    x, grad = _wide(x), _wide(grad)
    direction = x if op == "norm2" else (x - _per_row(x, "mean", dim)) / max(count - ctx.correction, 0)
    if op == "var":
        return 2 * grad * direction
    length = ops.reduce(x, op, dim, True, ctx.correction, x.dtype)
    return torch.where(length == 0, 0, grad / length.masked_fill(length == 0, 1)) * direction


def _save_scan(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ctx.op, ctx.dim, _ = inputs
    ctx.dtype = x.dtype


def _scan_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if ctx.op == "sum":
        return ops.scan(grad.flip(ctx.dim), "sum", ctx.dim, ctx.dtype).flip(ctx.dim), None, None, None
    refusal = refuse(grad, "scan(x, 'prod') has no gradient: use torch.cumprod where x needs one")
    return refusal.to(ctx.dtype).expand(grad.shape), None, None, None


def _save_loss(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output[1:], *inputs[:3])
    ctx.options, ctx.is_mean = inputs[3:5], inputs[5] == "mean"
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _loss_gradients(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    totals, sums, *inputs = ctx.saved_tensors
    if grad is None:
        return (None,) * 7
    factor = grad.to(sums.dtype) / sums[1] if ctx.is_mean else grad
    return ops.cross_entropy_backward(factor, totals, *inputs, *ctx.options), *[None] * 6


def _no_second_derivative(ctx: Any, grad: Tensor) -> NoReturn:
    raise NotImplementedError(
        "cross_entropy has no second derivative: use nll_loss of log_softmax where one is needed"
    )


ops.softmax.register_autograd(_save_softmax, _softmax_gradients)
ops.reduce.register_autograd(_save_reduction, _reduction_gradients)
ops.scan.register_autograd(_save_scan, _scan_gradients)
ops.cross_entropy.register_autograd(_save_loss, _loss_gradients)
torch.library.register_autograd(ops.cross_entropy_backward.overload, _no_second_derivative)
