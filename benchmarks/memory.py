"""The peak memory of `linear_cross_entropy` with its backward pass, at 8k tokens and at ten times as many."""

import argparse
from collections.abc import Callable
from itertools import accumulate

import torch

from benchmarks.machine import default_device, describe
from fused_softmax import linear_cross_entropy

_CLASSES = 2**17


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


def beyond_gradients(
    tokens: int, classes: int, features: int, dtype: torch.dtype, device: torch.device
) -> int:
    x, weight = (torch.randn(rows, features, dtype=dtype, device=device) for rows in (tokens, classes))
    leaves = x.requires_grad_(), weight.mul_(features**-0.5).requires_grad_()
    target = torch.randint(classes, (tokens,), device=device)
    return (
        peak_bytes(lambda: linear_cross_entropy(*leaves, target).backward(), device)
        - x.nbytes
        - weight.nbytes
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--features", type=int, default=256)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    options = parser.parse_args()
    device = default_device()
    dtype = getattr(torch, options.dtype)
    print(describe(device))
    for tokens in (8192, 81920):
        extra = beyond_gradients(tokens, _CLASSES, options.features, dtype, device)
        logits = tokens * _CLASSES
        share = extra / logits / dtype.itemsize
        print(
            f"{tokens} tokens: {extra / 2**20:.0f} MiB beyond inputs and gradients, {share:.1%} of the logits"
        )


if __name__ == "__main__":
    main()
