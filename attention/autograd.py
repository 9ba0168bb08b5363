"""The gradients of the custom ops. Importing this registers them. higher_order.py goes on from here."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attention import ops
from attention.calls import Record, learned_of
from attention.options import ATTN_MASK, CAPTURED, SINK, TOKEN_SINK
from attention.problem import (
    OPTIONAL_TENSORS,
    OPTIONS,
    learnable_name,
    learnable_tensors,
    problem_of,
    shift_scale,
    with_bias,
)
from fused_softmax.checks import has_tangent
from fused_softmax.runtime.pytorch.op import OpCall
from fused_softmax.runtime.pytorch.refusal import refused
from fused_softmax.runtime.spec import Tensors
from fused_softmax.torch_internals import is_differentiated

_TENSORS = ["q", "k", "v", *(tensor.name for tensor in OPTIONAL_TENSORS)]
_SCALARS = ["deterministic", *(x.name for x in OPTIONS if x not in OPTIONAL_TENSORS and x is not CAPTURED)]
_DESCRIPTORS = {tensor.name: tensor for tensor in OPTIONAL_TENSORS}


class Saved(NamedTuple):
    """A call of one of the attention ops, in its backward pass."""

    arguments: dict[str, Any]  # those that the forward op has too
    own: dict[str, Any]  # what else it has saved

    @property
    def results(self) -> ops.Results:
        return ops.Results._make(self.own[name] for name in ops.Results._fields)

    @property
    def learned(self) -> tuple[int, ...]:
        return learned_of(self.own["learned"], len(self.arguments["captured"]))


def remember(
    ctx: Any, inputs: Mapping[str, Any], own: Mapping[str, Tensor | None], scalars: Sequence[str] = ()
) -> None:
    """Saves the forward op's arguments among `inputs`, an op's `own` tensors, and its further `scalars`."""
    ctx.save_for_backward(*own.values(), *[inputs[name] for name in _TENSORS], *inputs["captured"])
    ctx.scalars = {name: inputs[name] for name in _SCALARS}
    ctx.own_names = tuple(own)
    ctx.own_scalars = {name: inputs[name] for name in scalars}
    ctx.set_materialize_grads(False)


def recall(ctx: Any) -> Saved:
    """Returns the call that `remember` has saved."""
    tensors = iter(ctx.saved_tensors)
    own = dict(zip(ctx.own_names, tensors, strict=False), **ctx.own_scalars)
    arguments = dict(zip(_TENSORS, tensors, strict=False), **ctx.scalars)
    arguments["captured"] = list(tensors)
    return Saved(arguments, own)


def _training_call(arguments: dict[str, Any]) -> OpCall:
    """Returns the call that replaces one of `ops.attend` where a derivative is needed."""
    arguments = {name: value for name, value in arguments.items() if name != "num_splits"}
    attn_mask = arguments["attn_mask"]
    key_mask = arguments["key_mask"]
    if key_mask is not None and (key_mask.requires_grad or has_tangent(key_mask)):
        # The kernels have only attn_mask's derivatives.
        arguments["attn_mask"] = key_mask if attn_mask is None else with_bias(attn_mask, key_mask)
        arguments["key_mask"] = None
    return ops.attention, arguments


def _save_attention(ctx: Any, inputs: dict[str, Any], output: tuple[Tensor, ...]) -> None:
    remember(ctx, inputs, ops.Results(*output[: len(ops.Results._fields)])._asdict())
    ctx.mark_non_differentiable(*output[2:])


def _attention_gradients(ctx: Any, dout: Tensor | None, dlse: Tensor | None, *_: Any) -> Tensors:
    saved = recall(ctx)
    grads = first_gradients(saved.arguments, saved.results, dout, dlse, ctx.needed)
    return with_refusals(saved.arguments, grads, ctx.needed)


def first_gradients(
    arguments: Mapping[str, Any],
    results: ops.Results,
    dout: Tensor | None,
    dlse: Tensor | None,
    needed: Collection[str],
    backward: Callable[..., tuple[Tensor, ...]] = ops.attention_backward,
) -> Tensors:
    """Runs the `backward` op. Returns the gradients of q, k and v, and of the other `needed` inputs."""
    if dout is None:
        dout = torch.zeros_like(results.out)
    learned = learned_among(arguments, needed)
    record = Record.DMASK if ATTN_MASK.name in needed else None
    backward_arguments = ops.backward_arguments(
        arguments, results, dout, dlse, record=record, learned=learned
    )
    computed = ops.Gradients(*backward(**backward_arguments))

    grads = {"q": computed.dq, "k": computed.dk, "v": computed.dv}
    grads |= by_name(arguments, learned, computed.dcaptured)
    if record is not None:
        grads[ATTN_MASK.name] = computed.recorded.to(arguments[ATTN_MASK.name].dtype)
    if SINK.name in needed or TOKEN_SINK.name in needed:  # a sink is a key whose value is 0
        grads |= sink_gradients(-sink_weights(arguments, results) * computed.delta)
    return grads


def with_refusals(arguments: Mapping[str, Any], grads: Tensors, needed: Collection[str]) -> Tensors:
    """Adds a refusal for each optional tensor that is `needed` and has no gradient. None would mean zero."""
    missing = [name for name in needed if name in _DESCRIPTORS and name not in grads]
    for name in missing:
        message = f"{_DESCRIPTORS[name].argument} gets no gradient: detach it"
        grads[name] = refused(arguments["q"], arguments[name].shape, message)
    return grads


def learned_among(arguments: Mapping[str, Any], names: Collection[str]) -> list[int]:
    """Returns the numbers of the learnable tensors that have one of these names."""
    if arguments["alibi_slopes"] is None and not arguments["captured"]:
        return []  # at once, since a small backward pass is nearly all Python
    learnable = learnable_tensors(problem_of(arguments).score)
    return [number for number in learnable if learnable_name(number) in names]


def by_name(arguments: Mapping[str, Any], learned: Collection[int], flat: Tensor | None) -> Tensors:
    """Cuts a vector like `dcaptured` into the `learned` tensors' parts."""
    if flat is None or not learned:
        return {}
    learnable = learnable_tensors(problem_of(arguments).score)
    parts = {}
    start = 0
    for number in learned:
        x = learnable[number]
        parts[learnable_name(number)] = flat[start : start + x.numel()].view(x.shape).to(x.dtype)
        start = start + x.numel()
    return parts


