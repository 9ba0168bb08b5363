"""The custom op that runs a fused function's program, with its derivatives and its rule for `vmap`."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from fused_softmax.rows.plan.fused import plan_fused, result_shape, whole_shape
from fused_softmax.rows.programs.gradient import gradient_of
from fused_softmax.rows.programs.program import decode
from fused_softmax.rows.programs.tangent import tangent_of
from fused_softmax.runtime.pytorch.batching import Batch, register_vmap
from fused_softmax.runtime.pytorch.op import Op, OpCall
from fused_softmax.runtime.pytorch.schema import SchemaType, parameters_of
from fused_softmax.runtime.pytorch.tangents import ResultTangents
from fused_softmax.runtime.spec import Tensors


def _empty_results(inputs: list[Tensor], program: str) -> list[Tensor]:
    whole = whole_shape(inputs)
    return [
        inputs[0].new_empty(result_shape(result, whole), dtype=getattr(torch, result.dtype))
        for result in decode(program).results
    ]


def _save(ctx: Any, arguments: dict[str, Any], results: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*[arguments[name] for name in ctx.names])
    ctx.program = arguments["program"]
    ctx.mark_non_differentiable(*[x for x in results if not x.is_floating_point()])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, *grads: Tensor | None) -> Tensors:
    inputs = ctx.saved_tensors
    wanted = tuple(index for index, name in enumerate(ctx.names) if name in ctx.needed)
    given = {index: grad for index, grad in enumerate(grads) if grad is not None}
    gradient = gradient_of(ctx.program, len(inputs), wanted, tuple(given))
    if not gradient.inputs:
        return {}
    results = fused_rows(inputs=[*inputs, *given.values()], program=gradient.program)
    return {
        ctx.names[index]: grad.sum_to_size(inputs[index].shape).to(inputs[index].dtype)
        for index, grad in zip(gradient.inputs, results, strict=True)
    }


def _expected_backward_call(arguments: dict[str, Any], results: list[Tensor]) -> OpCall:
    """Returns the call that `_gradients` will make, if every result that is a float gets a gradient."""
    inputs = arguments["inputs"]
    wanted = tuple(index for index, x in enumerate(inputs) if x.requires_grad)
    given = {index: x for index, x in enumerate(results) if x.is_floating_point()}
    gradient = gradient_of(arguments["program"], len(inputs), wanted, tuple(given))
    return fused_rows, {"inputs": [*inputs, *given.values()], "program": gradient.program}


def _with_tangents(arguments: dict[str, Any], tangents: Tensors) -> tuple[tuple[Tensor, ...], ResultTangents]:
    """One kernel gives the results and their tangents."""
    inputs = fused_rows.tensors_in(arguments)
    given = {index: tangents[name] for index, name in enumerate(inputs) if name in tangents}
    tangent = tangent_of(arguments["program"], len(inputs), tuple(given))
    results = fused_rows(inputs=[*inputs.values(), *given.values()], program=tangent.program)
    count = len(results) - len(tangent.results)
    of_results = dict(zip(tangent.results, results[count:], strict=True))
    return tuple(results[:count]), tuple(map(of_results.get, range(count)))


def _mapped(batch: Batch) -> tuple[Tensor, ...]:
    """The mapped dimension is one more of the rows', in front of all others."""
    tensors = batch.op.tensors_in(batch.arguments)
    ranks = [x.dim() - 1 if name in batch.mapped else x.dim() for name, x in tensors.items()]
    rank = max(1, *ranks)
    aligned = {name: x[(slice(None), *[None] * (rank + 1 - x.dim()))] for name, x in batch.mapped.items()}
    return tuple(batch.call(aligned))


def _refuse_dtensors(op: Op, arguments: dict[str, Any]) -> NoReturn:
    raise NotImplementedError("a fused function takes no DTensor: call it on each rank's rows, by to_local()")


fused_rows = Op(
    "fused_rows",
    parameters_of(inputs=SchemaType.TENSOR_LIST, program=SchemaType.STR),
    plan_fused,
    _empty_results,
    results=None,
)
fused_rows.register_autograd(_save, _gradients, _expected_backward_call)
fused_rows.register_tangents(_with_tangents)
fused_rows.register_dtensor_rule(_refuse_dtensors)
register_vmap(fused_rows, _mapped)
