"""The gradients of the custom ops. Importing this registers them."""

from typing import Any

import torch
from torch import Tensor

from attention import ops
from attention.problem import FIELDS, TENSORS
from fused_softmax.runtime.dispatch import OpCall
from fused_softmax.runtime.spec import Tensors

_SAVED = (*ops.RESULTS, *TENSORS)
_SCALARS = [name for name in (*FIELDS, "deterministic") if name not in (*TENSORS, "captured")]


def _save_attention(ctx: Any, inputs: dict[str, Any], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output, *[inputs[name] for name in TENSORS], *inputs["captured"])
    ctx.scalars = {name: inputs[name] for name in _SCALARS}
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)


def _attention_gradients(ctx: Any, dout: Tensor | None, dlse: Tensor | None, *_: Any) -> Tensors:
    tensors = ctx.saved_tensors
    saved = dict(zip(_SAVED, tensors, strict=False), captured=tensors[len(_SAVED) :])
    dout, record = (
        torch.zeros_like(saved["out"]) if dout is None else dout,
        "dmask" * ("attn_mask" in ctx.needed),
    )
    dq, dk, dv, dmask, delta = ops.attention_backward(
        **saved, **ctx.scalars, dout=dout, dlse=dlse, record=record, has_all_keys=True
    )
    grads = {"q": dq, "k": dk, "v": dv}
    if record:
        grads["attn_mask"] = dmask.to(saved["attn_mask"].dtype)
    if "sink" in ctx.needed:  # it is a key whose value is 0
        grads["sink"] = -(_weights(saved["sink"][:, None], saved["lse"]) * delta).sum((0, 2))
    return grads


def _attention_backward_call(inputs: dict[str, Any], output: tuple[Tensor, ...]) -> OpCall:
    mask = inputs["attn_mask"]
    record = "dmask" * (mask is not None and mask.requires_grad)
    more = dict(dout=output[0], dlse=None, record=record, has_all_keys=True)
    return ops.attention_backward, inputs | dict(zip(ops.RESULTS, output, strict=True)) | more


def _save_merge(ctx: Any, inputs: Tensors, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs["outs"], inputs["lses"], *output)


def _merge_gradients(ctx: Any, dout: Tensor, dlse: Tensor) -> Tensors:
    outs, lses, out, lse = ctx.saved_tensors
    weights = _weights(lses, lse)
    weights = weights / weights.sum(0).clamp_min(0.5)  # undoes the rounding of a large lse; empty rows stay 0
    dweights = ((outs.float() - out.float()) * dout).sum(-1).transpose(2, 3) + dlse
    douts = (weights.transpose(2, 3)[..., None] * dout).to(outs.dtype)
    return {"outs": douts, "lses": torch.where(weights == 0, 0, weights * dweights)}


def _weights(scores: Tensor, lse: Tensor) -> Tensor:
    return (scores - lse.masked_fill(lse == -torch.inf, torch.inf)).exp()


ops.attention.register_autograd(_save_attention, _attention_gradients, _attention_backward_call)
ops.merge.register_autograd(_save_merge, _merge_gradients)
