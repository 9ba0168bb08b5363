"""The custom op that gives an objective's gradients. Its own derivatives, in both modes, are calls of it.

programs/objective.py says why. So they hold to any order, and never need all the logits at once.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from fused_softmax.rows.plan.objective import ObjectivePlan
from fused_softmax.rows.programs.objective import Objective, Role, along, decode_objective
from fused_softmax.runtime.pytorch.batching import Batch, register_vmap
from fused_softmax.runtime.pytorch.op import Op
from fused_softmax.runtime.pytorch.schema import SchemaType, parameters_of
from fused_softmax.runtime.pytorch.tangents import ResultTangents
from fused_softmax.runtime.spec import Tensors


def gradients_along(
    objective: Objective, tensors: Sequence[Tensor], directions: Mapping[int, Tensor], wanted: Sequence[int]
) -> Sequence[Tensor]:
    """Returns the gradients, for the tensors `wanted`, of the objective's derivative along `directions`."""
    return objective_gradients(
        inputs=[*tensors, *directions.values()],
        objective=along(objective, tuple(directions)).encode(),
        wanted=" ".join(map(str, wanted)),
    )


def _indices(wanted: str) -> tuple[int, ...]:
    return tuple(map(int, wanted.split()))


def _empty_gradients(inputs: list[Tensor], objective: str, wanted: str) -> list[Tensor]:
    return [inputs[index].new_empty(inputs[index].shape) for index in _indices(wanted)]


def _save(ctx: Any, arguments: dict[str, Any], results: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*[arguments[name] for name in ctx.names])
    ctx.objective = decode_objective(arguments["objective"])
    ctx.wanted = _indices(arguments["wanted"])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, *grads: Tensor | None) -> Tensors:
    tensors = ctx.saved_tensors
    directions = {index: grad for index, grad in zip(ctx.wanted, grads, strict=True) if grad is not None}
    if not directions:
        return {}
    needed = [ctx.names.index(name) for name in ctx.needed]
    return dict(zip(ctx.needed, gradients_along(ctx.objective, tensors, directions, needed), strict=True))


def _with_tangents(arguments: dict[str, Any], tangents: Tensors) -> tuple[tuple[Tensor, ...], ResultTangents]:
    names = objective_gradients.tensors_in(arguments)
    directions = {index: tangents[name] for index, name in enumerate(names) if name in tangents}
    objective = decode_objective(arguments["objective"])
    of_results = gradients_along(objective, arguments["inputs"], directions, _indices(arguments["wanted"]))
    return tuple(objective_gradients(**arguments)), tuple(of_results)


def _mapped(batch: Batch) -> tuple[Tensor, ...]:
    """The mapped dimension is one more of the rows', unless the calls differ in what their rows share."""
    tensors = batch.op.tensors_in(batch.arguments)
    wanted = _indices(batch.arguments["wanted"])
    stacked = {}
    for index, (name, role) in enumerate(
        zip(tensors, decode_objective(batch.arguments["objective"]).roles, strict=True)
    ):
        if role is not Role.SHARED:
            x = tensors[name]
            stacked[name] = batch.mapped[name] if name in batch.mapped else x.expand(batch.size, *x.shape)
        elif name in batch.mapped or index in wanted:
            return batch.one_by_one()
    return tuple(batch.call(stacked))


objective_gradients = Op(
    "objective_gradients",
    parameters_of(inputs=SchemaType.TENSOR_LIST, objective=SchemaType.STR, wanted=SchemaType.STR),
    lambda target, _, objective, wanted: ObjectivePlan(decode_objective(objective), _indices(wanted)),
    _empty_gradients,
    results=None,
)
objective_gradients.register_autograd(_save, _gradients)
objective_gradients.register_tangents(_with_tangents)
register_vmap(objective_gradients, _mapped)
