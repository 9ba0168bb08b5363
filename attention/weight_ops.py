"""The custom ops for attention's weights and their statistics. They have attention's options, and no v."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from attention import ops
from attention.calls import Backward, Weighing, backward_of, weighing_of
from attention.plan import plan_statistics, plan_weights, plan_weights_backward
from fused_softmax.runtime.pytorch.op import Op
from fused_softmax.runtime.pytorch.schema import Parameter, SchemaType, parameters_of

# If q has chosen queries, masks have only their rows too, and these are their positions and those of all
# queries. Only the length of the second counts, which as a number `torch.jit.trace` would keep.
_CHOSEN = parameters_of(query_positions=SchemaType.OPTIONAL_TENSOR, all_positions=SchemaType.OPTIONAL_TENSOR)
_BACKWARD = parameters_of(
    lse=SchemaType.TENSOR,
    shift=SchemaType.TENSOR,
    normaliser=SchemaType.TENSOR,
    dweights=SchemaType.TENSOR,
    record=SchemaType.STR,
    learned=SchemaType.STR,
)


def _parameters(own: Sequence[Parameter] = ()) -> list[Parameter]:
    return [each for each in ops.attention_parameters((*_CHOSEN, *own)) if each.name != "v"]


def _as_attentions(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the backward op's arguments as those of attention's, with the weights as its output."""
    return {**arguments, "out": arguments["dweights"], "dout": arguments["dweights"], "has_all_keys": True}


def _backward_of(arguments: Mapping[str, Any]) -> tuple[Weighing, Backward]:
    return weighing_of(arguments), backward_of(_as_attentions(arguments))


def _per_token(q: Tensor, x: Tensor) -> Tensor:
    """Returns a float32 tensor with an element for each of q's heads and x's tokens."""
    return q.new_empty((x.shape[0], q.shape[2], x.shape[1]), dtype=torch.float32)


def _fake_weights(**arguments: Any) -> tuple[Tensor, ...]:
    q = arguments["q"]
    return q.new_empty(weighing_of(arguments).weights_shape), *(_per_token(q, q) for _ in range(3))


def _fake_statistics(q: Tensor, k: Tensor, **_: Any) -> tuple[Tensor, ...]:
    return *(_per_token(q, q) for _ in range(3)), _per_token(q, k)


def _fake_backward(**arguments: Any) -> tuple[Tensor, ...]:
    gradients = ops.Gradients(*ops.fake_backward(**_as_attentions(arguments)))
    return tuple(gradients._replace(dv=gradients.dq.new_empty(0)))


# Its results are `Results`, whose `out` is the weights. Only they have a gradient.
weights = Op(
    "attention_weights",
    _parameters(),
    ops.planner_of(plan_weights, weighing_of),
    _fake_weights,
    results=len(ops.Results._fields),
    no_gradient="attention's weights have no forward mode: pass need_weights=False, or detach q and k",
)
# Its results are `Gradients`, whose dv is empty.
weights_backward = Op(
    "attention_weights_backward",
    _parameters(_BACKWARD),
    ops.planner_of(plan_weights_backward, _backward_of),
    _fake_backward,
    results=len(ops.Gradients._fields),
    no_gradient="attention's weights have no second derivative: use their formula in PyTorch for one",
)
statistics = Op(
    "attention_statistics",
    _parameters(),
    ops.planner_of(plan_statistics, weighing_of),
    _fake_statistics,
    results=4,
    no_gradient="attention_statistics has no derivative: detach q and k, or take one from attention_weights",
)
WEIGHT_OPS = (weights, weights_backward, statistics)
