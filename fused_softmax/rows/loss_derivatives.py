"""Forward mode for the losses' ops, and both modes for their backward ops. Importing this registers them.

Each rule states its call as an objective, and takes a derivative of that: programs/objective.py explains how.
The losses themselves, and their first gradients, still come from their own kernels.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fused_softmax.rows import ops
from fused_softmax.rows.loss_objective import Arguments, Formula, Inputs, LossObjective, RowLosses
from fused_softmax.rows.operations.descriptors import X
from fused_softmax.rows.operations.losses import (
    CLASSES,
    ENTROPY_BACKWARD,
    IGNORE_INDEX,
    KL_MODEL_BACKWARD,
    LOGIT_SCALE,
    SAVED_Z_LOSS,
    SMOOTHING,
    SOFTCAP,
    TARGET,
    TARGET_WEIGHT_INDEX,
    TEACHER,
    WEIGHT,
    Z_LOSS,
    Learned,
    LossReduction,
    Side,
)
from fused_softmax.rows.operations.softmax import FACTOR
from fused_softmax.rows.programs import losses
from fused_softmax.rows.programs.objective import Role
from fused_softmax.runtime.pytorch.op import Op
from fused_softmax.runtime.pytorch.tangents import ResultTangents
from fused_softmax.runtime.spec import Tensors

Results = tuple[Tensor, ...]
Divisor = Callable[[Arguments, Results], Tensor | int]  # from a call and its results, that of a mean, or 1

# The formulas. Each serves a loss's op and its backward op, from logits and from hidden states.


def _cross_entropy(inputs: Inputs) -> RowLosses:
    m, arguments = inputs.algebra, inputs.arguments
    if arguments[CLASSES.name] is not None:
        raise NotImplementedError(
            "with group, a loss has no second derivative and no forward mode, as in jvp: gather the classes "
            "on each process, and pass no group"
        )
    if arguments[Z_LOSS.name] == SAVED_Z_LOSS.default:
        raise NotImplementedError("this exported gradient lacks what its derivatives need: export it again")
    scores = losses.scores_of(m, inputs.logits(X.name), arguments[LOGIT_SCALE.name], arguments[SOFTCAP.name])
    is_ignored = arguments[TARGET.name] == arguments[IGNORE_INDEX.name]
    target = inputs.as_it_is(arguments[TARGET.name].masked_fill(is_ignored, 0)[..., None], Role.ROWS)
    weight = None
    if arguments[WEIGHT.name] is not None:
        weight = inputs.as_it_is(arguments[WEIGHT.name], Role.SHARED)
    loss = losses.cross_entropy(m, scores, target, weight, arguments[SMOOTHING.name], arguments[Z_LOSS.name])
    return RowLosses([loss, losses.entropy(m, scores)] if _has_entropy(arguments) else [loss], is_ignored)


def _has_entropy(arguments: Arguments) -> bool:
    if "op" in arguments:
        return arguments["op"] == ENTROPY_BACKWARD.name
    return LossReduction(arguments["reduction"]) is LossReduction.WITH_ENTROPY


def _divergence(inputs: Inputs) -> RowLosses:
    teacher = TEACHER.name if TEACHER.name in inputs.arguments else Side.TEACHER.named(X.name)
    m, scale = inputs.algebra, inputs.arguments[LOGIT_SCALE.name]
    scores = losses.scores_of(m, inputs.logits(X.name), scale)
    teacher_scores = losses.scores_of(m, inputs.logits(teacher, Side.TEACHER), scale)
    return RowLosses([losses.kl_divergence(m, scores, teacher_scores)])


def _is_mean(arguments: Arguments) -> bool:
    return LossReduction(arguments["reduction"]) is LossReduction.MEAN


def _total_weight(arguments: Arguments, results: Results) -> Tensor | int:
    _, _, sums, *_ = results
    return sums[TARGET_WEIGHT_INDEX] if _is_mean(arguments) else 1


def _row_count(arguments: Arguments, *_: Results) -> int:
    return arguments[X.name].shape[:-1].numel() if _is_mean(arguments) else 1


def _undivided(*_: Any) -> int:
    return 1


# The rules.


def _register_loss(op: Op, formula: Formula, divisor: Divisor = _undivided) -> None:
    """Gives a loss's op a forward mode. Only its first result has derivatives."""

    def with_tangents(arguments: Arguments, tangents: Tensors) -> tuple[Results, ResultTangents]:
        loss, *others = results = op(**arguments)
        # The objective is linear in the factor, so any value gives the same gradient for it. With 0, a later
        # backward pass can tell the rows that the caller has dropped.
        factor = {FACTOR.name: loss.new_zeros(loss.shape)}
        objective = LossObjective(formula, arguments | factor, divisor(arguments, results))
        tangent = objective.gradients_along(tangents, [FACTOR.name])[FACTOR.name]
        return results, (tangent, *[None] * len(others))

    op.register_tangents(with_tangents)


def _register_backward(
    op: Op,
    formula: Formula,
    made: Callable[[Arguments], Sequence[str | None]],
    divisor: Callable[[Arguments], int] = _undivided,
) -> None:
    """Gives a backward op both modes. `made` names the argument whose gradient each result is, if any."""

    def save(ctx: Any, inputs: Arguments, _: Any) -> None:
        ctx.save_for_backward(*[inputs[name] for name in ctx.names])
        ctx.scalars = {name: value for name, value in inputs.items() if name not in ctx.names}
        ctx.set_materialize_grads(False)

    def gradients(ctx: Any, *grads: Tensor | None) -> Tensors:
        arguments = ctx.scalars | dict(zip(ctx.names, ctx.saved_tensors, strict=True))
        named = zip(made(arguments), grads, strict=True)
        directions = {name: grad for name, grad in named if name is not None and grad is not None}
        if not directions:
            return {}
        return LossObjective(formula, arguments, divisor(arguments)).gradients_along(directions, ctx.needed)

    def with_tangents(arguments: Arguments, tangents: Tensors) -> tuple[Results, ResultTangents]:
        names = made(arguments)
        objective = LossObjective(formula, arguments, divisor(arguments))
        of_results = objective.gradients_along(tangents, [name for name in names if name is not None])
        results = op(**arguments)
        if isinstance(results, Tensor):
            results = (results,)
        return results, tuple(None if name is None else of_results[name] for name in names)

    op.register_autograd(save, gradients)
    op.register_tangents(with_tangents)


def _made_for(side: Side, arguments: Arguments) -> list[str | None]:
    wanted = Learned.parse(arguments[side.named("wanted")])
    return [side.named(each.value) if each in wanted else None for each in Learned]


_register_loss(ops.cross_entropy, _cross_entropy, _total_weight)
_register_loss(ops.linear_loss_training, _cross_entropy, _total_weight)
_register_loss(ops.kl_divergence, _divergence)
_register_loss(ops.linear_divergence_training, _divergence, _row_count)

_register_backward(ops.cross_entropy_backward, _cross_entropy, lambda _: [X.name])
_register_backward(ops.linear_loss_backward, _cross_entropy, lambda given: _made_for(Side.MODEL, given))
_register_backward(
    ops.kl_divergence_backward,
    _divergence,
    lambda given: [X.name if given["op"] == KL_MODEL_BACKWARD.name else TEACHER.name],
)
_register_backward(
    ops.linear_divergence_backward,
    _divergence,
    lambda given: _made_for(Side.MODEL, given) + _made_for(Side.TEACHER, given),
    _row_count,
)
