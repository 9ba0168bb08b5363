"""The gradients of the softmaxes, reductions and scans. Importing this registers them.

Under `create_graph`, formulas of differentiable steps stand in for the fused backward kernels.
"""

from typing import Any

import torch
from torch import Tensor

from fused_softmax.rows import ops
from fused_softmax.runtime.pytorch.op import OpCall, refused
from fused_softmax.runtime.spec import Tensors


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _per_row(x: Tensor, op: str, dim: int, correction: float = 1) -> Tensor:
    return ops.reduce(x=x, op=op, dim=dim, dtype=x.dtype, keepdim=True, correction=correction)


def _softmax_kind(inputs: dict[str, Any]) -> str:
    masked = inputs["causal"] or inputs["mask"] is not None or inputs["bias"] is not None
    return "masked_log_softmax" if masked and inputs["op"] == "log_softmax" else inputs["op"]


def _softmax_backward_call(inputs: dict[str, Any], output: Tensor) -> OpCall:
    op, dtype = f"{_softmax_kind(inputs)}_backward", inputs["x"].dtype
    return ops.softmax_backward, inputs | dict(x=output, grad=output, op=op, dtype=dtype)


def _save_softmax(ctx: Any, inputs: dict[str, Any], output: Tensor) -> None:
    ctx.op, bias = _softmax_kind(inputs), inputs["bias"]
    ctx.dim, ctx.scale, ctx.dtype = inputs["dim"], inputs["scale"], inputs["x"].dtype
    ctx.bias = None if bias is None else (bias.shape, bias.dtype)
    ctx.save_for_backward(output)


def _softmax_gradients(ctx: Any, grad: Tensor) -> Tensors:
    (result,), op, dim = ctx.saved_tensors, ctx.op, ctx.dim

    def of_scores(dtype: torch.dtype, scale: float) -> Tensor:
        if not torch.is_grad_enabled():
            return ops.softmax_backward(
                x=result, op=f"{op}_backward", dim=dim, dtype=dtype, grad=grad, scale=scale
            )
        y, dy = _wide(result), _wide(grad)
        if op == "softmax":
            return (y * (dy - _per_row(dy * y, "sum", dim)) * scale).to(dtype)
        scores = dy - y.exp() * _per_row(dy, "sum", dim)
        if op == "masked_log_softmax":
            scores = scores.masked_fill(y == -torch.inf, 0)
        return (scores * scale).to(dtype)

    grads = {"x": of_scores(ctx.dtype, ctx.scale)} if "x" in ctx.needed else {}
    if "bias" in ctx.needed:
        shape, dtype = ctx.bias
        reusable = "x" in grads and ctx.scale == 1 and dtype == ctx.dtype
        grads["bias"] = (grads["x"] if reusable else of_scores(dtype, 1.0)).sum_to_size(shape)
    return grads


def _save_reduction(ctx: Any, inputs: dict[str, Any], output: Tensor) -> None:
    x, ctx.op, ctx.dim, ctx.correction = (inputs[name] for name in ("x", "op", "dim", "correction"))
    ctx.shape, ctx.dtype, ctx.squeezed = x.shape, x.dtype, not inputs["keepdim"] and x.dim() > 0
    if ctx.op not in ("sum", "mean", "prod"):
        ctx.save_for_backward(x)


def _reduction_gradients(ctx: Any, grad: Tensor) -> Tensors:
    grad = grad.unsqueeze(ctx.dim) if ctx.squeezed else grad
    return {"x": _reduction_gradient(ctx, grad).to(ctx.dtype).expand(ctx.shape)}


def _reduction_gradient(ctx: Any, grad: Tensor) -> Tensor:
    op, dim, count = ctx.op, ctx.dim, ctx.shape[ctx.dim] if ctx.shape else 1
    if op == "prod":
        return refused(grad, (), "reduce(x, 'prod') has no gradient: use torch.prod where x needs one")
    if op in ("sum", "mean"):
        return grad if op == "sum" else grad / count
    (x,) = ctx.saved_tensors
    if op == "logsumexp":
        softmax = dict(x=x, op="softmax", dim=dim)
        if torch.is_grad_enabled():
            return grad * ops.softmax(
                **softmax, dtype=grad.dtype, mask=None, bias=None, scale=1.0, causal=False
            )
        return ops.logsumexp_backward(**softmax, dtype=x.dtype, factor=grad)
    if op in ("max", "min"):  # ties share it evenly, as in torch.amax
        tied = _wide(x == _per_row(x.detach(), op, dim))
        return grad / _per_row(tied, "sum", dim) * tied
    x, grad = _wide(x), _wide(grad)
    direction = x if op == "norm2" else (x - _per_row(x, "mean", dim)) / max(count - ctx.correction, 0)
    if op == "var":
        return 2 * grad * direction
    length = _per_row(x, op, dim, ctx.correction)
    return torch.where(length == 0, 0, grad / length.masked_fill(length == 0, 1)) * direction


def _save_scan(ctx: Any, inputs: dict[str, Any], output: Tensor) -> None:
    ctx.op, ctx.dim, ctx.dtype = inputs["op"], inputs["dim"], inputs["x"].dtype


def _scan_gradients(ctx: Any, grad: Tensor) -> Tensors:
    if ctx.op == "cumsum":
        return {"x": ops.scan(x=grad.flip(ctx.dim), op="cumsum", dim=ctx.dim, dtype=ctx.dtype).flip(ctx.dim)}
    return {"x": refused(grad, grad.shape, "scan(x, 'prod') has no gradient: use torch.cumprod for one")}


ops.softmax.register_autograd(_save_softmax, _softmax_gradients, _softmax_backward_call)
ops.reduce.register_autograd(_save_reduction, _reduction_gradients)
ops.scan.register_autograd(_save_scan, _scan_gradients)
