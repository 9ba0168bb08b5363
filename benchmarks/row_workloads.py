"""Softmax, cross-entropy, reductions and scans, beside PyTorch and the GPU libraries."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fused_softmax
from benchmarks import peers
from benchmarks.workload import PYTORCH, Entry, Setting, Workload, compiled, gradient
from fused_softmax import reference
from fused_softmax.rows.operations.reductions import REDUCTIONS

_BACKWARD = " and backward"
_GPU_ELEMENTS = 2**27  # several times the largest L2
Shape = tuple[int, ...]  # dimension 1 is reduced


def softmaxes(op: str, setting: Setting) -> Iterator[Entry]:
    widths = sorted([*(2**power for power in range(10, 19)), 50257, 128256])
    gpu: list[Shape] = [(_GPU_ELEMENTS // width, width) for width in widths]
    cpu: list[Shape] = [(512, 1024), (4096, 1024), (64, 50257), (32, 128256), (4096, 4096), (256, 128256)]
    return _entries([op, op + _BACKWARD], setting.sized(cpu, gpu, [(2, 50257)]), setting)


def losses(setting: Setting) -> Iterator[Entry]:
    names = [
        op + suffix for op in ("masked softmax", "logsumexp", "cross_entropy") for suffix in ("", _BACKWARD)
    ]
    return _entries(names[-1:] if setting.rehearses else names, _usual_shapes(setting), setting)


def reductions(setting: Setting) -> Iterator[Entry]:
    names = [*(op for op in REDUCTIONS if op != "logsumexp"), "cumsum", "cumprod"]
    return _entries(names[:1] if setting.rehearses else names, _usual_shapes(setting), setting)


def rows(name: str, shape: Shape, setting: Setting, transposed: bool = False) -> Workload:
    op = name.removesuffix(_BACKWARD)
    x = setting.randn(*shape[::-1]).T if transposed else setting.randn(*shape)
    x = x.sign() if op.endswith("prod") else x  # other products vanish, through slow denormals
    ours, pytorch = _sides(op, x)
    others = {PYTORCH: pytorch}
    if op in ("softmax", "log_softmax"):
        others["compiled"] = compiled(pytorch)
        if setting.on_gpu:
            others |= peers.softmax(op, with_backward=name != op)
    result = pytorch(x)
    moved = x.nbytes + result.nbytes
    if name != op:
        dout = torch.randn_like(result)
        ours = partial(gradient, ours, dout)
        others = {n: partial(gradient, f, dout) for n, f in others.items()}
        moved += 2 * x.nbytes + dout.nbytes
    calls = {peer: partial(function, x) for peer, function in others.items()}
    return Workload(partial(ours, x), dict(calls), lambda: others[PYTORCH](x.double()), bytes=moved)


def _usual_shapes(setting: Setting) -> list[Shape]:
    """The shapes to time: a megabyte, usual rows, a vocabulary, few wide rows, and a middle dimension."""
    many = 32 if setting.on_gpu else 1
    batches = [(4096, 1024), (64, 50257), (2, 2**21), (4, 256, 4096)]
    return [(2, 1024)] if setting.rehearses else [(512, 1024), *((n * many, *rest) for n, *rest in batches)]


def _entries(names: list[str], shapes: list[Shape], setting: Setting) -> Iterator[Entry]:
    for name in names:
        for shape in shapes:
            yield Entry(name, " x ".join(map(str, shape)), partial(rows, name, shape, setting))


def _sides(op: str, x: Tensor) -> tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]:
    if op == "cross_entropy":  # not the mean, whose gradient underflows in float16
        target = torch.randint_like(x[:, 0], x.shape[1], dtype=torch.int64)
        options: dict[str, Any] = {"target": target, "reduction": "none"}
        return partial(fused_softmax.cross_entropy, **options), partial(F.cross_entropy, **options)
    if op == "masked softmax":
        seen = torch.rand_like(x[:1]) < 0.9
        hidden = ~seen
        return (
            lambda x: fused_softmax.softmax(x, 1, scale=0.125, mask=seen),
            lambda x: torch.softmax((x * 0.125).masked_fill_(hidden, -torch.inf), 1),
        )
    pytorch = reference.PYTORCH[op]
    if op in REDUCTIONS:
        return lambda x: fused_softmax.reduce(x, op, 1), lambda x: pytorch(x, 1)
    if op.startswith("cum"):
        return lambda x: fused_softmax.scan(x, op.removeprefix("cum"), 1), lambda x: pytorch(x, 1)
    return lambda x: getattr(fused_softmax, op)(x, 1), lambda x: pytorch(x, 1)
