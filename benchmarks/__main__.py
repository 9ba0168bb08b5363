"""Prints our time and PyTorch's for each workload, on the GPU if there is one."""

import argparse

import torch
from tabulate import tabulate

from benchmarks.timing import default_device, describe, median_seconds
from benchmarks.workloads import standard
from fused_softmax.reference import relative_error


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", type=torch.device, default=default_device())
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="time the workloads whose name has this text"
    )
    options = parser.parse_args()
    device = options.device

    print(describe(device), flush=True)
    table = []
    for dtype in (torch.float16 if device.type == "cuda" else torch.float32, torch.bfloat16):
        for work in standard(dtype, device):
            if options.only not in work.name:
                continue
            if relative_error(work.ours(), work.pytorch()) > torch.finfo(dtype).eps ** 0.5:
                raise SystemExit(
                    f"{work.name} in {dtype}: the two sides disagree, so their times mean nothing"
                )
            ours, pytorch = median_seconds([work.ours, work.pytorch], device)
            table.append(
                (work.name, str(dtype).removeprefix("torch."), ours * 1e3, pytorch * 1e3, pytorch / ours)
            )
    if not table:
        parser.error(f"--only {options.only!r} matches no workload: try softmax or attention")
    print(tabulate(table, ("Work", "dtype", "Ours, ms", "PyTorch, ms", "Speed-up"), "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
