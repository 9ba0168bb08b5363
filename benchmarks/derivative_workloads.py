"""Attention's forward mode and a gradient penalty, beside PyTorch's math back end, which alone has them."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from attention import scaled_dot_product_attention
from benchmarks.attention_workloads import Shape
from benchmarks.workload import PYTORCH, Entry, Setting, Workload

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
Derivative = Callable[[Attend, list[Tensor]], Tensor]  # of q, k, v and their tangents

_LONGER = 10  # times the tokens, at which the peak memory is measured again


def tangent(attend: Attend, tensors: list[Tensor]) -> Tensor:
    return torch.func.jvp(attend, tuple(tensors[:3]), tuple(tensors[3:]))[1]


def gradient_penalty(attend: Attend, tensors: list[Tensor]) -> Tensor:
    """The gradient of the squared norm of a gradient. The first loss is not linear, as a critic's is not."""
    leaves = [x.detach().requires_grad_() for x in tensors[:3]]
    slopes = torch.autograd.grad(attend(*leaves).square().sum(), leaves, create_graph=True)
    return torch.autograd.grad([slope.square().sum() for slope in slopes], leaves)[0]


# Each with its matrix products, of which the forward pass has two.
_DERIVATIVES: dict[str, tuple[Derivative, int]] = {
    "JVP": (tangent, 6),
    "gradient penalty": (gradient_penalty, 28),
}


def derivatives(setting: Setting) -> Iterator[Entry]:
    shapes = setting.sized(
        cpu=[Shape(1, 4096, 2, 64), Shape(1, 4096, 1, 128)],
        gpu=[Shape(1, 4096, 16, 64), Shape(1, 4096, 16, 128)],
        tiny=[Shape(1, 70, 1, 64)],
    )
    for name, (derivative, products) in _DERIVATIVES.items():
        for shape in shapes:
            yield Entry(name, str(shape), partial(_workload, derivative, products, shape, setting))
        one_head = shapes[0]._replace(heads=1)
        yield Entry(
            f"{name}'s memory", str(one_head), partial(_memory, derivative, products, one_head, setting)
        )


def _math(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k, v)


def _tensors(shape: Shape, setting: Setting) -> list[Tensor]:
    """They are no views of one tensor, because forward mode would allocate all of that for each tangent."""
    return [setting.randn(shape.batch, shape.heads, shape.length, shape.dim) for _ in range(6)]


def _workload(derivative: Derivative, products: int, shape: Shape, setting: Setting) -> Workload:
    tensors = _tensors(shape, setting)
    q, k, v = tensors[:3]
    return Workload(
        partial(derivative, scaled_dot_product_attention, tensors),
        {PYTORCH: partial(derivative, _math, tensors)},
        flops=2 * products * q.numel() * shape.length,
        rounds=5,
        reports_memory=True,
        yardsticks={"our forward": partial(scaled_dot_product_attention, q, k, v)},
    )


def _memory(derivative: Derivative, products: int, shape: Shape, setting: Setting) -> Workload:
    """Our call beside itself on a longer sequence, whose scores PyTorch could not hold."""
    longer = _tensors(shape._replace(length=_LONGER * shape.length), setting)
    yardstick = partial(derivative, scaled_dot_product_attention, longer)
    workload = _workload(derivative, products, shape, setting)
    return replace(workload, rounds=1, yardsticks={f"ours at {_LONGER} times the tokens": yardstick})
