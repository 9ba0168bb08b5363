"""Times a process's first call, with an empty cache and with a full one. It needs no GPU.

For a GPU, the kernels are compiled or read as for a real device, but not launched. The clock starts after
`import torch, attention`. `--against` names a checkout of another version, which is timed in turn.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tabulate import tabulate

CALLS = {
    "attention, forward and backward": "flash_attn_func(q, q, q, causal=True).backward(q.detach())",
    "softmax": "softmax(x)",
}
# A text, because the other checkout runs it too.
_PROGRAM = """
import sys, time, torch
from attention import flash_attn_func
from fused_softmax import softmax
from fused_softmax.runtime.targets import Gpu, cpu_stand_in

class Idle(Gpu):
    def load(self, spec):
        super().load(spec)
        return lambda arguments: lambda tensors: None

if sys.argv[1] != "cpu":
    cpu_stand_in.set(Idle.named(sys.argv[1]))
x = torch.randn(4096, 1024).bfloat16()
q = torch.randn(1, 512, 4, 128).bfloat16().requires_grad_()
(q * 2).backward(q.detach())  # PyTorch's own first backward imports much
start = time.perf_counter()
{call}
print(time.perf_counter() - start)
"""


def cold_and_warm(checkout: Path, device: str, call: str) -> tuple[float, ...]:
    with tempfile.TemporaryDirectory() as cache:
        settings = os.environ | {"FUSED_SOFTMAX_CACHE": cache, "FUSED_SOFTMAX_QUIET": "1"}
        command = [sys.executable, "-c", _PROGRAM.format(call=call), device]
        return tuple(float(subprocess.check_output(command, cwd=checkout, env=settings)) for _ in range(2))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.first_call", description=__doc__)
    parser.add_argument("--devices", nargs="+", default=["sm_90a", "sm_80", "cpu"], metavar="ARCH")
    parser.add_argument("--only", default="", metavar="TEXT", help="the calls whose name has this text")
    parser.add_argument("--against", type=Path, metavar="FOLDER")
    parser.add_argument("--runs", type=int, default=3, help="the table has their median")
    options = parser.parse_args()
    checkouts = [Path(__file__).parents[1], *filter(None, [options.against])]
    rows = []
    for device in options.devices:
        for name in (name for name in CALLS if options.only in name):
            runs = [
                [seconds for each in checkouts for seconds in cold_and_warm(each, device, CALLS[name])]
                for _ in range(options.runs)
            ]
            medians = [statistics.median(column) for column in zip(*runs, strict=True)]
            speed_ups = [medians[2] / medians[0]] if options.against else []
            rows.append([device, name, *medians, *speed_ups])
    headers = ["Device", "Call", "Cold, s", "Warm, s"]
    if options.against:
        headers += ["Other's cold, s", "Other's warm, s", "Cold speed-up"]
    print(tabulate(rows, headers, "github", ".2f"))


if __name__ == "__main__":
    main()
