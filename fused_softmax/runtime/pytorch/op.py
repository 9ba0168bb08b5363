"""The library's PyTorch custom ops, and how they meet autograd."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import compress
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor

from fused_softmax.checks import check_no_tangent
from fused_softmax.runtime.compiling.background import is_compiling
from fused_softmax.runtime.pytorch.dispatch import Plan, as_meta, is_plain, needs_gradient, plan_for
from fused_softmax.runtime.spec import Tensors, check_declared
from fused_softmax.runtime.targets import target_of
from fused_softmax.torch_internals import (
    argument_defaults,
    below_autograd,
    direct_apply,
    is_forward_ad,
    is_observed,
    within_one_transform,
)

OpCall = tuple["Op", dict[str, Any]]  # an op and its arguments

_library = torch.library.Library("fused_softmax", "FRAGMENT")


class Op:
    """A PyTorch custom op that takes its arguments by name. It skips the dispatcher where nothing watches.

    `fake` gives the results' shapes. `no_gradient` is the error for whoever differentiates an op without one.

    Exported programs hold calls of the op. So a new parameter goes last, with a default that means what the
    op did before, as in "float gain=1.0". CONTRIBUTING.md has the whole rule.
    """

    by_name: ClassVar[dict[str, "Op"]] = {}

    def __init__(
        self,
        name: str,
        parameters: str,
        planner: Callable[..., Plan],
        fake: Callable[..., Any],
        results: int = 1,
        no_gradient: str = "",
    ) -> None:
        declarations = [parameter.partition("=")[0] for parameter in parameters.split(", ")]
        self._kinds = {name: kind for kind, name in map(str.split, declarations)}
        self._scalars = [name for name, kind in self._kinds.items() if not kind.startswith("Tensor")]
        self._lists = [name for name, kind in self._kinds.items() if kind == "Tensor[]"]
        self._tensors = [name for name in self._kinds if name not in self._scalars + self._lists]
        self.name, self.fake, self._planner, self._results = name, fake, planner, results
        self.by_name[name] = self
        self.mutated = [name for name, kind in self._kinds.items() if "!" in kind]
        # From the arguments, the call that takes this one's place where a gradient is needed. That is decided
        # at every run, because a tracer that saw the choice would keep it.
        self.for_training: Callable[[dict[str, Any]], OpCall] | None = None
        self.on_dtensors: Callable[[dict[str, Any]], Any] | None = None
        self.overload = _define(name, parameters, results, self._run, lambda *row: fake(**self.named(row)))
        self._defaults = argument_defaults(self.overload)
        _library.impl(name, self._autograd_kernel, "Autograd", with_keyset=True)
        self.register_autograd(_save_shapes, partial(_refusals, no_gradient))

    def __call__(self, **arguments: Any) -> Any:
        tensors = self.tensors_in(arguments)
        if not (is_observed() or is_forward_ad()) and all(map(is_plain, tensors.values())):
            check_declared(self._kinds.keys(), arguments)
            if self.for_training and needs_gradient(tensors.values()):
                return self._train(self.for_training(arguments))
            return self.undispatched(tensors, arguments)(tensors)
        # Importing the class would take a second.
        if self.on_dtensors is not None and "DTensor" in [type(x).__name__ for x in tensors.values()]:
            return self.on_dtensors(arguments)
        return self.overload(**arguments)

    def undispatched(self, tensors: Tensors, arguments: dict[str, Any]) -> Plan:
        """The plan, inside an autograd function if a tensor needs a gradient."""
        plan = self._plan(tensors, arguments)
        if not needs_gradient(tensors.values()):
            return plan
        if self._backward_call and is_compiling():
            with suppress(Exception):  # it is raised if there ever is a backward pass
                self._compile_backward(self._backward_call, tensors, arguments)
        return self._recording(plan, tensors, arguments)

    def named(self, values: Iterable[Any]) -> dict[str, Any]:
        """The arguments by name. The dispatcher leaves out the last ones if they have their defaults."""
        return self._defaults | dict(zip(self._kinds, values, strict=False))

    def tensors_in(self, arguments: dict[str, Any]) -> Tensors:
        """The arguments that are tensors. Those of a list `name` become `name0`, `name1` and so on."""
        tensors = {name: arguments[name] for name in self._tensors if arguments[name] is not None}
        for name in self._lists:
            tensors.update({f"{name}{number}": x for number, x in enumerate(arguments[name] or ())})
        return tensors

    def with_tensors(self, arguments: dict[str, Any], tensors: Tensors) -> dict[str, Any]:
        """The inverse of `tensors_in`: the arguments, with those in `tensors` replaced."""
        replaced = {name: tensors.get(name, value) for name, value in arguments.items()}
        for name in self._lists:
            replaced[name] = [tensors.get(f"{name}{number}", x) for number, x in enumerate(arguments[name])]
        return replaced

    def register_autograd(
        self,
        save: Callable[..., None],
        gradients: Callable[..., Tensors],
        backward_call: Callable[..., OpCall] | None = None,
    ) -> None:
        """`save(ctx, inputs, output)` gets the inputs by name, and `gradients(ctx, *grads)` returns them so.

        `ctx.needed` names the inputs that need one. `backward_call(inputs, output)` foresees, on meta
        tensors, the op that `gradients` will call, so that its kernels compile beside those of this op.
        """
        self._backward_call, self._recorded = backward_call, _autograd_function(self.name, save, gradients)

    def _autograd_kernel(self, keyset: Any, *values: Any) -> Any:
        """Unlike `torch.library.register_autograd`'s, it works under `torch.func`, one level at a time."""
        tensors = self.tensors_in(arguments := self.named(values))
        for name, x in tensors.items():
            check_no_tangent(name, x)
        run = below_autograd(self.overload, keyset, values)
        if not needs_gradient(tensors.values()):
            return run()
        if self.for_training:
            return self._train(self.for_training(arguments))
        with within_one_transform():
            return self._recording(lambda _: run(), tensors, arguments)(tensors)

    def _train(self, call: OpCall) -> Any:
        return call[0](**call[1])[: self._results]

    def _recording(self, plan: Plan, tensors: Tensors, arguments: dict[str, Any]) -> Plan:
        others = {name: value for name, value in arguments.items() if name not in tensors}
        return lambda tensors: self._recorded(plan, others, tuple(tensors), *tensors.values())

    def _compile_backward(
        self, call: Callable[..., OpCall], tensors: Tensors, arguments: dict[str, Any]
    ) -> None:
        metas = {name: as_meta(x).requires_grad_(x.requires_grad) for name, x in tensors.items()}
        inputs = self.with_tensors(arguments, metas)
        op, arguments = call(inputs, self.fake(**inputs))
        metas = {name: as_meta(x) for name, x in op.tensors_in(arguments).items()}
        target = target_of(next(iter(tensors.values())).device)
        op._planner(target, metas, **{name: arguments[name] for name in op._scalars})

    def _plan(self, tensors: Tensors, arguments: dict[str, Any]) -> Plan:
        return plan_for(self._planner, tensors, **{name: arguments[name] for name in self._scalars})

    def _run(self, *values: Any) -> Any:
        tensors = self.tensors_in(arguments := self.named(values))
        return self._plan(tensors, arguments)(tensors)


