"""The command line: `python -m fused_softmax info`, `check`, `compile`, `clear` and `tune`."""

import argparse
import os
import re
import tempfile
from collections.abc import Callable

import torch

from fused_softmax.runtime.cache.disk import cache_directory, entry_sizes, make_writable
from fused_softmax.runtime.targets import Gpu, device_arch, target_of
from fused_softmax.runtime.tuning.tables import TableError, table_path
from fused_softmax.tools.check import Checker, all_families
from fused_softmax.tools.info import report
from fused_softmax.tools.isolation import compile_all
from fused_softmax.tools.precompile import usual_kernels
from fused_softmax.tools.tuner import Tuner, all_cases, winner

_DTYPES = ("bfloat16", "float16", "float32")
_SHAPES = [(4096, 1024), (4096, 50257)]  # attention's scores, and GPT-2's logits
_MAX_TIMEOUT = 86400  # seconds


def _architecture(arch: str) -> str:
    try:
        return Gpu.named(arch).arch
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def info(options: argparse.Namespace) -> None:
    """Shows the devices, compilers, SIMD level, cache and tuning table in use."""
    print(*report(), sep="\n")


def check(options: argparse.Namespace) -> None:
    """Runs each family of kernels against float64, and ends with a verdict and a report for a bug."""
    families = [family for family in all_families() if options.only in family.name]
    if not families:
        raise SystemExit(f"--only {options.only!r} matches no family: try softmax, attention or decode")
    if not 0 < options.timeout <= _MAX_TIMEOUT:
        raise SystemExit(f"--timeout must be over 0 and at most {_MAX_TIMEOUT} seconds")
    uses_gpu = torch.cuda.is_available() and not options.emulate
    device = options.device or torch.device("cuda" if uses_gpu else "cpu")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise SystemExit(f"PyTorch finds no GPU {device}: pass --device cpu, or --emulate sm_90a")
    try:
        passed = Checker(device, options.emulate, options.timeout).check(families)
    except (RuntimeError, ValueError) as error:  # the device, or a setting, is refused
        raise SystemExit(f"FAILED: {error}") from None
    if not passed:
        raise SystemExit(1)


def _device(name: str) -> torch.device:
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", name):
        raise argparse.ArgumentTypeError(f"must be cpu, cuda or cuda:INDEX, not {name!r}")
    return torch.device(name)


def precompile(options: argparse.Namespace) -> None:
    """Compiles softmax, log_softmax, cross-entropy and attention, with gradients, on all cores."""
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        make_writable(cache_directory())
        is_present = device in ("cpu", "cuda")
        target = target_of(torch.device(device)) if is_present else Gpu.named(device_arch(device))
        model = {name: getattr(options, name) for name in ("causal", "window", "softcap", "sinks", "paged")}
        dtype = getattr(torch, options.dtype)
        specs = usual_kernels(target, dtype, options.rows or _SHAPES, options.head_dims, **model)
    except OSError as error:
        raise SystemExit(f"{error}: set FUSED_SOFTMAX_CACHE to a folder that can be written") from None
    except (RuntimeError, ValueError) as error:
        raise SystemExit(str(error)) from None
    failures = compile_all(target, specs)
    if failures:
        raise SystemExit("\n".join({failure.reason for failure in failures.values()}))
    print(f"{len(specs)} {options.dtype} kernels for {target} are in {cache_directory()}")


def clear(options: argparse.Namespace) -> None:
    """Removes the compiled kernels from the cache. Tuning tables and other files stay."""
    sizes = entry_sizes()
    try:
        for path in sizes:
            path.unlink(missing_ok=True)
    except OSError as error:
        raise SystemExit(f"{error}: run this as the user who owns the cache") from None
    print(f"Removed {len(sizes)} entries, {sum(sizes.values()) / 1e6:.0f} MB, from {cache_directory()}")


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
    failed = [case for case, outcomes in results.items() if winner(outcomes) is None]
    if failed:
        raise SystemExit(f"No candidate passed for: {'; '.join(failed)}")
    if options.emulate:
        print("This was a rehearsal: nothing is stored")
    else:
        print(f"Stored in {table_path(tuner.gpu.name)}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m fused_softmax")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, run: Callable[[argparse.Namespace], None]) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        command.set_defaults(run=run)
        return command

    add("info", info)
    add("clear", clear)

    command = add("check", check)
    place = command.add_mutually_exclusive_group()
    place.add_argument(
        "--device", type=_device, help="cpu, cuda or cuda:INDEX; by default a GPU, if there is one"
    )
    place.add_argument(
        "--emulate", type=_architecture, metavar="ARCH", help="check a GPU's kernels in the emulator"
    )
    command.add_argument("--only", default="", metavar="TEXT", help="the families whose name has this text")
    command.add_argument(
        "--timeout", type=float, default=Checker.timeout, metavar="SECONDS", help="for each family"
    )

    command = add("compile", precompile)
    command.add_argument(
        "--device", help="cpu, cuda, or an architecture such as sm_90a; by default this machine's GPU or CPU"
    )
    command.add_argument("--dtype", choices=_DTYPES, default="bfloat16")
    command.add_argument(
        "--rows",
        type=int,
        nargs=2,
        action="append",
        metavar=("COUNT", "WIDTH"),
        help=f"a shape for the row operations; repeat it for several; by default {_SHAPES}",
    )
    command.add_argument(
        "--head-dims", type=int, nargs="*", default=[64, 128], metavar="DIM", help="by default 64 and 128"
    )
    model = command.add_argument_group("attention's options, as the model passes them")
    model.add_argument("--causal", action="store_true", help="by default, both causal and full attention")
    model.add_argument("--window", type=int, nargs=2, default=(-1, -1), metavar=("LEFT", "RIGHT"))
    model.add_argument("--softcap", type=float, default=0.0, metavar="CAP")
    model.add_argument("--sinks", action="store_true", help="a learnable_sink")
    model.add_argument("--paged", action="store_true", help="a block_table, besides a contiguous KV cache")

    command = add("tune", tune)
    command.add_argument("--only", default="", metavar="TEXT", help="the cases whose name has this text")
    command.add_argument("--dtype", choices=_DTYPES, default="bfloat16")
    command.add_argument("--emulate", type=_architecture, help="rehearse on tiny problems, without a GPU")

    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
