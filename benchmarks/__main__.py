"""Prints our time and PyTorch's for each workload, on the GPU if there is one."""

import argparse
from functools import partial
from typing import Any

import torch
from tabulate import tabulate

from benchmarks import attention_workloads, flex_workloads, row_workloads
from benchmarks.timing import default_device, describe
from fused_softmax.runtime.spec import dtype_name

Table = list[dict[str, Any]]


def time_rows(only: str, dtype: torch.dtype, device: torch.device) -> Table:
    def cell(name: str, shape: tuple[int, ...]) -> str:
        ours, pytorch = row_workloads.rows(name, shape, dtype, device).milliseconds(dtype, device)
        return f"{pytorch / ours:.2f} ({ours:.2f})"

    return [
        {f"Speed-up (our ms), {dtype_name(dtype)}": name}
        | {" x ".join(map(str, shape)): cell(name, shape) for shape in row_workloads.shapes(device)}
        for name in row_workloads.NAMES
        if only in name
    ]


def time_attention(workloads: Any, only: str, dtype: torch.dtype, device: torch.device) -> Table:
    table = []
    for work in workloads.standard(dtype, device):
        if only in work.name:
            ours, pytorch = work.milliseconds(dtype, device)
            times = {"Ours, ms": ours, "PyTorch, ms": pytorch, "Speed-up": pytorch / ours}
            table.append({f"Work, {dtype_name(dtype)}": work.name} | times)
    return table


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", type=torch.device, default=default_device())
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="time the workloads whose name has this text"
    )
    options = parser.parse_args()
    device = options.device

    print(describe(device), flush=True)
    matched = False
    for family in (
        time_rows,
        partial(time_attention, attention_workloads),
        partial(time_attention, flex_workloads),
    ):
        for dtype in (torch.float16 if device.type == "cuda" else torch.float32, torch.bfloat16):
            if table := family(options.only, dtype, device):
                print("", tabulate(table, "keys", "github", floatfmt=".2f"), sep="\n", flush=True)
                matched = True
    if not matched:
        parser.error(f"--only {options.only!r} matches no workload: try softmax, sum, attention or flex")


if __name__ == "__main__":
    main()
