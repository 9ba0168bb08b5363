"""The command line: `python -m fused_softmax tune`."""

import argparse
import os
import tempfile

import torch

from fused_softmax.runtime.tables import TableError, table_path
from fused_softmax.runtime.targets import ARCHITECTURES
from fused_softmax.tuning.tuner import Tuner, all_cases, winner


def tune(options: argparse.Namespace) -> None:
    """Times the candidate kernels on the current GPU, and stores the winners for later processes."""
    if not options.emulate and not torch.cuda.is_available():
        raise SystemExit(
            "There is no GPU, and CPU kernels need no tuning. To rehearse, pass --emulate sm_90a"
        )
    cases = [case for case in all_cases(getattr(torch, options.dtype)) if options.only in case.name]
    if not cases:
        raise SystemExit(f"--only {options.only!r} matches no case: try softmax, attention or backward")
    tuner = Tuner(torch.device("cpu" if options.emulate else "cuda"), options.emulate)
    with tempfile.TemporaryDirectory() as scratch:
        if options.emulate:
            os.environ["FUSED_SOFTMAX_TUNING"] = scratch
        try:
            results = tuner.tune(cases)
        except TableError as error:
            raise SystemExit(str(error)) from None
    if failed := [case for case, outcomes in results.items() if not winner(outcomes)]:
        raise SystemExit(f"No candidate passed for: {'; '.join(failed)}")
    print(
        "This was a rehearsal: nothing is stored"
        if options.emulate
        else f"Stored in {table_path(tuner.gpu.name)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m fused_softmax")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("tune", help=tune.__doc__, description=tune.__doc__)
    command.add_argument("--only", default="", metavar="TEXT", help="the cases whose name has this text")
    command.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    command.add_argument("--emulate", choices=ARCHITECTURES, help="rehearse on tiny problems, without a GPU")
    command.set_defaults(run=tune)

    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
