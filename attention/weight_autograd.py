"""The gradients of attention's weights. Importing this registers them."""

from typing import Any

from torch import Tensor

from attention import ops, weight_ops
from attention.autograd import first_gradients, with_refusals
from attention.options import CAPTURED
from fused_softmax.runtime.pytorch.schema import SchemaType
from fused_softmax.runtime.spec import Tensors

_TENSORS = [
    each.name
    for each in weight_ops.weights.parameters
    if each.type in (SchemaType.TENSOR, SchemaType.OPTIONAL_TENSOR)
]
_SCALARS = [
    each.name for each in weight_ops.weights.parameters if each.name not in (*_TENSORS, CAPTURED.name)
]


def _save(ctx: Any, inputs: dict[str, Any], output: tuple[Tensor, ...]) -> None:
    """The backward recomputes the weights, so nothing quadratic stays alive."""
    _, *totals = output
    ctx.save_for_backward(*totals, *[inputs[name] for name in _TENSORS], *inputs[CAPTURED.name])
    ctx.scalars = {name: inputs[name] for name in _SCALARS}
    ctx.mark_non_differentiable(*totals)


def _gradients(ctx: Any, dweights: Tensor, *_: Tensor) -> Tensors:
    lse, shift, normaliser, *tensors = ctx.saved_tensors
    arguments = dict(zip(_TENSORS, tensors, strict=False), captured=tensors[len(_TENSORS) :], **ctx.scalars)
    results = ops.Results(dweights, lse, shift, normaliser)  # `_backward` drops the first
    grads = first_gradients(arguments, results, dweights, None, ctx.needed, _backward)
    return with_refusals(arguments, grads, ctx.needed)


def _backward(out: Tensor, dout: Tensor, dlse: None, has_all_keys: bool, **arguments: Any) -> Any:
    """Takes the arguments of attention's backward."""
    return weight_ops.weights_backward(**arguments, dweights=dout)


weight_ops.weights.register_autograd(_save, _gradients)
