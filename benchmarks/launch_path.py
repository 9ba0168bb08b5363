"""Times the host's side of small GPU calls, against a driver that does nothing. It needs no GPU.

It covers our Python and PyTorch's CPU allocator. A real driver adds its own.
"""

import argparse
from collections.abc import Callable
from functools import partial
from unittest import mock

import torch
from tabulate import tabulate

from attention import flash_attn_func, flash_attn_with_kvcache
from benchmarks import fake_driver
from benchmarks.corners import growing_caches, in_turn
from fused_softmax import cross_entropy, softmax
from fused_softmax.runtime.launching.cuda import driver, loader
from fused_softmax.runtime.targets import Gpu, cpu_stand_in
from fused_softmax.tools.precompile import kernels_of
from fused_softmax.tools.timing import median_seconds

_CPU_INDEX = -1  # what `get_device` says of a CPU tensor


def small_calls() -> dict[str, Callable[[], object]]:
    x, q, cache = (torch.zeros(shape).bfloat16() for shape in ((1, 64), (1, 1, 9, 64), (1, 4096, 3, 64)))
    short = cache[:, :16]
    lengths = torch.tensor([15], dtype=torch.int32)
    decode = partial(flash_attn_with_kvcache, cache_seqlens=lengths)
    new = cache[:, :1].clone()
    steps = [(q, *views) for views in growing_caches(cache, cache)]
    return {
        "softmax": partial(softmax, x),
        "cross_entropy": partial(cross_entropy, x, torch.tensor([3])),
        "flash_attn_func, 1 query": partial(flash_attn_func, q, short, short),
        "flash_attn_func, 1 query, at a new length": in_turn(flash_attn_func, steps),
        "flash_attn_func, 16 queries": partial(flash_attn_func, short, short, short),
        "flash_attn_with_kvcache": partial(decode, q, short, short),
        "flash_attn_with_kvcache, split-KV": partial(decode, q, cache, cache),
        "flash_attn_with_kvcache, split-KV and an append": partial(decode, q, cache, cache, new, new),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.launch_path", description=__doc__)
    parser.add_argument("--arch", default="sm_90a")
    parser.add_argument("--only", default="", metavar="TEXT", help="the calls whose name has this text")
    options = parser.parse_args()
    gpu = Gpu.named(options.arch)
    fake_driver.add_device(fake_driver.load(), _CPU_INDEX, gpu)  # before anything loads a real driver
    calls = {name: call for name, call in small_calls().items() if options.only in name}
    kernels = [len(kernels_of(call, gpu)) for call in calls.values()]
    cpu_stand_in.set(gpu)
    # As on a thread that has used the GPU, the device's context is current. The stream is the default one.
    with (
        driver.in_primary_context(_CPU_INDEX),
        mock.patch.object(loader, "current_stream_getter", lambda: {_CPU_INDEX: 0}.get),
    ):
        seconds = median_seconds([*calls.values()], torch.device("cpu"))
    micros = [1e6 * each for each in seconds]
    print(
        tabulate(
            zip(calls, kernels, micros, strict=True), ["Call", "Our kernels", "Host, us"], "github", ".1f"
        )
    )


if __name__ == "__main__":
    main()
