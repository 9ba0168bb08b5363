"""Compiles the default GPU kernels and the tuner's main candidates, and reports on their SASS."""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from tabulate import tabulate

from attention.plan.gpu.tiles import Storage
from attention.plan.protocols import Program
from attention.tools.tuning import AttentionCase
from benchmarks import flash2, main_loops, mma_loops
from benchmarks.sass import Assembly, assemble, resident_blocks
from fused_softmax import emulate, plan
from fused_softmax.rows.operations.softmax import LOG_SOFTMAX, SOFTMAX
from fused_softmax.rows.specs import CudaRows
from fused_softmax.runtime.spec import Spec
from fused_softmax.runtime.targets import Gpu
from fused_softmax.tools.isolation import Failure, on_all_cores
from fused_softmax.tools.row_cases import RowCase

_ARCHES = ("sm_90a", "sm_80", "sm_86", "sm_89", "sm_100", "sm_120")


def kernels(arch: str) -> Iterator[tuple[str, Spec]]:
    """The kernels to inspect, by name: the defaults, and on Hopper the tuner's other candidates too."""
    gpu = Gpu.named(arch)
    dtype = torch.bfloat16
    is_hopper = arch == "sm_90a"
    for program, storage in (("forward", "dense"), ("backward", "dense"), ("decode", "cached")):
        for dim in (64, 128, 256):
            candidates = list(
                AttentionCase(Program(program), dtype, dim, Storage(storage), False).candidates(gpu).items()
            )
            for number, (name, spec) in enumerate(candidates):
                if number == 0 or (is_hopper and name.startswith("hand")):
                    yield f"{program} {dim}, {name}", spec
        for dim in (64, 128) if is_hopper else ():
            name, spec = next(
                iter(
                    AttentionCase(Program(program), torch.float32, dim, Storage(storage), False)
                    .candidates(gpu)
                    .items()
                )
            )
            yield f"float32 {program} {dim}, {name}", spec
    passes = [(SOFTMAX, False), (LOG_SOFTMAX, False), (SOFTMAX, True), (LOG_SOFTMAX, True)]
    for softmax, is_backward in passes if is_hopper else passes[:1]:
        for cols in (2**power for power in range(10, 19, 2 if is_hopper else 4)):
            case = RowCase(softmax, is_backward, dtype, cols)
            yield f"{case.operation.name} {cols}", case.candidates(gpu)["usual"]
    with emulate(arch):
        yield "softmax 50257", plan("softmax", (4096, 50257), dtype)._spec


def faults(spec: Spec, assembly: Assembly, gpu: Gpu) -> list[str]:
    narrow = sum(count for width, count in assembly.loads.items() if width not in ("16", "TMA"))
    # A row's unaligned ends take one narrow load in each pass, for a full tile and for the last.
    allowed = 0
    if isinstance(spec, CudaRows) and spec.unaligned_ends:
        allowed = 4 if spec.streams else 1
    found = {
        f"it spills {assembly.spilled_bytes} bytes": assembly.spilled_bytes,
        f"its main loop has {narrow} narrow loads": narrow > allowed,
        "it has too much shared memory": assembly.shared_bytes > gpu.shared_bytes,
    }
    return [fault for fault, holds in found.items() if holds] + assembly.complaints


def _line(assembly: Assembly, gpu: Gpu) -> dict[str, object]:
    blocks = resident_blocks(assembly.registers, assembly.threads, assembly.shared_bytes, gpu)
    mix = assembly.mix
    return {
        "Registers": assembly.registers,
        "Spilled": assembly.spilled_bytes,
        "Shared KiB": round(assembly.shared_bytes / 1024),
        "Blocks x warps": f"{blocks} x {assembly.threads // 32}",
        "Loads, by bytes": ", ".join(f"{count} x {width}" for width, count in assembly.loads.most_common()),
        "Main loop": f"{mix.total()}: " + ", ".join(f"{count} {name}" for name, count in mix.most_common(8)),
        "Products": mix["HGMMA"] + mix["HMMA"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.codegen", description=__doc__)
    parser.add_argument("--arch", action="append", help=f"by default {', '.join(_ARCHES)}")
    parser.add_argument("--only", default="", metavar="TEXT", help="the kernels whose name has this text")
    parser.add_argument(
        "--loops", action="store_true", help="only attention's main loops, beside FlashAttention's"
    )
    parser.add_argument(
        "--torch-cuda",
        type=Path,
        default=flash2.INSTALLED_LIBRARY,
        metavar="FILE",
        help="a libtorch_cuda.so, which has FlashAttention 2's kernels; by default the installed PyTorch's",
    )
    options = parser.parse_args()
    failures = []
    arches = options.arch or _ARCHES
    loops = [name for name in main_loops.CASES if options.only in name and main_loops.ARCH in arches]
    mma_arches = [arch for arch in arches if arch in mma_loops.ARCHES]
    mma = [name for name in mma_loops.CASES if options.only in name and mma_arches]
    if options.loops and not (loops or mma):
        parser.error(
            f"--loops has these kernels, on {main_loops.ARCH}: {', '.join(main_loops.CASES)}; "
            f"and on {', '.join(mma_loops.ARCHES)}: {', '.join(mma_loops.CASES)}"
        )
    for arch in () if options.loops else arches:
        gpu = Gpu.named(arch)
        chosen = {name: spec for name, spec in kernels(arch) if options.only in name}
        if not chosen:
            parser.error(f"--only {options.only!r} matches no kernel of {arch}: try forward or softmax")
        table = []
        assemblies = on_all_cores((partial(assemble, spec, arch) for spec in chosen.values()), arch)
        for (name, spec), assembly in zip(chosen.items(), assemblies, strict=True):
            found = [assembly.reason] if isinstance(assembly, Failure) else faults(spec, assembly, gpu)
            failures += [f"{arch}, {name}: {fault}" for fault in found]
            if not isinstance(assembly, Failure):
                table.append({arch: name} | _line(assembly, gpu))
        print(tabulate(table, "keys", "github"), end="\n\n", flush=True)
    if loops:
        text, found = main_loops.report(loops)
        print(text, end="\n\n")
        failures += found
    if mma:
        text, found = mma_loops.report(mma, mma_arches, options.torch_cuda)
        print(text)
        failures += found
    if failures:
        raise SystemExit("\n".join(failures))


if __name__ == "__main__":
    main()