def _autograd_function(name: str, save: Callable[..., None], gradients: Callable[..., Tensors]) -> Plan:
    def forward(ctx: Any, plan: Plan, others: dict[str, Any], names: tuple[str, ...], *values: Tensor) -> Any:
        ctx.names, tensors = names, dict(zip(names, values, strict=True))
        save(ctx, others | tensors, output := plan(tensors))  # the union is made before the plan adds to it
        return output

    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        ctx.needed = list(compress(ctx.names, ctx.needs_input_grad[3:]))
        return None, None, None, *map(gradients(ctx, *grads).get, ctx.names)

    return direct_apply(f"fused_softmax_{name}", forward, backward)


def _define(name: str, parameters: str, results: int, real: Plan, fake: Plan) -> Any:
    """This takes a few microseconds a call less than `torch.library.custom_op`."""
    torch.library.define(f"fused_softmax::{name}", f"({parameters}) -> ({', '.join(['Tensor'] * results)})")
    torch.library.impl(f"fused_softmax::{name}", "default", real)
    torch.library.register_fake(f"fused_softmax::{name}", fake)
    return getattr(torch.ops.fused_softmax, name).default


def refused(grad: Tensor, shape: Sequence[int], message: str) -> Tensor:
    """Stands for a gradient that there is none of. It raises when it is computed, not when it is traced."""
    return _refuse(grad.to_local() if type(grad).__name__ == "DTensor" else grad, message).expand(shape)  # type: ignore[attr-defined]


def _raise(grad: Tensor, message: str) -> NoReturn:
    raise NotImplementedError(message)


_refuse = _define(
    "refuse", "Tensor grad, str message", 1, _raise, lambda grad, _: grad.new_empty((), dtype=torch.float32)
)
torch.library.register_vmap(_refuse, lambda info, dims, *arguments: (_refuse(*arguments), None))


def _save_shapes(ctx: Any, inputs: dict[str, Any], output: Any) -> None:
    ctx.shapes = {name: inputs[name].shape for name in ctx.names}


def _refusals(message: str, ctx: Any, grad: Tensor, *_: Tensor) -> Tensors:
    return {name: refused(grad, ctx.shapes[name], message) for name in ctx.needed}
