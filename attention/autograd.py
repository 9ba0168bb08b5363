"""The gradients of the custom ops. Importing this registers them."""

from typing import Any

import torch
from torch import Tensor

from attention import ops
from attention.options import ALIBI_SLOPES, CAPTURED
from attention.problem import OPTIONAL_TENSORS, OPTIONS, problem_of, shift_scale, with_bias
from fused_softmax.runtime.pytorch.op import OpCall, refused
from fused_softmax.runtime.spec import Tensors

_TENSORS = ["q", "k", "v", *(option.name for option in OPTIONAL_TENSORS)]
_SAVED = (*ops.RESULTS, *_TENSORS)
_SCALARS = ["deterministic", *(x.name for x in OPTIONS if x not in OPTIONAL_TENSORS and x is not CAPTURED)]


def _training_call(arguments: dict[str, Any]) -> OpCall:
    arguments = {name: value for name, value in arguments.items() if name != "num_splits"}
    mask, padding = arguments["attn_mask"], arguments["key_mask"]
    if padding is not None and padding.requires_grad:  # only attn_mask gets a gradient
        arguments |= {"attn_mask": padding if mask is None else with_bias(mask, padding), "key_mask": None}
    return ops.attention, arguments


def _save_attention(ctx: Any, inputs: dict[str, Any], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output, *[inputs[name] for name in _TENSORS], *inputs["captured"])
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
    captured = {f"captured{number}": x for number, x in enumerate(saved["captured"])}
    learned = "".join(str(int(name in ctx.needed)) for name in captured)
    dq, dk, dv, dmask, delta, dcaptured = ops.attention_backward(
        **saved, **ctx.scalars, dout=dout, dlse=dlse, record=record, learned=learned, has_all_keys=True
    )
    grads, first = {"q": dq, "k": dk, "v": dv}, 0
    for name, x in captured.items():
        if name in ctx.needed:
            grads[name] = dcaptured[first : first + x.numel()].view(x.shape).to(x.dtype)
            first = first + x.numel()
    if "alibi_slopes" in ctx.needed:
        grads["alibi_slopes"] = refused(dout, saved["alibi_slopes"].shape, ALIBI_SLOPES.gradient_error)
    if record:
        grads["attn_mask"] = dmask.to(saved["attn_mask"].dtype)
    if "sink" in ctx.needed:  # it is a key whose value is 0
        weights = _sink_weights(saved, shift_scale(problem_of(saved | ctx.scalars)))
        grads["sink"] = -(weights * delta).sum((0, 2)).float()
    return grads


def _sink_weights(saved: Tensors, scale: float) -> Tensor:
    """As the kernel found them. Where none ran, there are no keys, and the LSE is exact."""
    sink, normaliser = saved["sink"][:, None], saved["normaliser"]
    difference = sink / sink.new_full((), scale) - saved["shift"]  # by a number, CUDA takes the reciprocal
    weights = (difference.double() * scale).clamp_max(0).exp() * normaliser
    return torch.where(normaliser == 0, _weights(sink, saved["lse"]), weights)


def _attention_backward_call(inputs: dict[str, Any], output: tuple[Tensor, ...]) -> OpCall:
    mask = inputs["attn_mask"]
    record = "dmask" * (mask is not None and mask.requires_grad)
    learned = "".join(str(int(x.requires_grad)) for x in inputs["captured"])
    more = dict(dout=output[0], dlse=None, record=record, learned=learned, has_all_keys=True)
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


ops.attend.register_training_call(_training_call)
ops.attention.register_autograd(_save_attention, _attention_gradients, _attention_backward_call)
ops.merge.register_autograd(_save_merge, _merge_gradients)
