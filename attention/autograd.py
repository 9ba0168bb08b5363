"""The gradients of the custom ops. Importing this registers them."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from attention import ops
from attention.calls import Record
from attention.options import ATTN_MASK, CAPTURED, SINK, TOKEN_SINK
from attention.problem import OPTIONAL_TENSORS, OPTIONS, captured_name, problem_of, shift_scale, with_bias
from fused_softmax.runtime.pytorch.op import OpCall
from fused_softmax.runtime.pytorch.refusal import refused
from fused_softmax.runtime.spec import Tensors

_TENSORS = ["q", "k", "v", *(tensor.name for tensor in OPTIONAL_TENSORS)]
_SCALARS = ["deterministic", *(x.name for x in OPTIONS if x not in OPTIONAL_TENSORS and x is not CAPTURED)]
_DESCRIPTORS = {tensor.name: tensor for tensor in OPTIONAL_TENSORS}


def _training_call(arguments: dict[str, Any]) -> OpCall:
    """Returns the call that replaces one of `ops.attend` where a gradient is needed."""
    arguments = {name: value for name, value in arguments.items() if name != "num_splits"}
    attn_mask = arguments["attn_mask"]
    key_mask = arguments["key_mask"]
    if key_mask is not None and key_mask.requires_grad:  # the kernels record only attn_mask's gradient
        arguments["attn_mask"] = key_mask if attn_mask is None else with_bias(attn_mask, key_mask)
        arguments["key_mask"] = None
    return ops.attention, arguments


def _save_attention(ctx: Any, inputs: dict[str, Any], output: tuple[Tensor, ...]) -> None:
    results = output[: len(ops.Results._fields)]
    ctx.save_for_backward(*results, *[inputs[name] for name in _TENSORS], *inputs["captured"])
    ctx.scalars = {name: inputs[name] for name in _SCALARS}
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)


def _saved_call(ctx: Any) -> tuple[dict[str, Any], ops.Results]:
    """Returns the forward op's arguments and its results."""
    out, lse, shift, normaliser, *tensors = ctx.saved_tensors
    arguments = dict(zip(_TENSORS, tensors, strict=False), captured=tensors[len(_TENSORS) :], **ctx.scalars)
    return arguments, ops.Results(out, lse, shift, normaliser)


def _attention_gradients(ctx: Any, dout: Tensor | None, dlse: Tensor | None, *_: Any) -> Tensors:
    arguments, results = _saved_call(ctx)
    if dout is None:
        dout = torch.zeros_like(results.out)
    return input_gradients(ops.attention_backward, ctx.needed, arguments, results, dout, dlse)


def input_gradients(
    backward: Callable[..., tuple[Tensor, ...]],
    needed: Collection[str],
    arguments: dict[str, Any],
    results: ops.Results,
    dout: Tensor,
    dlse: Tensor | None = None,
) -> Tensors:
    """Returns the `needed` gradients of a forward call. `backward` is called like `attention_backward`."""
    captured = arguments["captured"]
    learned = [index for index in range(len(captured)) if captured_name(index) in needed]
    record = Record.DMASK if ATTN_MASK.name in needed else None
    backward_arguments = ops.backward_arguments(
        arguments, results, dout, dlse, record=record, learned=learned
    )
    computed = ops.Gradients(*backward(**backward_arguments))

    grads = {"q": computed.dq, "k": computed.dk, "v": computed.dv}
    start = 0
    for index in learned:
        x = captured[index]
        grads[captured_name(index)] = computed.dcaptured[start : start + x.numel()].view(x.shape).to(x.dtype)
        start = start + x.numel()
    if record is not None:
        grads[ATTN_MASK.name] = computed.recorded.to(arguments[ATTN_MASK.name].dtype)
    if SINK.name in needed:
        per_query = _sink_gradients(arguments[SINK.name][:, None], arguments, results, computed.delta)
        grads[SINK.name] = per_query.sum((0, 2)).float()
    if TOKEN_SINK.name in needed:
        per_query = _sink_gradients(arguments[TOKEN_SINK.name], arguments, results, computed.delta)
        grads[TOKEN_SINK.name] = per_query.float()
    for name in needed:
        if name not in grads:  # autograd would take a missing gradient for zero
            grads[name] = refused(dout, arguments[name].shape, _DESCRIPTORS[name].gradient_error)
    return grads


def _sink_gradients(sink: Tensor, arguments: dict[str, Any], results: ops.Results, delta: Tensor) -> Tensor:
    """Returns each query's gradient of its sink, which is a key whose value is 0."""
    return -_sink_weights(sink, results, shift_scale(problem_of(arguments))) * delta


def _sink_weights(sink: Tensor, results: ops.Results, scale: float) -> Tensor:
    """Returns each sink's softmax weight, (batch, heads, queries), from the saved max and sum.

    Where no kernel ran, the normaliser is 0. There are no keys then, so the LSE gives the weight exactly.
    """
    # The divisor is a tensor, because CUDA would multiply by a number's reciprocal, which the kernel did not.
    difference = sink / sink.new_full((), scale) - results.shift
    weights = (difference.double() * scale).clamp_max(0).exp() * results.normaliser
    return torch.where(results.normaliser == 0, _weights(sink, results.lse), weights)


def _expected_backward_call(inputs: dict[str, Any], output: tuple[Tensor, ...]) -> OpCall:
    """Returns the call that `_attention_gradients` will make, if only `out` gets a gradient."""
    results = ops.Results(*output[: len(ops.Results._fields)])
    attn_mask = inputs[ATTN_MASK.name]
    record = Record.DMASK if attn_mask is not None and attn_mask.requires_grad else None
    learned = [index for index, x in enumerate(inputs["captured"]) if x.requires_grad]
    arguments = ops.backward_arguments(inputs, results, results.out, record=record, learned=learned)
    return ops.attention_backward, arguments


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
    """Returns the softmax weights of `scores`, which are 0 in a row that is empty."""
    return (scores - lse.masked_fill(lse == -torch.inf, torch.inf)).exp()


ops.attend.register_training_call(_training_call)
ops.attention.register_autograd(_save_attention, _attention_gradients, _expected_backward_call)
ops.attention_with_max_score.register_autograd(_save_attention, _attention_gradients, _expected_backward_call)
ops.merge.register_autograd(_save_merge, _merge_gradients)
