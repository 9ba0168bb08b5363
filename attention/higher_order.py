"""Attention's forward mode and second derivatives. Importing this registers them.

Let J be the Jacobian of (out, LSE) by the inputs, and H(g) the Hessian of g . (out, LSE). Three ops give
J t, J^T g and H(g) t, and each one's derivatives are again made of those:

                                   gradient, given c                      tangent
    attention                      J^T c                                  J t
    attention_backward   J^T g     inputs: H(g) c       g: J c            H(g) t + J^T g'
    attention_jvp        J t       inputs: H(c) t       t: J^T c          refused
    attention_hvp        H(g) t    inputs, g: refused   t: H(g) c         refused

The backward op also takes the forward's results. They count as functions of the inputs, within H.
A tangent t is one of the *directions* of directions.py.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attention import ops
from attention.autograd import (
    Saved,
    by_name,
    first_gradients,
    learned_among,
    recall,
    remember,
    sink_gradients,
    sink_weights,
    with_refusals,
)
from attention.calls import Record
from attention.directions import (
    TANGENT_PARAMETERS,
    Arguments,
    as_direction,
    as_tangents_gradients,
    direction_of,
    end_to_end,
    given_direction,
    tangent_arguments,
)
from attention.options import ATTN_MASK, SINK, TOKEN_SINK
from attention.problem import arguments_of, learnable_name, problem_of
from fused_softmax.checks import no_tangent_error
from fused_softmax.runtime.pytorch.refusal import refused
from fused_softmax.runtime.pytorch.tangents import ResultTangents
from fused_softmax.runtime.spec import Tensors

_SPARSE = "sparse_attention has only a first derivative in backward mode: pass its keys as an attn_mask"


# The products.


class _JvpCall(NamedTuple):
    """A call of the JVP, and its results."""

    arguments: Arguments
    direction: Tensors
    results: ops.Results
    out_tangent: Tensor
    lse_tangent: Tensor


def _jvp(arguments: Arguments, direction: Tensors) -> _JvpCall:
    learned = learned_among(arguments, direction)
    *results, out_tangent, lse_tangent = ops.attention_jvp(**tangent_arguments(arguments, direction, learned))
    return _JvpCall(arguments, direction, ops.Results(*results), out_tangent, lse_tangent)


def _hvp(jvp: _JvpCall, dout: Tensor, delta: Tensor, needed: Collection[str]) -> Tensors:
    """Returns H(g) t for the `needed` inputs. g is `dout`, and the gradient of the LSE that is in `delta`."""
    arguments, direction, results = jvp.arguments, jvp.direction, jvp.results
    learned = learned_among(arguments, {*direction, *needed})
    delta_tangent = _row_dots(jvp.out_tangent, dout)
    computed = ops.Gradients(
        *ops.attention_hvp(
            **tangent_arguments(arguments, direction, learned),
            dout=dout,
            shift=results.shift,
            normaliser=results.normaliser,
            delta=delta,
            lse_tangent=jvp.lse_tangent,
            delta_tangent=delta_tangent,
            record=Record.DMASK.value.name if ATTN_MASK.name in needed else "",
        )
    )
    products = {"q": computed.dq, "k": computed.dk, "v": computed.dv}
    products |= by_name(arguments, learned, computed.dcaptured)
    if ATTN_MASK.name in needed:
        products[ATTN_MASK.name] = computed.recorded
    if torch.is_grad_enabled():
        guard = _third_derivative_guard(arguments, dout, delta)
        products = {name: x + guard.to(x.dtype) for name, x in products.items()}
    if SINK.name in needed or TOKEN_SINK.name in needed:
        centred_tangent = direction.get(TOKEN_SINK.name, 0) - jvp.lse_tangent
        products |= sink_gradients(
            -sink_weights(arguments, results) * (centred_tangent * delta + delta_tangent)
        )
    return products


def _third_derivative_guard(arguments: Arguments, dout: Tensor, delta: Tensor) -> Tensor:
    """Returns a 0 whose gradient by the inputs or by g raises. It stands for the HVP's, which has none.

    Autograd asks a node for all its gradients or for none. So if the HVP itself refused these, it would
    also refuse `torch.autograd.functional.hvp`, which needs only the tangents'.
    """
    tensors = [*ops.attention.tensors_in(dict(arguments)).values(), dout, delta]
    zeros = [x[..., :0].sum(dtype=torch.float32) for x in tensors if x.is_floating_point()]
    return ops.without_third_derivative(x=torch.stack(zeros).sum())


def _row_dots(out: Tensor, dout: Tensor) -> Tensor:
    """Returns rowsum(out * dout), laid out like the LSE."""
    return (out.float() * dout.float()).sum(3).mT


def _delta(results: ops.Results, dout: Tensor, dlse: Tensor | None) -> Tensor:
    dots = _row_dots(results.out, dout)
    return dots if dlse is None else dots - dlse.masked_fill(results.lse == -torch.inf, 0)


def _sum(*terms: Tensors) -> Tensors:
    total: Tensors = {}
    for term in terms:
        total |= {name: total[name] + x if name in total else x for name, x in term.items()}
    return total


# The rules.


def _attention_tangents(arguments: dict[str, Any], tangents: Tensors) -> tuple[ops.Results, ResultTangents]:
    if arguments["indices"] is not None:
        raise no_tangent_error(next(iter(tangents)), _SPARSE)
    jvp = _jvp(arguments, direction_of(arguments, tangents))
    return jvp.results, (jvp.out_tangent, jvp.lse_tangent, None, None)


def _max_score_tangents(
    arguments: dict[str, Any], tangents: Tensors
) -> tuple[tuple[Tensor, ...], ResultTangents]:
    results, result_tangents = _attention_tangents(arguments, tangents)
    *_, max_score = ops.attention_with_max_score(**arguments)  # the JVP does not store it
    return (*results, max_score), (*result_tangents, None)


def _why_no_second_derivative(arguments: Arguments, own: Mapping[str, Any]) -> str:
    """Returns the error for a call of the backward that has no derivative, or ""."""
    if arguments["indices"] is not None:
        return _SPARSE
    if own["record"] == Record.PROBABILITIES.value.name:
        return "return_attn_probs has no derivative: use attention_weights"
    if not own["has_all_keys"]:
        return "attention over a part of the keys has no second derivative: use flash_attn_func"
    return ""


def _save_backward(ctx: Any, inputs: dict[str, Any], output: tuple[Tensor, ...]) -> None:
    own = {name: inputs[name] for name in (*ops.Results._fields, "dout", "dlse")}
    remember(ctx, inputs, own, scalars=("record", "learned", "has_all_keys"))


def _backward_gradients(ctx: Any, *grads: Tensor) -> Tensors:
    saved = recall(ctx)
    arguments, own = saved
    given = ops.Gradients(*grads)
    dout = own["dout"]
    error = _why_no_second_derivative(arguments, own)
    if error:
        tensors = ops.attention_backward.tensors_in({**arguments, **own})
        return {name: refused(dout, tensors[name].shape, error) for name in ctx.needed}
    terms = []
    direction = as_direction(saved, given)
    if direction:
        jvp = _jvp(arguments, direction)
        products = _hvp(jvp, dout, _delta(saved.results, dout, own["dlse"]), ctx.needed)
        terms.append(with_refusals(arguments, products, ctx.needed))
        terms.append({"dout": jvp.out_tangent, "dlse": jvp.lse_tangent})
    if given.delta is not None and problem_of(arguments).score.has_sink:
        per_row = given.delta.mT[..., None]
        terms.append({"dout": per_row * own["out"], "out": per_row * dout, "dlse": -given.delta})
    return _sum(*terms)


def _backward_tangents(inputs: dict[str, Any], tangents: Tensors) -> tuple[ops.Gradients, ResultTangents]:
    saved = Saved(arguments_of(problem_of(inputs)), inputs)
    arguments = saved.arguments
    error = _why_no_second_derivative(arguments, inputs)
    if error:
        raise no_tangent_error(next(iter(tangents)), error)
    computed = ops.Gradients(*ops.attention_backward(**inputs))
    dout = inputs["dout"]
    terms = []
    direction = direction_of(arguments, tangents)
    if direction:
        jvp = _jvp(arguments, direction)
        needed = [*map(learnable_name, saved.learned), *([ATTN_MASK.name] if inputs["record"] else [])]
        products = _hvp(jvp, dout, _delta(saved.results, dout, inputs["dlse"]), needed)
        terms.append(_as_results(saved, products, delta=_row_dots(jvp.out_tangent, dout)))
    if "dout" in tangents or "dlse" in tangents:  # the backward is linear in those
        upstream = {"dout": tangents.get("dout", torch.zeros_like(dout)), "dlse": tangents.get("dlse")}
        terms.append(ops.Gradients(*ops.attention_backward(**inputs | upstream))._asdict())
    total = _sum(*terms)
    return computed, tuple(total.get(name, torch.zeros_like(x)) for name, x in computed._asdict().items())


def _as_results(saved: Saved, products: Tensors, delta: Tensor) -> Tensors:
    """Returns `products` by the names of a backward call's `Gradients`, without those that are empty."""
    results = {"dq": products["q"], "dk": products["k"], "dv": products["v"]}
    if saved.own["record"]:
        results["recorded"] = products[ATTN_MASK.name]
    if problem_of(saved.arguments).score.has_sink:
        results["delta"] = delta
    learned = end_to_end(saved.arguments, products, saved.learned)
    return results if learned is None else results | {"dcaptured": learned}


