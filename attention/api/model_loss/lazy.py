"""The tensor that a patched model's head returns in place of its logits."""

import inspect
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from attention.api.model_loss.formula import Epilogue, Formula, Linear
from attention.api.model_loss.hooks import missing_gradient_error, without_gradient
from attention.api.model_loss.rules import ARITHMETIC_RULES, IN_PLACE_RULES, RULES
from fused_softmax.torch_internals import (
    make_wrapper_subclass,
    tree_map_only,
    without_subclass_torch_function,
    written_arguments,
)

# These read a tensor's memory without an ATen operation.
_READERS = (
    Tensor.numpy,
    Tensor.tolist,
    Tensor.__array__,
    Tensor.__dlpack__,
    Tensor.__repr__,
    Tensor.__reduce_ex__,
    Tensor.__deepcopy__,
)


@dataclass
class ModelCall:
    """One call of a patched model with labels, which all of its lazy logits share."""

    model_name: str
    is_running: bool = True
    writes: int = 0  # the operations in place so far. Each makes new logits, and outdates all earlier ones

    def refusal(self, reason: str) -> NotImplementedError:
        return NotImplementedError(
            f"patch_loss cannot compute the loss of {self.model_name} without its logits, because {reason}. "
            "Use this model without patch_loss"
        )


class _Witness:
    """Shows whether an optimizer has changed a layer, by a copy of one weight and the bias of each class.

    A tensor's version counter would not: fused optimizers leave it as it is.
    """

    def __init__(self, linear: Linear) -> None:
        self._linear = linear.detached()
        self._sample = self._sampled()

    def _sampled(self) -> Tensor:
        _, weight, bias = self._linear
        return weight[:, 0].clone() if bias is None else torch.stack([weight[:, 0], bias])

    def check(self) -> None:
        """This waits for a GPU, so it is only for values that are read after the model has returned."""
        if not torch.allclose(self._sampled(), self._sample, rtol=0, atol=0, equal_nan=True):
            raise RuntimeError(
                "these logits are computed when they are read, and the head's weight has changed since "
                "the model ran: read them, or keep logits.detach(), before the optimizer's step"
            )


class LazyLogits(Tensor):
    """Logits that have a formula and no memory.

    A function in `RULES` works on the formula. Any other needs the values: while the model runs it is
    refused, and afterwards it computes them. So a model's `output.logits` costs nothing until it is read.
    """

    formula: Formula
    call: ModelCall
    writes: int
    witnesses: frozenset[_Witness]
    memory: Tensor | None = None  # the values, once their address has been asked for

    def __new__(cls, formula: Formula, call: ModelCall, witnesses: frozenset[_Witness]) -> "LazyLogits":
        epilogue = formula.epilogue
        self = make_wrapper_subclass(cls, formula.shape, dtype=epilogue.dtype, device=epilogue.device)
        self.formula = formula
        self.call = call
        self.writes = call.writes
        self.witnesses = witnesses
        return self

    def current_formula(self) -> Formula:
        """Returns the formula, with gradients only if these logits have them and they are enabled."""
        if self.writes != self.call.writes:
            raise self.call.refusal("it changes them in place, and then reads them by an earlier name")
        linear = self.formula.linear
        if linear.weight.numel() and not linear.weight.untyped_storage().nbytes():
            raise self.call.refusal("the weight of its head is freed after the head has run")
        if torch.is_grad_enabled() and self.requires_grad:
            return self.formula
        return replace(self.formula, linear=linear.detached())

    def check_weights(self) -> None:
        """Raises an error if the formula no longer gives the values that it gave when the model ran."""
        if not self.call.is_running:
            for witness in self.witnesses:
                witness.check()

    def computed(self, reader: object) -> Tensor:
        """Returns the values, with no gradient, for a `reader` that has no rule."""
        if self.call.is_running:
            raise self.call.refusal(f"it passes them to {reader}")
        if self.memory is not None:
            return self.memory.detach()
        with torch.no_grad():
            values = self.current_formula().values()
        self.check_weights()
        return values

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with without_subclass_torch_function():
            if func in _READERS:
                values = args[0].computed(func.__name__)
                return func(values.requires_grad_(args[0].requires_grad), *args[1:], **kwargs)
            if func is Tensor.__setitem__ and isinstance(args[0], cls):  # ATen would see a view, and no write
                raise _write_error(args[0], "an assignment")
            if func is Tensor.data_ptr:  # for a kernel, such as TRL's for the entropy
                args[0].memory = args[0].computed("data_ptr").contiguous()
                return args[0].memory.data_ptr()
            if func is Tensor.retain_grad:
                raise missing_gradient_error()
            if func is Tensor.register_hook:
                return func(args[0], without_gradient(*args, **kwargs))
            result = _by_rule(func, args, kwargs)
            return func(*args, **kwargs) if result is None else result

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for written in written_arguments(func, args, kwargs):
            if isinstance(written, cls):
                raise _write_error(written, func)
        args, kwargs = tree_map_only(cls, lambda logits: logits.computed(func), (args, kwargs))
        return func(*args, **kwargs)


