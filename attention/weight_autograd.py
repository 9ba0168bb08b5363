"""The gradients of attention's weights. Importing this registers them."""

from typing import Any

from torch import Tensor

from attention import ops, weight_ops
from attention.autograd import first_gradients, recall, remember, with_refusals
from fused_softmax.runtime.spec import Tensors

_CHOSEN = ("query_positions", "all_positions")


def _save(ctx: Any, inputs: dict[str, Any], output: tuple[Tensor, ...]) -> None:
    """Saves all but the weights. The backward recomputes those, so nothing quadratic stays alive."""
    _, lse, shift, normaliser = output
    own = dict(lse=lse, shift=shift, normaliser=normaliser, **{name: inputs[name] for name in _CHOSEN})
    remember(ctx, inputs | {"v": None}, own)
    ctx.mark_non_differentiable(lse, shift, normaliser)
    ctx.set_materialize_grads(True)


def _gradients(ctx: Any, dweights: Tensor, *_: Tensor) -> Tensors:
    arguments, own = recall(ctx)
    del arguments["v"]
    arguments |= {name: own[name] for name in _CHOSEN}
    results = ops.Results(dweights, own["lse"], own["shift"], own["normaliser"])  # `_backward` drops `out`
    grads = first_gradients(arguments, results, dweights, None, ctx.needed, _backward)
    return with_refusals(arguments, grads, ctx.needed)


def _backward(out: Tensor, dout: Tensor, dlse: None, has_all_keys: bool, **arguments: Any) -> Any:
    """Takes the arguments of attention's backward."""
    return weight_ops.weights_backward(**arguments, dweights=dout)


weight_ops.weights.register_autograd(_save, _gradients)