def _save_jvp(ctx: Any, inputs: dict[str, Any], output: tuple[Tensor, ...]) -> None:
    *results, out_tangent, lse_tangent = output
    own = ops.Results(*results)._asdict() | {name: inputs[name] for name in TANGENT_PARAMETERS}
    own |= {"out_tangent": out_tangent, "lse_tangent": lse_tangent}
    remember(ctx, inputs, own, scalars=("learned",))
    ctx.mark_non_differentiable(own["shift"], own["normaliser"])


def _jvp_gradients(ctx: Any, dout: Tensor | None, dlse: Tensor | None, *grads: Tensor | None) -> Tensors:
    saved = recall(ctx)
    arguments, results = saved.arguments, saved.results
    *_, dout_tangent, dlse_tangent = grads
    terms = []
    if dout is not None or dlse is not None:
        terms.append(first_gradients(arguments, results, dout, dlse, ctx.needed))
    if dout_tangent is not None or dlse_tangent is not None:
        if dout_tangent is None:
            dout_tangent = torch.zeros_like(results.out)
        direction = given_direction(saved)
        if any(name not in TANGENT_PARAMETERS for name in ctx.needed):
            jvp = _JvpCall(arguments, direction, results, saved.own["out_tangent"], saved.own["lse_tangent"])
            terms.append(_hvp(jvp, dout_tangent, _delta(results, dout_tangent, dlse_tangent), ctx.needed))
        if any(name in TANGENT_PARAMETERS for name in ctx.needed):
            pulled = first_gradients(arguments, results, dout_tangent, dlse_tangent, direction)
            terms.append(as_tangents_gradients(saved, pulled))
    return with_refusals(arguments, _sum(*terms), ctx.needed)


def _save_hvp(ctx: Any, inputs: dict[str, Any], output: tuple[Tensor, ...]) -> None:
    own = {name: inputs[name] for name in ("dout", "delta", *TANGENT_PARAMETERS)}
    remember(ctx, inputs, own, scalars=("record", "learned"))


def _hvp_gradients(ctx: Any, *grads: Tensor) -> Tensors:
    """The tangents' gradients. Those of the inputs and of g are refused by `_third_derivative_guard`."""
    saved = recall(ctx)
    direction = as_direction(saved, ops.Gradients(*grads))
    if not direction:
        return {}
    jvp = _jvp(saved.arguments, direction)
    return as_tangents_gradients(
        saved, _hvp(jvp, saved.own["dout"], saved.own["delta"], given_direction(saved))
    )


ops.attention.register_tangents(_attention_tangents)
ops.attention_with_max_score.register_tangents(_max_score_tangents)
ops.attention_backward.register_tangents(_backward_tangents)
ops.attention_backward.register_autograd(_save_backward, _backward_gradients)
ops.attention_jvp.register_autograd(_save_jvp, _jvp_gradients)
ops.attention_hvp.register_autograd(_save_hvp, _hvp_gradients)