def lazy_logits(formula: Formula, call: ModelCall, *sources: LazyLogits) -> LazyLogits:
    """Returns the logits of `formula`, which a rule has made from `sources`."""
    if sources and not call.is_running:  # the weights may have changed already
        witnesses = frozenset(witness for each in sources for witness in each.witnesses)
    else:
        witnesses = frozenset([_Witness(formula.linear)])
    return _Lazy.apply(formula, call, witnesses, *formula.linear, *sources)


def _write_error(logits: LazyLogits, writer: object) -> Exception:
    if logits.call.is_running:
        return logits.call.refusal(f"it changes them in place, with {writer}")
    return RuntimeError(
        "these logits are computed when they are read, so they cannot be changed in place: "
        "change logits.detach(), or use an operation that returns a new tensor"
    )


def _by_rule(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Returns a function's result by its rule, or None if it has none for these arguments."""
    if func not in RULES:
        return None
    first, *others = *args, *kwargs.values()
    if func not in ARITHMETIC_RULES and any(isinstance(each, LazyLogits) for each in others):
        return None
    sources = [each for each in (first, *others) if isinstance(each, LazyLogits)]
    if not sources or not all(_may_use_rule(func, each) for each in sources):
        return None
    rule = RULES[func]
    args, kwargs = tree_map_only(LazyLogits, LazyLogits.current_formula, (args, kwargs))
    try:
        inspect.signature(rule).bind(*args, **kwargs)
    except TypeError:  # an option that the rule does not know, such as `alpha` or `out`
        return None
    result = rule(*args, **kwargs)
    if result is None:
        return None
    if isinstance(result, Tensor):
        for each in sources:
            each.check_weights()
        return _Before.apply(result, *sources)
    call = sources[0].call
    if func in IN_PLACE_RULES:
        call.writes += 1
    if isinstance(result, tuple):
        return tuple(lazy_logits(each, call, *sources) for each in result)
    return lazy_logits(result, call, *sources)


def _may_use_rule(func: Any, logits: LazyLogits) -> bool:
    if logits.memory is not None:  # a kernel may have changed it
        return False
    if func in IN_PLACE_RULES and not logits.call.is_running:
        return False
    if func is Tensor.clone:
        # A clone is asked for to be kept or changed, except by an autograd function that passes its input
        # on. DDP has one, for the model's outputs.
        return logits.requires_grad and not torch.is_grad_enabled()
    # The result of such a function has a gradient that its formula knows nothing of.
    return not (torch.is_grad_enabled() and logits.requires_grad) or logits.formula.linear.requires_grad


class _Lazy(torch.autograd.Function):
    """Puts lazy logits in the graph. They get a gradient only from an operation that read their values."""

    @staticmethod
    def forward(
        ctx: Any,
        formula: Formula,
        call: ModelCall,
        witnesses: frozenset[_Witness],
        *linear_and_sources: Tensor | None,
    ) -> Tensor:
        ctx.save_for_backward(*formula.linear)
        ctx.epilogue = formula.epilogue
        ctx.set_materialize_grads(False)
        return LazyLogits(formula, call, witnesses)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        gradients = [None, None, None, *_gradients(Linear(*ctx.saved_tensors), ctx.epilogue, grad)]
        return *gradients, *(None for _ in ctx.needs_input_grad[len(gradients) :])


def _gradients(linear: Linear, epilogue: Epilogue, grad: Tensor) -> list[Tensor | None]:
    """Returns the gradient of each of the layer's tensors that needs one, from the logits' `grad`."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views keep each gradient to this layer: the features may depend on a tied weight too.
        views = Linear._make(None if each is None else each.view_as(each) for each in linear)
        logits = Formula(views, epilogue).values()
    trained = {name: x for name, x in views._asdict().items() if x is not None and x.requires_grad}
    gradients = torch.autograd.grad(logits, list(trained.values()), grad, create_graph=create_graph)
    by_name = dict(zip(trained, gradients, strict=True))
    return [by_name.get(name) for name in Linear._fields]


class _Before(torch.autograd.Function):
    """Makes the backward pass go from a rule's result through its lazy sources, with no gradient for them.

    So their hooks run, before any of the layers below. FSDP gathers its parameters in one.
    """

    @staticmethod
    def forward(ctx: Any, result: Tensor, *sources: LazyLogits) -> Tensor:
        return result.clone()  # Trainer scales the loss in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, *(None for _ in ctx.needs_input_grad[1:])
