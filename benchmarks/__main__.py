"""Checks the kernels, then times them beside every peer that is present. It uses the GPU if there is one."""

import argparse
from datetime import datetime
from pathlib import Path

import torch

from benchmarks.machine import default_device, describe
from benchmarks.parts import PARTS, Run
from benchmarks.results import Results
from benchmarks.workload import Setting


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", type=torch.device, default=default_device())
    parser.add_argument(
        "--part", choices=PARTS, action="append", help="repeat it for several; by default all"
    )
    parser.add_argument("--only", default="", metavar="TEXT", help="the workloads whose name has this text")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("build/benchmarks", f"{datetime.now():%Y%m%d-%H%M%S}"),
        help="the folder for the results; what it already holds is not measured again",
    )
    parser.add_argument(
        "--rehearse", action="store_true", help="run the GPU's parts, tiny, under the emulator"
    )
    options = parser.parse_args()

    setting = Setting(
        torch.device("cpu") if options.rehearse else options.device, torch.bfloat16, options.rehearse
    )
    torch.manual_seed(0)
    with setting.active():
        machine = describe(setting.device)
        if options.rehearse:
            machine = f"Emulated, so no time means anything. {machine}"
        print(machine, flush=True)
        results = Results(options.out, machine)
        unfinished = []
        for part in (part for part in PARTS if part in (options.part or PARTS)):
            if not Run(setting, options.only, results).part(part):
                unfinished.append(part)
            table = results.report(part)
            if table:
                print(f"\n{table}", flush=True)

    if not results.data["timed"] and not results.data["passed"] and not unfinished:
        parser.error(f"--only {options.only!r} matches no workload: try softmax, sum, attention or flex")
    print(f"\n{len(results.data['passed'])} checks passed. The results are in {options.out}")
    if unfinished:
        raise SystemExit(f"Time ran out in {', '.join(unfinished)}: run it again with --out {options.out}")


if __name__ == "__main__":
    main()