def sink_gradients(per_query: Tensor) -> Tensors:
    """Returns the gradients of both kinds of sink, from each query's."""
    return {SINK.name: per_query.sum((0, 2)).float(), TOKEN_SINK.name: per_query.float()}


def sink_weights(arguments: Mapping[str, Any], results: ops.Results) -> Tensor:
    """Returns each sink's softmax weight, (batch, heads, queries).

    Its value comes from the saved max and sum, which are exact, and its derivatives from the LSE. Where no
    kernel ran, the normaliser is 0. There are no keys then, so the LSE gives the value exactly.
    """
    sink = arguments[TOKEN_SINK.name] if arguments[SINK.name] is None else arguments[SINK.name][:, None]
    scale = shift_scale(problem_of(arguments))
    # The divisor is a tensor, because CUDA would multiply by a number's reciprocal, which the kernel did not.
    difference = sink / sink.new_full((), scale) - results.shift
    weights = (difference.double() * scale).clamp_max(0).exp() * results.normaliser
    weights = torch.where(results.normaliser == 0, _weights(sink, results.lse), weights).detach()
    if not is_differentiated():
        return weights
    log_weights = torch.where(weights == 0, 0, sink - results.lse)
    return weights * (log_weights - log_weights.detach()).exp()


def _expected_backward_call(inputs: dict[str, Any], output: tuple[Tensor, ...]) -> OpCall:
    """Returns the call that `_attention_gradients` will make, if only `out` gets a gradient."""
    results = ops.Results(*output[: len(ops.Results._fields)])
    attn_mask = inputs[ATTN_MASK.name]
    record = Record.DMASK if attn_mask is not None and attn_mask.requires_grad else None
    learned = [number for number, x in learnable_tensors(problem_of(inputs).score).items() if x.requires_grad]
    arguments = ops.backward_arguments(inputs, results, results.out, record=record, learned=learned)
    return ops.attention_backward, arguments


def _save_merge(ctx: Any, inputs: Tensors, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs["outs"], inputs["lses"], *output)


def _merge_gradients(ctx: Any, dout: Tensor, dlse: Tensor) -> Tensors:
    outs, lses, out, lse = ctx.saved_tensors
    weights = _part_weights(lses, lse)
    dweights = ((outs.float() - out.float()) * dout).sum(-1).transpose(2, 3) + dlse
    douts = (weights.transpose(2, 3)[..., None] * dout).to(outs.dtype)
    return {"outs": douts, "lses": torch.where(weights == 0, 0, weights * dweights)}


def _merge_tangents(inputs: Tensors, tangents: Tensors) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    outs, lses = inputs["outs"], inputs["lses"]
    out, lse = ops.merge(**inputs)
    weights = _part_weights(lses, lse)
    weighted = torch.where(weights == 0, 0, weights * tangents.get("lses", 0))
    terms = weighted.transpose(2, 3)[..., None] * (outs.float() - out.float())
    if "outs" in tangents:
        terms = terms + weights.transpose(2, 3)[..., None] * tangents["outs"]
    is_ignored = (weights == 0).transpose(2, 3)[..., None]  # such a part may hold NaN
    return (out, lse), (terms.masked_fill(is_ignored, 0).sum(0), weighted.sum(0))


def _part_weights(lses: Tensor, lse: Tensor) -> Tensor:
    weights = _weights(lses, lse)
    return weights / weights.sum(0).clamp_min(0.5)  # undoes the rounding of a large lse; empty rows stay 0


def _weights(scores: Tensor, lse: Tensor) -> Tensor:
    """Returns the softmax weights of `scores`, which are 0 in a row that is empty."""
    return (scores - lse.masked_fill(lse == -torch.inf, torch.inf)).exp()


ops.attend.register_training_call(_training_call)
ops.attention.register_autograd(_save_attention, _attention_gradients, _expected_backward_call)
ops.attention_with_max_score.register_autograd(_save_attention, _attention_gradients, _expected_backward_call)
ops.merge.register_autograd(_save_merge, _merge_gradients)
ops.merge.register_tangents(_merge_tangents)
ops.select_keys.register_tangents(lambda arguments, _: ((ops.select_keys(**arguments),), (None,)))
