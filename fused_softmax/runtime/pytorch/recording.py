"""Records an op's call in autograd's graph, with its inputs and their gradients by name."""

from collections.abc import Callable
from itertools import compress
from typing import Any, NamedTuple

from torch import Tensor

from fused_softmax.runtime.pytorch.dispatch import Plan
from fused_softmax.runtime.pytorch.refusal import refused
from fused_softmax.runtime.pytorch.tangents import ResultTangents
from fused_softmax.runtime.spec import Tensors
from fused_softmax.torch_internals import direct_apply

Save = Callable[[Any, dict[str, Any], Any], None]  # (ctx, the inputs by name, the results)
Gradients = Callable[..., Tensors]  # from (ctx, one gradient per result) to the inputs' gradients by name

_NO_GRADIENTS = (None, None, None)  # for the arguments of `forward` that come before the tensors


class _Known(NamedTuple):
    """A call in forward mode, whose tangents a rule has computed already."""

    plan: Plan
    tangents: ResultTangents


class Recorder:
    """One op's autograd function."""

    def __init__(self, op_name: str, save: Save, gradients: Gradients) -> None:
        def forward(
            ctx: Any, plan: Plan, scalars: dict[str, Any], names: tuple[str, ...], *values: Tensor
        ) -> Any:
            ctx.names = names
            tensors = dict(zip(names, values, strict=True))
            inputs = scalars | tensors  # before the plan adds to `tensors`
            results = plan(tensors)
            save(ctx, inputs, results)
            return results

        def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
            ctx.needed = list(compress(ctx.names, ctx.needs_input_grad[len(_NO_GRADIENTS) :]))
            return *_NO_GRADIENTS, *map(gradients(ctx, *grads).get, ctx.names)

        def forward_known(ctx: Any, known: _Known, *rest: Any) -> Any:
            ctx.tangents = known.tangents
            return forward(ctx, known.plan, *rest)

        def jvp(ctx: Any, *_: Tensor | None) -> ResultTangents:
            return vars(ctx).pop("tangents")

        name = f"fused_softmax_{op_name}"
        self._apply = direct_apply(name, forward=forward, backward=backward)
        self._apply_known = direct_apply(name, forward=forward_known, backward=backward, jvp=jvp)

    @classmethod
    def refusing(cls, op_name: str, message: str) -> "Recorder":
        """For an op that has no gradient. `message` is the error for whoever computes one."""

        def save_shapes(ctx: Any, inputs: dict[str, Any], results: Any) -> None:
            ctx.shapes = {name: inputs[name].shape for name in ctx.names}

        def refusals(ctx: Any, grad: Tensor, *_: Tensor) -> Tensors:
            return {name: refused(grad, ctx.shapes[name], message) for name in ctx.needed}

        return cls(op_name, save_shapes, refusals)

    def around(self, plan: Plan, tensors: Tensors, arguments: dict[str, Any]) -> Plan:
        """Returns a plan that runs `plan` and records the call. It keeps none of `tensors` alive."""
        scalars = {name: value for name, value in arguments.items() if name not in tensors}
        apply = self._apply
        return lambda given: apply(plan, scalars, tuple(given), *given.values())

    def with_tangents(
        self, plan: Plan, tangents: ResultTangents, tensors: Tensors, arguments: dict[str, Any]
    ) -> Any:
        """Runs `plan` on dual tensors, records the call, and gives its results these `tangents`."""
        scalars = {name: value for name, value in arguments.items() if name not in tensors}
        return self._apply_known(_Known(plan, tangents), scalars, tuple(tensors), *tensors.values())
