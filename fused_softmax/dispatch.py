"""How both packages enter PyTorch's dispatcher, and when a call can do without it."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet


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


def is_unobserved(*tensors: Tensor | None) -> bool:
    """Whether the dispatcher would only pass the call on, which takes as long as summing a megabyte.

    Modes, transforms and tracers all show as keys: of the thread, or of a tensor.
    """
    if torch.compiler.is_compiling() or torch.autograd.profiler._is_profiler_enabled:
        return False
    keys = torch._C._dispatch_tls_local_include_set().raw_repr()
    for tensor in tensors:
        if tensor is not None:
            if tensor.requires_grad and torch.is_grad_enabled():
                return False
            keys |= torch._C._dispatch_keys(tensor).raw_repr()
    return not keys & _UNUSUAL and not torch.overrides.has_torch_function(tensors)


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
