"""Directions, in which higher_order.py computes, and their form as the JVP's and the HVP's arguments.

A *direction* has tangents by their inputs' names. Those that are left out are 0, and either kind of sink has
its tangent per query, under `token_sink`.
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from attention import ops
from attention.autograd import (
    Saved,
    by_name,
)
from attention.options import ATTN_MASK, LEARNED_TANGENT, MASK_TANGENT, SINK, SINK_TANGENT, TOKEN_SINK
from attention.problem import learnable_name, learnable_tensors, problem_of
from fused_softmax.checks import no_tangent_error
from fused_softmax.runtime.spec import Tensors

Arguments = Mapping[str, Any]  # of the forward op
_HEADS = ("q", "k", "v")
# The parameter of the JVP and the HVP for each tangent, but for the learnable tensors'.
_PARAMETERS = {
    **{name: f"{name}_tangent" for name in _HEADS},
    ATTN_MASK.name: MASK_TANGENT.name,
    TOKEN_SINK.name: SINK_TANGENT.name,
}
TANGENT_PARAMETERS = (*_PARAMETERS.values(), LEARNED_TANGENT.name)


def direction_of(arguments: Arguments, tangents: Tensors) -> Tensors:
    """Returns the direction of the forward op's `tangents`. It leaves out any other op's."""
    if "key_mask" in tangents:
        raise no_tangent_error("key_mask", "add it to attn_mask")
    learnable = map(learnable_name, learnable_tensors(problem_of(arguments).score))
    direction = {name: tangents[name] for name in (*_PARAMETERS, *learnable) if name in tangents}
    if SINK.name in tangents:
        slots, queries, heads, _ = arguments["q"].shape
        direction[TOKEN_SINK.name] = tangents[SINK.name][:, None].expand(slots, heads, queries)
    return direction


def tangent_arguments(arguments: Arguments, direction: Tensors, learned: Collection[int]) -> dict[str, Any]:
    given = {parameter: direction.get(name) for name, parameter in _PARAMETERS.items()}
    for name in _HEADS:
        x = arguments[name]
        given[_PARAMETERS[name]] = direction[name].to(x.dtype) if name in direction else torch.zeros_like(x)
    given[LEARNED_TANGENT.name] = end_to_end(arguments, direction, learned)
    return {**arguments, **given, "learned": ops.learned_flags(arguments, learned)}


def end_to_end(arguments: Arguments, tensors: Tensors, learned: Collection[int]) -> Tensor | None:
    """Returns the `learned` ones of `tensors` as one vector, with zeros for those that are left out."""
    if not learned:
        return None
    learnable = learnable_tensors(problem_of(arguments).score)
    parts = [tensors.get(learnable_name(number), torch.zeros_like(learnable[number])) for number in learned]
    return torch.cat([part.flatten().float() for part in parts])


def given_direction(saved: Saved) -> Tensors:
    """The inverse of `tangent_arguments`, for a saved call of the JVP or the HVP."""
    direction = by_name(saved.arguments, saved.learned, saved.own[LEARNED_TANGENT.name])
    for name, parameter in _PARAMETERS.items():
        if saved.own[parameter] is not None:
            direction[name] = saved.own[parameter]
    return direction


def as_tangents_gradients(saved: Saved, gradients: Tensors) -> Tensors:
    """Returns `gradients`, which are by input, as those of the tangents in a saved call."""
    renamed = {parameter: gradients[name] for name, parameter in _PARAMETERS.items() if name in gradients}
    learned = end_to_end(saved.arguments, gradients, saved.learned)
    return renamed if learned is None else renamed | {LEARNED_TANGENT.name: learned}


def as_direction(saved: Saved, given: ops.Gradients) -> Tensors:
    """Returns the gradients of the backward's or the HVP's results as a direction."""
    direction = {"q": given.dq, "k": given.dk, "v": given.dv}
    if saved.own["record"]:
        direction[ATTN_MASK.name] = given.recorded
    direction |= by_name(saved.arguments, saved.learned, given.dcaptured)
    return {name: x for name, x in direction.items() if x is not None}
