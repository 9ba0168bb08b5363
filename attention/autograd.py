"""The gradients of the custom ops. Importing this registers them."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from attention import ops
from attention.problem import TENSORS, Problem
from fused_softmax.runtime.dispatch import refuse


def _save_attention(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output, *inputs[:TENSORS], *inputs[-1])
    ctx.scalars = inputs[TENSORS:-1]
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)


def _attention_gradients(ctx: Any, dout: Tensor | None, dlse: Tensor | None, *_: Any) -> tuple[Any, ...]:
    out, lse, shift, normaliser, *tensors = ctx.saved_tensors
    problem = Problem._make((*tensors[:TENSORS], *ctx.scalars, tensors[TENSORS:]))
    mask_needs, sink_needs = ctx.needs_input_grad[3:5]
    dout = torch.zeros_like(out) if dout is None else dout
    record = "dmask" if mask_needs else ""
    dq, dk, dv, recorded, delta = ops.attention_backward(
        dout, dlse, record, out, lse, shift, normaliser, *problem
    )

    dmask = dsink = None
    if mask_needs and problem.attn_mask is not None:
        dmask = recorded.to(problem.attn_mask.dtype)
    if sink_needs and problem.sink is not None:  # it is a key whose value is 0
        dsink = -(_weights(problem.sink[:, None], lse) * delta).sum((0, 2))
    # The dispatcher wants a list for a list of tensors, and a plain autograd function None.
    dcaptured = [None] * len(problem.captured) if isinstance(ctx.needs_input_grad[-1], list | tuple) else None
    return dq, dk, dv, dmask, dsink, *[None] * (len(problem) - 6), dcaptured


def _no_second_derivative(ctx: Any, *grads: Tensor) -> NoReturn:
    raise NotImplementedError(
        "attention has no second derivative: use PyTorch's math back end where one is needed"
    )


def _save_merge(ctx: Any, inputs: tuple[Tensor, Tensor], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs, *output)


def _merge_gradients(ctx: Any, dout: Tensor, dlse: Tensor) -> tuple[Tensor, Tensor]:
    outs, lses, out, lse = ctx.saved_tensors
    weights = _weights(lses, lse)
    weights = weights / weights.sum(0).clamp_min(0.5)  # undoes the rounding of a large lse; empty rows stay 0
    pull = ((outs.float() - out.float()) * dout).sum(-1).transpose(2, 3) + dlse
    douts = (weights.transpose(2, 3)[..., None] * dout).to(outs.dtype)
    return douts, torch.where(weights == 0, 0, weights * pull)


def _weights(scores: Tensor, lse: Tensor) -> Tensor:
    return (scores - lse.masked_fill(lse == -torch.inf, torch.inf)).exp()


ops.attention.register_autograd(_save_attention, _attention_gradients)
torch.library.register_autograd(ops.attention_backward, _no_second_derivative)
torch.library.register_autograd(ops.merge, _merge_gradients, setup_context=_save_merge)


def without_gradient(results: Sequence[Tensor], inputs: Sequence[Any], message: str) -> Sequence[Tensor]:
    """For `results` computed under no_grad: makes the gradient of `inputs` an error, not a zero."""
    needing = [x for x in inputs if x is not None and x.requires_grad]
    if not needing or not torch.is_grad_enabled():
        return results
    anchor = sum(x[None][:0].sum().float() for x in needing)
    return [_Refusal.apply(result, anchor, message) for result in results]


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, anchor: Tensor, message: str) -> Tensor:
        ctx.message = message
        return result.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        return None, refuse(grad, ctx.message), None
