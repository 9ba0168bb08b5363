"""From a public function to its plan, through the one cache of plans.

A *plan* is a function from a dictionary of a call's tensors, to which it may add, to the results. A *planner*
makes it from the target, the scalar arguments, and meta tensors with the same shapes, strides and alignment.
"""

from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from itertools import compress
from typing import Any, NoReturn

import torch
from torch import Tensor, get_num_threads, is_grad_enabled

from fused_softmax.runtime.compiling import is_compiling
from fused_softmax.runtime.spec import Tensors, check_declared
from fused_softmax.runtime.targets import VECTOR_BYTES, cpu_stand_in, target_of
from fused_softmax.torch_internals import direct_apply, is_autocasting, is_forward_ad, is_observed

Plan = Callable[..., Any]
OpCall = tuple["Op", dict[str, Any]]  # an op and its arguments

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_MOST_PLANS = 1024
plans: dict[Hashable, Plan] = {}


def call(validate: Callable[..., OpCall], tensors: dict[str, Any], *options: Any) -> Any:
    """Runs the op that `validate(*options, **tensors)` returns, which must depend on nothing else.

    Validation costs more than a small kernel. So a call goes straight to its plan if it has the metadata of
    an earlier one, and nothing in PyTorch but autograd needs to see it.
    """
    key, plan, given = None, None, {}
    if not (is_observed() or is_autocasting() or is_forward_ad()):
        # With the options' types, because True == 1 == 1.0.
        parts: list[Any] = [validate, options, cpu_stand_in.get(), get_num_threads(), *map(type, options)]
        try:
            for name, x in tensors.items():
                if x is not None:
                    if type(x) not in _PLAIN_TYPES:
                        break
                    given[name], address = x, x.data_ptr()
                    parts += name, x.dtype, x.shape, x.stride(), x.device, x.is_neg()
                    parts += (
                        address % VECTOR_BYTES if address else None,
                        x.requires_grad and is_grad_enabled(),
                    )
            else:
                plan = plans.get(key := tuple(parts))
        except (RuntimeError, TypeError):  # a tensor has no memory of its own, or an option is a list
            key = None
        if plan is not None:
            return plan(given)

    op, arguments = validate(*options, **tensors)
    if key is not None and _is_constant(options) and all(map(is_plain, given.values())):
        converted = op.tensors_in(arguments)
        if converted.keys() == given.keys() and all(converted[name] is given[name] for name in given):
            return remember(key, op.undispatched(converted, arguments))(given)
    return op(**arguments)


def plan_for(planner: Callable[..., Plan], tensors: Tensors, **scalars: Any) -> Plan:
    parts: Any = [
        planner,
        cpu_stand_in.get(),
        get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
    ]
    for name, x in tensors.items():
        parts += name, x.dtype, x.shape, x.stride(), x.data_ptr() % VECTOR_BYTES, x.device
    key = (*parts, *scalars.items())
    if (plan := plans.get(key)) is None:
        target = target_of(next(iter(tensors.values())).device)
        plan = remember(key, planner(target, {name: _as_meta(x) for name, x in tensors.items()}, **scalars))
    return plan


def needs_gradient(tensors: Iterable[Tensor]) -> bool:
    return is_grad_enabled() and True in [x.requires_grad for x in tensors]


def is_plain(x: Any) -> bool:
    """Whether it is a tensor whose memory holds its values as they are, so that a kernel can read them."""
    try:
        return type(x) in _PLAIN_TYPES and not (x.is_neg() or x.is_meta or x.is_nested) and x.data_ptr() != 0
    except RuntimeError:  # it is sparse, or a transform's wrapper
        return False


def remember(key: Hashable, plan: Plan) -> Plan:
    if len(plans) >= _MOST_PLANS:
        plans.clear()
    plans[key] = plan
    return plan


def _as_meta(x: Tensor) -> Tensor:
    """A plan cannot read its values, or keep memory alive. Its `data_ptr` is that of `x` within a vector."""
    offset = x.data_ptr() % VECTOR_BYTES // x.element_size()
    return torch.empty(0, dtype=x.dtype, device="meta").as_strided(x.shape, x.stride(), offset)


def _is_constant(option: object) -> bool:
    if isinstance(option, tuple):
        return all(map(_is_constant, option))
    return option is None or isinstance(option, int | float | str | torch.dtype)


