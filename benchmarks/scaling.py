"""Measurements that need a fresh process: start-up, and time and memory at ten times the length."""

import json
import resource
import subprocess
import sys
import time
from functools import partial

import torch

from attention import flash_attn_func
from fused_softmax.tools.isolation import Failure, isolated

_START_UP = """
import json, sys, time, torch
x = torch.randn(1, 64, 2, 64)
start = time.perf_counter()
import attention, fused_softmax
fused_softmax.softmax(x), attention.flash_attn_func(x, x, x)
print(json.dumps([time.perf_counter() - start, list(sys.modules)]))
"""


def start_up() -> tuple[float, list[str]]:
    """The seconds beyond `import torch` with a warm cache, and the modules that were imported."""
    runs = [subprocess.check_output([sys.executable, "-c", _START_UP]) for _ in range(3)]
    return min(json.loads(printed) for printed in runs[1:])


def growth(length: int, left: int = -1, threads: int | None = None) -> tuple[float, float]:
    """One head's causal forward and backward: seconds, and peak memory over that of its 8 tensors."""
    work = partial(_train, length, left, threads or torch.get_num_threads())
    isolated(partial(_train, 64, left, 1), 600)  # compiles
    result = isolated(work, 600)
    if isinstance(result, Failure):
        raise RuntimeError(result.reason)
    return result


def _train(length: int, left: int, threads: int) -> tuple[float, float]:
    def step(tokens: int) -> float:
        dout, q, k, v = (
            torch.randn(1, tokens, 1, 128, dtype=torch.bfloat16, requires_grad=True) for _ in range(4)
        )
        start = time.perf_counter()
        torch.autograd.grad(flash_attn_func(q, k, v, causal=True, window_size=(left, 0)), (q, k, v), dout)
        return time.perf_counter() - start

    torch.set_num_threads(threads)
    step(2500)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    seconds = step(length)
    grown_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    tensor_bytes = length * 128 * torch.bfloat16.itemsize
    return seconds, grown_kib * 1024 / (8 * tensor_bytes)


def main() -> None:
    print(f"Importing both packages and making a first call of each: {start_up()[0]:.2f} s")
    short, _ = growth(6554)
    long, memory = growth(65536)
    print(f"65,536 tokens take {long:.1f} s: {long / short:.0f} times as long as a tenth of them")
    print(f"Its peak memory is {memory:.2f} times its inputs, outputs and gradients")


if __name__ == "__main__":
    main()
