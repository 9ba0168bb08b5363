"""The library's PyTorch custom ops, and the ways from a call of one to its plan."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, ClassVar

import torch

from fused_softmax.checks import has_tangent, no_tangent_error
from fused_softmax.runtime.launching.background import is_compiling
from fused_softmax.runtime.pytorch.dispatch import (
    Growth,
    Plan,
    Planner,
    as_meta,
    is_kernel_readable,
    needs_gradient,
    plan_for,
)
from fused_softmax.runtime.pytorch.recording import Gradients, Recorder, Save
from fused_softmax.runtime.pytorch.refusal import is_dtensor
from fused_softmax.runtime.pytorch.schema import NAMESPACE, REQUIRED, Parameter, SchemaType, define_op
from fused_softmax.runtime.pytorch.tangents import TangentRule, as_duals, in_dtypes_of, unpacked
from fused_softmax.runtime.spec import Tensors, check_declared
from fused_softmax.runtime.targets import target_of
from fused_softmax.torch_internals import (
    below_autograd,
    is_forward_ad,
    is_observed,
    may_have_tangents,
    within_one_transform,
)

OpCall = tuple["Op", dict[str, Any]]  # an op and its arguments

_library = torch.library.Library(NAMESPACE, "FRAGMENT")


class Op:
    """A PyTorch custom op that takes its arguments by name. It skips the dispatcher where nothing watches.

    `fake` takes the arguments by name, and returns empty tensors like the `results`, whose number is
    None if it varies. `no_gradient` is the
    error for whoever differentiates an op that `register_autograd` has given no gradient, or in forward
    mode one that has no rule from `register_tangents`. An op whose plans may grow has a `growth`.

    Exported programs hold calls of the op. So a new parameter goes last, with a default that means what the
    op did before. CONTRIBUTING.md has the whole rule.
    """

    by_name: ClassVar[dict[str, "Op"]] = {}

    def __init__(
        self,
        name: str,
        parameters: Sequence[Parameter],
        planner: Planner,
        fake: Callable[..., Any],
        results: int | None = 1,
        no_gradient: str = "",
        growth: Growth | None = None,
    ) -> None:
        self.name = name
        self.parameters = tuple(parameters)
        self.fake = fake
        self.mutated = [each.name for each in parameters if each.mutated]
        self._planner = planner
        self._results = results
        self._growth = growth

        self._defaults = {
            each.name: None if each.default is REQUIRED else each.default for each in parameters
        }
        self._tensors = _names_of(parameters, SchemaType.TENSOR, SchemaType.OPTIONAL_TENSOR)
        self._lists = _names_of(parameters, SchemaType.TENSOR_LIST)
        self._scalars = [name for name in self._defaults if name not in self._tensors + self._lists]

        self._recorder = Recorder.refusing(name, no_gradient)
        self._backward_call: Callable[..., OpCall] | None = None
        self._tangent_rule: TangentRule | None = None
        self._no_tangent = no_gradient or f"{name} has only a backward mode"
        self._training_call: Callable[[dict[str, Any]], OpCall] | None = None
        self._dtensor_rule: Callable[[Op, dict[str, Any]], Any] | None = None

        self.overload = define_op(name, parameters, results, self._real_kernel, self._fake_kernel)
        _library.impl(name, self._autograd_kernel, "Autograd", with_keyset=True)
        self.by_name[name] = self

    def register_autograd(
        self, save: Save, gradients: Gradients, backward_call: Callable[..., OpCall] | None = None
    ) -> None:
        """Gives the op a gradient.

        `save(ctx, inputs, results)` gets the inputs by name, and `gradients(ctx, *grads)` returns theirs by
        name. `ctx.needed` names the inputs that need one. `backward_call(inputs, results)` foresees, on meta
        tensors, the op that `gradients` will call, so that its kernels compile beside those of this op.
        """
        self._recorder = Recorder(self.name, save, gradients)
        self._backward_call = backward_call

    def register_tangents(self, rule: TangentRule) -> None:
        """Gives the op a forward mode. Without one, it refuses a tangent.

        `rule(arguments, tangents)` gets the arguments without their tangents, and those tangents by name. It
        returns a tuple of the op's results, and a tuple of their tangents. So one kernel may compute both.
        It must carry every tangent or raise. Its steps are differentiated in turn, so they must be ops.
        """
        self._tangent_rule = rule

    def register_training_call(self, training_call: Callable[[dict[str, Any]], OpCall]) -> None:
        """Where a derivative is needed, the call `training_call(arguments)` takes this op's place.

        Its first results are this op's. The choice is made at every run, since a tracer would keep it.
        """
        self._training_call = training_call

    def register_dtensor_rule(self, rule: Callable[["Op", dict[str, Any]], Any]) -> None:
        """A call with a DTensor among its arguments returns `rule(op, arguments)`."""
        self._dtensor_rule = rule

    def __call__(self, **arguments: Any) -> Any:
        tensors = self.tensors_in(arguments)
        is_watched = is_observed() or is_forward_ad()
        if not is_watched and all(map(is_kernel_readable, tensors.values())):
            check_declared(self._defaults.keys(), arguments)
            if self._training_call is not None and needs_gradient(tensors.values()):
                return self._train(self._training_call(arguments))
            return self._direct_plan(tensors, arguments)(tensors)
        if self._dtensor_rule is not None and any(is_dtensor(x) for x in tensors.values()):
            return self._dtensor_rule(self, arguments)
        return self.overload(**arguments)

    def plan_for_repeats(self, given: Tensors, arguments: dict[str, Any]) -> Plan | None:
        """Returns a plan that runs this call straight from the caller's own tensors, `given`.

        There is none if validation has converted, added or dropped a tensor. Where a gradient is needed, the
        plan may be the training op's, with its further results.
        """
        op = self
        is_training = needs_gradient(given.values())
        if is_training and self._training_call is not None:
            op, arguments = self._training_call(arguments)
        tensors = op.tensors_in(arguments)
        inputs = given.keys() if is_training else given.keys() - {"out"}
        if tensors.keys() != inputs or any(tensors[name] is not given[name] for name in inputs):
            return None
        return op._direct_plan(tensors, arguments)

    def named(self, values: Iterable[Any]) -> dict[str, Any]:
        """Returns the arguments by name. The dispatcher leaves out the last ones if they are defaults."""
        return self._defaults | dict(zip(self._defaults, values, strict=False))

    def tensors_in(self, arguments: dict[str, Any]) -> Tensors:
        """Returns the arguments that are tensors. Those of a list `name` become `name0`, `name1`, ..."""
        tensors = {name: arguments[name] for name in self._tensors if arguments[name] is not None}
        for name in self._lists:
            tensors.update({f"{name}{number}": x for number, x in enumerate(arguments[name] or ())})
        return tensors

    def with_tensors(self, arguments: dict[str, Any], tensors: Tensors) -> dict[str, Any]:
        """The inverse of `tensors_in`: returns the arguments, with those in `tensors` replaced."""
        replaced = {name: tensors.get(name, value) for name, value in arguments.items()}
        for name in self._lists:
            replaced[name] = [tensors.get(f"{name}{number}", x) for number, x in enumerate(arguments[name])]
        return replaced

    def _scalars_in(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return {name: arguments[name] for name in self._scalars}

    def _direct_plan(self, tensors: Tensors, arguments: dict[str, Any]) -> Plan:
        """Returns the plan of a call that skips the dispatcher. It records the call if autograd needs it."""
        plan = plan_for(self._planner, tensors, self._growth, **self._scalars_in(arguments))
        if not needs_gradient(tensors.values()):
            return plan
        if self._backward_call is not None and is_compiling():
            with suppress(Exception):  # it is raised again if there ever is a backward pass
                self._compile_backward(self._backward_call, tensors, arguments)
        return self._recorder.around(plan, tensors, arguments)

    def _compile_backward(
        self, backward_call: Callable[..., OpCall], tensors: Tensors, arguments: dict[str, Any]
    ) -> None:
        """Plans the backward pass and drops the plan. That starts its kernels' compilation."""
        metas = {name: as_meta(x).requires_grad_(x.requires_grad) for name, x in tensors.items()}
        inputs = self.with_tensors(arguments, metas)
        backward, backward_arguments = backward_call(inputs, self.fake(**inputs))
        backward_metas = {name: as_meta(x) for name, x in backward.tensors_in(backward_arguments).items()}
        target = target_of(next(iter(tensors.values())).device)
        backward._planner(target, backward_metas, **backward._scalars_in(backward_arguments))

    def _train(self, training_call: OpCall) -> Any:
        op, arguments = training_call
        results = op(**arguments)
        return results[0] if self._results == 1 else results[: self._results]

    # The dispatcher calls the kernels below, with the arguments in order.

    def _real_kernel(self, *values: Any) -> Any:
        arguments = self.named(values)
        tensors = self.tensors_in(arguments)
        return plan_for(self._planner, tensors, self._growth, **self._scalars_in(arguments))(tensors)

    def _fake_kernel(self, *values: Any) -> Any:
        return self.fake(**self.named(values))

    def _autograd_kernel(self, keyset: Any, *values: Any) -> Any:
        """Unlike `torch.library.register_autograd`'s, it works under `torch.func`, one level at a time."""
        arguments = self.named(values)
        tensors = self.tensors_in(arguments)
        if may_have_tangents() and any(map(has_tangent, tensors.values())):
            return self._in_forward_mode(keyset, tensors, arguments)
        run = below_autograd(self.overload, keyset, values)
        if not needs_gradient(tensors.values()):
            return run()
        if self._training_call is not None:
            return self._train(self._training_call(arguments))
        with within_one_transform():
            # An autograd function must return a tuple, and the dispatcher gives a list of tensors as a list.
            plan = (lambda _: tuple(run())) if self._results is None else (lambda _: run())
            return self._recorder.around(plan, tensors, arguments)(tensors)

    def _in_forward_mode(self, keyset: Any, tensors: Tensors, arguments: dict[str, Any]) -> Any:
        if self._training_call is not None:
            return self._train(self._training_call(arguments))
        if self._tangent_rule is None:
            name = next(name for name, x in tensors.items() if has_tangent(x))
            raise no_tangent_error(name, self._no_tangent)
        primals, given = unpacked(tensors)
        results, tangents = self._tangent_rule(self.with_tensors(arguments, primals), given)
        tangents = in_dtypes_of(results, tangents)
        if not needs_gradient(tensors.values()):
            return self._as_returned(as_duals(results, tangents))

        # A backward pass in forward mode needs the inputs' tangents, which the rule's graph does not have. So
        # the call is recorded once more, on copies of the results that hide that graph from this level only.
        copies = [below_autograd(torch.ops.aten.clone.default, keyset, (x,)) for x in results]

        def plan(_: Tensors) -> Any:
            return self._as_returned(tuple(copy() for copy in copies))

        with within_one_transform():
            return self._recorder.with_tangents(plan, tangents, tensors, arguments)

    def _as_returned(self, results: tuple[torch.Tensor, ...]) -> Any:
        return results[0] if self._results == 1 else results


def _names_of(parameters: Sequence[Parameter], *types: SchemaType) -> list[str]:
    return [each.name for each in parameters if each.type in types]
