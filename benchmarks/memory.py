"""The peak memory of `linear_cross_entropy` with a derivative, at 8k tokens and at ten times as many."""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch

from benchmarks.machine import default_device, describe
from fused_softmax import linear_cross_entropy

_CLASSES = 2**17

Loss = Callable[..., torch.Tensor]
Leaves = tuple[torch.Tensor, torch.Tensor]  # the hidden states and the weight


def peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    """Returns the peak of the memory that the call's own tensors hold."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(accumulate(changes, initial=0))


def _backward(loss: Loss, leaves: Leaves) -> object:
    return torch.autograd.grad(loss(*leaves), leaves)


def _jvp(loss: Loss, leaves: Leaves) -> object:
    return torch.func.jvp(loss, leaves, leaves)


def _hvp(loss: Loss, leaves: Leaves) -> object:
    grads = torch.autograd.grad(loss(*leaves), leaves, create_graph=True)
    return torch.autograd.grad(grads, leaves, leaves)


# Each, and how many gradients of every input it makes. The inputs serve as their own directions.
_DERIVATIVES = {"backward": (_backward, 1), "jvp": (_jvp, 0), "hvp": (_hvp, 2)}


def beyond_gradients(
    tokens: int,
    classes: int,
    features: int,
    dtype: torch.dtype,
    device: torch.device,
    derivative: str = "backward",
) -> int:
    x, weight = (torch.randn(rows, features, dtype=dtype, device=device) for rows in (tokens, classes))
    leaves = x.requires_grad_(), weight.mul_(features**-0.5).requires_grad_()
    loss = partial(linear_cross_entropy, target=torch.randint(classes, (tokens,), device=device))
    differentiate, gradients = _DERIVATIVES[derivative]
    return peak_bytes(lambda: differentiate(loss, leaves), device) - gradients * (x.nbytes + weight.nbytes)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--features", type=int, default=256)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--derivative", choices=list(_DERIVATIVES), default="backward")
    parser.add_argument("--tokens", type=int, nargs="+", default=[8192, 81920])
    options = parser.parse_args()
    device = default_device()
    dtype = getattr(torch, options.dtype)
    print(describe(device))
    for tokens in options.tokens:
        extra = beyond_gradients(tokens, _CLASSES, options.features, dtype, device, options.derivative)
        logits = tokens * _CLASSES
        share = extra / logits / dtype.itemsize
        print(
            f"{tokens} tokens: {extra / 2**20:.0f} MiB beyond inputs and gradients, {share:.1%} of the logits"
        )


if __name__ == "__main__":
    main()
