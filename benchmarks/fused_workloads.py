"""`fuse_rows` beside `torch.compile` of the same functions, and a fused softmax beside our own."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import fused_softmax
from benchmarks import row_functions
from benchmarks.workload import OURS, PYTORCH, Entry, Setting, Workload, compiled, gradient


def functions(setting: Setting) -> Iterator[Entry]:
    shape = setting.sized((64, 128256), (4096, 128256), (2, 5000))
    size = " x ".join(map(str, shape))
    for name in row_functions.FUNCTIONS:
        yield Entry(name, size, partial(fused, name, False, shape, setting))
        yield Entry(f"{name} and backward", size, partial(fused, name, True, shape, setting))
    for rows in (shape[0], 4 * shape[0]):  # the second shows how much of the difference is a fixed cost
        yield Entry(
            "fused softmax", f"{rows} x {shape[1]}", partial(plain_softmax, (rows, shape[1]), setting)
        )


def fused(name: str, backward: bool, shape: tuple[int, int], setting: Setting) -> Workload:
    """Only the logits get a gradient, as in training."""
    function: Callable[..., Tensor] = row_functions.FUNCTIONS[name]
    logits, *others = row_functions.arguments_for(name, setting.randn(*shape))
    result = function(logits, *others)
    moved = logits.nbytes + result.nbytes + sum(x.nbytes for x in others)

    def in_float32(*tensors: Tensor) -> Tensor:
        return function(*(x.float() if x.is_floating_point() else x for x in tensors)).to(result.dtype)

    def call_of(side: Callable[..., Tensor]) -> Callable[[], Tensor]:
        if backward:
            return partial(gradient, lambda x: side(x, *others), dout, logits)
        return partial(side, logits, *others)

    dout = torch.randn_like(result)
    calls = {OURS: fused_softmax.fuse_rows(function), PYTORCH: function, "compiled": compiled(function)}
    peers = {peer: call_of(side) for peer, side in calls.items()}
    moved = 2 * moved + logits.nbytes if backward else moved
    return Workload(peers.pop(OURS), peers, exact=call_of(in_float32), bytes=moved, rounds=5)


def plain_softmax(shape: tuple[int, int], setting: Setting) -> Workload:
    x = setting.randn(*shape)
    peers = {PYTORCH: partial(row_functions.softmax, x), "our softmax": partial(fused_softmax.softmax, x)}
    ours = partial(fused_softmax.fuse_rows(row_functions.softmax), x)
    return Workload(ours, dict(peers), bytes=2 * x.nbytes, rounds=31)
