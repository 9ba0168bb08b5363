"""Times the host's side of small GPU calls, against a driver that does nothing. It needs no GPU.

It covers our Python, PyTorch's CPU allocator and TileLang's compiled host code. A real driver adds its own.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from tabulate import tabulate

from attention import flash_attn_func, flash_attn_with_kvcache
from benchmarks import fake_driver
from fused_softmax import cross_entropy, softmax
from fused_softmax.runtime.spec import Arguments, Kernel, Launch, Spec
from fused_softmax.runtime.targets import ARCHITECTURES, Gpu, cpu_stand_in
from fused_softmax.tools.timing import median_seconds

bound: list[Spec] = []  # the kernels of the latest call


@dataclass(frozen=True)
class IdleGpu(Gpu):
    def load(self, spec: Spec) -> Kernel:
        import tvm_ffi

        kernel: Any = super().load(spec)
        main, convert = kernel.main, tvm_ffi.get_global_func("testing.nop")

        def bind(arguments: Arguments) -> Launch:
            labelled: list[Any] = []

            def call(*values: Any) -> None:
                # Labelling is slow and no part of a real call, but converting PyTorch's tensors is.
                if not labelled:
                    labelled.extend(map(fake_driver.labelled_as_cuda, values))
                convert(*values)
                main(*labelled)

            kernel.main = call
            bound.append(spec)
            return kernel(arguments)

        return bind


def small_calls() -> dict[str, Callable[[], object]]:
    x, q, cache = (torch.zeros(shape).bfloat16() for shape in ((1, 64), (1, 1, 9, 64), (1, 4096, 3, 64)))
    short, lengths = cache[:, :16], torch.tensor([15], dtype=torch.int32)
    decode, new = partial(flash_attn_with_kvcache, cache_seqlens=lengths), cache[:, :1].clone()
    return {
        "softmax": partial(softmax, x),
        "cross_entropy": partial(cross_entropy, x, torch.tensor([3])),
        "flash_attn_func, 1 query": partial(flash_attn_func, q, short, short),
        "flash_attn_func, 16 queries": partial(flash_attn_func, short, short, short),
        "flash_attn_with_kvcache": partial(decode, q, short, short),
        "flash_attn_with_kvcache, split-KV": partial(decode, q, cache, cache),
        "flash_attn_with_kvcache, split-KV and an append": partial(decode, q, cache, cache, new, new),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.launch_path", description=__doc__)
    parser.add_argument("--arch", choices=ARCHITECTURES, default="sm_90a")
    parser.add_argument("--only", default="", metavar="TEXT", help="the calls whose name has this text")
    options = parser.parse_args()
    if torch.version.cuda:
        parser.error("this PyTorch loads the real CUDA runtime: use a CPU build")
    fake_driver.install()
    cpu_stand_in.set(IdleGpu.named(options.arch))
    calls, kernels = {name: call for name, call in small_calls().items() if options.only in name}, []
    for call in calls.values():
        bound.clear()
        call()
        kernels.append(len(bound))
    micros = [1e6 * each for each in median_seconds(list(calls.values()), torch.device("cpu"))]
    print(
        tabulate(
            zip(calls, kernels, micros, strict=True), ["Call", "Our kernels", "Host, us"], "github", ".1f"
        )
    )


if __name__ == "__main__":
    main()
