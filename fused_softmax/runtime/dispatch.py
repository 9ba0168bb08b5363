"""How both packages enter PyTorch's dispatcher, and when a call can do without it."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.autograd import forward_ad, profiler
from torch.overrides import has_torch_function


def define(
    name: str, parameters: str, results: int, real: Callable[..., Any], fake: Callable[..., Any]
) -> Any:
    """This takes a few microseconds a call less than `torch.library.custom_op`."""
    torch.library.define(f"fused_softmax::{name}", f"({parameters}) -> ({', '.join(['Tensor'] * results)})")
    torch.library.impl(f"fused_softmax::{name}", "default", real)
    torch.library.register_fake(f"fused_softmax::{name}", fake)
    return getattr(torch.ops.fused_softmax, name).default


_USUAL_KEYS = ["BackendSelect", "ADInplaceOrView"]
_USUAL_KEYS += [f"{role}{device}" for role in ("", "Autograd", "Autocast") for device in ("CPU", "CUDA")]
_UNUSUAL = ~functools.reduce(
    operator.or_, (DispatchKeySet(getattr(DispatchKey, key)).raw_repr() for key in _USUAL_KEYS)
)


def is_unobserved(*tensors: Tensor) -> bool:
    """Whether nothing but autograd cares about a call. Modes, transforms and tracers all show as keys."""
    if torch.compiler.is_compiling() or profiler._is_profiler_enabled or has_torch_function(tensors):
        return False
    keys = torch._C._dispatch_tls_local_include_set().raw_repr()
    for tensor in tensors:
        keys |= torch._C._dispatch_keys(tensor).raw_repr()
    return not keys & _UNUSUAL


def is_inference(*values: Any) -> bool:
    """Whether these are tensors, and nothing cares about a call on them, not even autograd or autocast."""
    for value in values:
        if not isinstance(value, Tensor):
            return False
    if not is_unobserved(*values) or torch._C._is_any_autocast_enabled() or forward_ad._current_level >= 0:
        return False
    return not (torch.is_grad_enabled() and torch._C._any_requires_grad(*values))


class Op:
    """A custom op that skips the dispatcher where it can, since that takes as long as summing a megabyte."""

    def __init__(
        self, name: str, parameters: str, real: Callable[..., Any], fake: Callable[..., Any], results: int = 1
    ) -> None:
        self.overload, self.real = define(name, parameters, results, real, fake), real
        kinds = (parameter.split()[0] for parameter in parameters.split(", "))
        self._tensors = [
            i for i, kind in enumerate(kinds) if kind.startswith("Tensor") and kind != "Tensor[]"
        ]
        self._recorded = self.overload

    def __call__(self, *arguments: Any) -> Any:
        """Takes all the arguments, those with defaults too."""
        tensors = [arguments[i] for i in self._tensors if arguments[i] is not None]
        if not is_unobserved(*tensors):
            return self.overload(*arguments)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors):
            return self._recorded(*arguments)
        return self.real(*arguments)

    def register_autograd(self, save: Callable[..., None], gradients: Callable[..., Any]) -> None:
        torch.library.register_autograd(self.overload, gradients, setup_context=save)

        def forward(ctx: Any, *arguments: Any) -> Any:
            output = self.real(*arguments)
            save(ctx, arguments, output)
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(gradients)}
        function: Any = type(self.overload.name().replace("::", "_"), (torch.autograd.Function,), methods)
        # Function.apply itself only adds the care for transforms, which never come this way.
        self._recorded = super(torch.autograd.Function, function).apply  # type: ignore[misc]


def _refuse(grad: Tensor, message: str) -> NoReturn:
    raise NotImplementedError(message)


# As an op, this raises when a gradient is computed, not when torch.compile merely traces one.
refuse = define(
    "refuse",
    "Tensor grad, str message",
    1,
    _refuse,
    lambda grad, message: grad.new_empty((), dtype=torch.float32),
)
