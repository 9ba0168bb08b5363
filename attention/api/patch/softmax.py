"""Replaces the kernels under PyTorch's `softmax` and `log_softmax`, and under their gradients."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor

from attention.api.patch.replacement import Arguments, Replacement, why_unreadable
from fused_softmax.checks import FLOATS, check_dim
from fused_softmax.rows import ops
from fused_softmax.runtime.pytorch.dispatch import call
from fused_softmax.runtime.pytorch.op import OpCall


def _why_not_rows(x: Tensor, dim: int) -> str | None:
    if x.dtype not in FLOATS:
        return f"the input is {x.dtype}"
    rank = max(x.dim(), 1)
    if not -rank <= dim < rank:
        return "dim is out of range"
    return None


def _why_not_forward(arguments: Arguments) -> str | None:
    x = arguments["self"]
    if arguments["half_to_float"] and not (x.is_cuda and x.dtype == torch.float16):
        return "half_to_float is set for another input than float16 on a GPU"
    return why_unreadable([x]) or _why_not_rows(x, arguments["dim"])


def _forward(name: str, arguments: Arguments) -> Tensor:
    x = arguments["self"]
    dtype = torch.float32 if arguments["half_to_float"] else x.dtype
    return call(_forward_call, {"x": x}, name, arguments["dim"], dtype)


def _forward_call(name: str, dim: int, dtype: torch.dtype, x: Tensor) -> OpCall:
    no_options = dict(mask=None, bias=None, scale=1.0, causal=False)
    return ops.softmax, dict(x=x, op=name, dim=check_dim(dim, x.dim()), dtype=dtype, **no_options)


def _why_not_backward(arguments: Arguments) -> str | None:
    grad = arguments["grad_output"]
    output = arguments["output"]
    reason = why_unreadable([grad, output])
    if reason is not None:
        return reason
    if grad.shape != output.shape or grad.dtype != output.dtype:
        return "the gradient and the output differ in shape or dtype"
    was_widened = grad.is_cuda and (arguments["input_dtype"], grad.dtype) == (torch.float16, torch.float32)
    if arguments["input_dtype"] != grad.dtype and not was_widened:
        return "the gradient and the input differ in dtype"
    return _why_not_rows(output, arguments["dim"])


def _backward(name: str, arguments: Arguments) -> Tensor:
    tensors = {"x": arguments["output"], "grad": arguments["grad_output"]}
    return call(_backward_call, tensors, f"{name}_backward", arguments["dim"], arguments["input_dtype"])


def _backward_call(name: str, dim: int, dtype: torch.dtype, x: Tensor, grad: Tensor) -> OpCall:
    dim = check_dim(dim, x.dim())
    return ops.softmax_backward, dict(x=x, op=name, dim=dim, dtype=dtype, grad=grad, scale=1.0)


def _replacements() -> Iterator[Replacement]:
    for name, key in product(("softmax", "log_softmax"), ("CPU", "CUDA")):
        forward = getattr(torch.ops.aten, f"_{name}").default
        backward = getattr(torch.ops.aten, f"_{name}_backward_data").default
        yield Replacement(forward, key, _why_not_forward, partial(_forward, name))
        yield Replacement(backward, key, _why_not_backward, partial(_backward, name))


REPLACEMENTS = list(_replacements())