class Op:
    """A PyTorch custom op that takes its arguments by name. It skips the dispatcher where nothing watches.

    `fake` gives the results' shapes. `no_gradient` is the error for whoever differentiates an op without one.
    """

    def __init__(
        self,
        name: str,
        parameters: str,
        planner: Callable[..., Plan],
        fake: Callable[..., Any],
        results: int = 1,
        no_gradient: str = "",
    ) -> None:
        self._kinds = {name: kind for kind, name in map(str.split, parameters.split(", "))}
        self._scalars = [name for name, kind in self._kinds.items() if not kind.startswith("Tensor")]
        self._lists = [name for name, kind in self._kinds.items() if kind == "Tensor[]"]
        self._tensors = [name for name in self._kinds if name not in self._scalars + self._lists]
        self._name, self._planner, self._no_gradient = name, planner, no_gradient
        self._fake = fake
        self._backward_call: Callable[..., OpCall] | None = None
        self.overload = _define(name, parameters, results, self._run, lambda *row: fake(**self._named(row)))
        self._recorded = _autograd_function(
            name, lambda *_: None, lambda _, grad, *__: _refuse(grad, no_gradient)
        )

    def __call__(self, **arguments: Any) -> Any:
        tensors = self.tensors_in(arguments)
        if not is_observed() and all(map(is_plain, tensors.values())):
            check_declared(self._kinds.keys(), arguments)
            return self.undispatched(tensors, arguments)(tensors)
        if not (self._no_gradient and needs_gradient(tensors.values())):
            return self.overload(**arguments)
        with torch.no_grad():
            results = self.overload(**arguments)
        return _refusing_gradients(results, tensors, self._no_gradient)

    def undispatched(self, tensors: Tensors, arguments: dict[str, Any]) -> Plan:
        """The plan, inside an autograd function if a tensor needs a gradient."""
        plan = self._plan(tensors, arguments)
        if not needs_gradient(tensors.values()):
            return plan
        if self._backward_call and is_compiling():
            with suppress(Exception):  # it is raised if there ever is a backward pass
                self._compile_backward(self._backward_call, tensors, arguments)
        others = {name: value for name, value in arguments.items() if name not in tensors}
        return lambda tensors: self._recorded(plan, others, tuple(tensors), *tensors.values())

    def tensors_in(self, arguments: dict[str, Any]) -> Tensors:
        """The arguments that are tensors. Those of a list `name` become `name0`, `name1` and so on."""
        tensors = {name: arguments[name] for name in self._tensors if arguments[name] is not None}
        for name in self._lists:
            tensors.update({f"{name}{number}": x for number, x in enumerate(arguments[name])})
        return tensors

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
        self._backward_call = backward_call

        def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
            needs = self._named(ctx.needs_input_grad)
            ctx.needed = [name for name in self._tensors if needs[name]]
            lists = {name: [None] * len(needs[name]) for name in self._lists}
            return tuple(map((gradients(ctx, *grads) | lists).get, self._kinds))

        def setup(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            save(ctx, self._named(inputs), output)

        torch.library.register_autograd(self.overload, backward, setup_context=setup)
        self._recorded = _autograd_function(self._name, save, gradients)

    def _compile_backward(
        self, call: Callable[..., OpCall], tensors: Tensors, arguments: dict[str, Any]
    ) -> None:
        inputs = arguments | {
            name: _as_meta(x).requires_grad_(x.requires_grad)
            for name, x in tensors.items()
            if name in arguments
        }
        op, arguments = call(inputs, self._fake(**inputs))
        metas = {name: _as_meta(x) for name, x in op.tensors_in(arguments).items()}
        target = target_of(next(iter(tensors.values())).device)
        op._planner(target, metas, **{name: arguments[name] for name in op._scalars})

    def _plan(self, tensors: Tensors, arguments: dict[str, Any]) -> Plan:
        return plan_for(self._planner, tensors, **{name: arguments[name] for name in self._scalars})

    def _named(self, values: Iterable[Any]) -> dict[str, Any]:
        return dict(zip(self._kinds, values, strict=True))

    def _run(self, *values: Any) -> Any:
        tensors = self.tensors_in(arguments := self._named(values))
        return self._plan(tensors, arguments)(tensors)


def _autograd_function(name: str, save: Callable[..., None], gradients: Callable[..., Tensors]) -> Plan:
    def forward(ctx: Any, plan: Plan, others: dict[str, Any], names: tuple[str, ...], *values: Tensor) -> Any:
        ctx.names, tensors = names, dict(zip(names, values, strict=True))
        save(ctx, others | tensors, output := plan(tensors))  # the union is made before the plan adds to it
        return output

    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        ctx.needed = list(compress(ctx.names, ctx.needs_input_grad[3:]))
        return None, None, None, *map(gradients(ctx, *grads).get, ctx.names)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return direct_apply(type(f"fused_softmax_{name}", (torch.autograd.Function,), methods))


def _define(name: str, parameters: str, results: int, real: Plan, fake: Plan) -> Any:
    """This takes a few microseconds a call less than `torch.library.custom_op`."""
    torch.library.define(f"fused_softmax::{name}", f"({parameters}) -> ({', '.join(['Tensor'] * results)})")
    torch.library.impl(f"fused_softmax::{name}", "default", real)
    torch.library.register_fake(f"fused_softmax::{name}", fake)
    return getattr(torch.ops.fused_softmax, name).default


def _refuse(grad: Tensor, message: str) -> NoReturn:
    raise NotImplementedError(message)


# As an op, this raises when a gradient is computed, not when torch.compile merely traces one.
refuse = _define(
    "refuse", "Tensor grad, str message", 1, _refuse, lambda grad, _: grad.new_empty((), dtype=torch.float32)
)


def _refusing_gradients(results: Any, inputs: Tensors, message: str) -> Any:
    """For results computed under no_grad: makes a gradient of `inputs` an error, and not a silent zero."""
    anchor = sum(x[None][:0].sum().float() for x in inputs.values() if x.requires_grad)
    if isinstance(results, Tensor):
        return _Refusal.apply(results, anchor, message)
    return tuple(_Refusal.apply(result, anchor, message) for result in results)


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, anchor: Tensor, message: str) -> Tensor:
        ctx.message = message
        return result.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        return None, refuse(grad, ctx.message), None
