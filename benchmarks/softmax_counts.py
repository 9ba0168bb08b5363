"""Counts what lets a softmax fill an H100's memory bus, in our SASS and in quack's. Needs no GPU."""

import argparse
import os
import re
import tempfile
import warnings
from dataclasses import dataclass
from importlib import import_module, metadata
from pathlib import Path

import torch
from tabulate import tabulate
from tqdm import tqdm

from benchmarks.listing import Listing
from benchmarks.sass import access_bytes, assemble
from fused_softmax.rows.operations.softmax import SOFTMAX_BACKWARDS, SOFTMAXES
from fused_softmax.rows.plan.tiling import Forced
from fused_softmax.rows.specs import Layout
from fused_softmax.runtime.launching.pages import meta
from fused_softmax.runtime.targets import Gpu
from fused_softmax.tools.row_cases import gpu_kernel

_ARCH = "sm_90a"
_ROWS = 2**16  # enough that no row is split
_WIDTHS = sorted((*(2**power for power in range(6, 19)), 5120, 50257, 128256))
_OPS = ("softmax", "softmax_backward", "log_softmax", "log_softmax_backward")
_QUACK_CLASSES = {"softmax": "Softmax", "softmax_backward": "SoftmaxBackward"}
_QUACK_DTYPES = {"bfloat16": "BFloat16", "float16": "Float16", "float32": "Float32"}


@dataclass(frozen=True)
class Counts:
    """The counts of a kernel in which a thread runs each instruction once."""

    listing: Listing
    threads: int
    cluster: int
    shared_bytes: int
    result_bytes: float  # of a block: less than it has room for, where the tile is wider than the row

    @property
    def instructions(self) -> list[tuple[str, str]]:
        """Opcodes and operands. Only padding and rare paths follow the last exit."""
        found = [(each.opcode, each.operands) for each in self.listing.instructions]
        return found[: max(at for at, (opcode, _) in enumerate(found) if opcode == "EXIT") + 1]

    @property
    def registers(self) -> int:
        return self.listing.registers

    @property
    def spilled_bytes(self) -> int:
        return self.listing.stack_bytes

    @property
    def resident_blocks(self) -> int:
        """The blocks on an SM. Each quarter of one has 16,384 registers, which a warp gets 256 at a time."""
        warps = min(2**14 // (256 * -(-self.registers // 8)), 16) * 4
        shared = (Gpu.named(_ARCH).shared_bytes + 1024) // (self.shared_bytes + 1024)
        return min(warps * 32 // self.threads, shared, 32)

    @property
    def passes(self) -> float:
        """The passes over global memory, the result's included."""
        return 1 + self.moved("LDG") / self.moved("STG")

    @property
    def bytes_in_flight(self) -> float:
        """The bytes that an SM's threads have asked for when each reaches its first wait for a load."""
        pending = set[int]()
        issued = 0
        for opcode, operands in self.instructions:
            registers = [int(number) for number in re.findall(r"\bR(\d+)", operands)]
            size = _bytes(opcode, "LDG")
            read = registers[1:] if size else registers  # a load's first is its destination
            if opcode.startswith("DEPBAR") or pending.intersection(read):
                break
            issued += size
            if opcode.startswith("LDG."):
                pending.update(range(registers[0], registers[0] + -(-size // 4)))
        return self.resident_blocks * self.result_bytes * issued / self.moved("STG")

    @property
    def instructions_per_byte(self) -> float:
        return len(self.instructions) * self.threads / (self.result_bytes * self.passes)

    def moved(self, kind: str) -> int:
        """The bytes that a thread's "LDG" or "STG" instructions move."""
        return sum(_bytes(opcode, kind) for opcode, _ in self.instructions)


def ours(op: str, dtype: str, cols: int, layout: str | None = None) -> Counts | None:
    """Our kernel's counts, or None if it loops over the row. `layout` overrides the planner's."""
    x = meta([_ROWS, cols], getattr(torch, dtype))
    forced = Forced(layout=None if layout is None else Layout(layout))
    spec = gpu_kernel(Gpu.named(_ARCH), (SOFTMAXES | SOFTMAX_BACKWARDS)[op], x, forced)
    if spec.streams:
        return None
    assembly = assemble(spec, _ARCH)
    result_bytes = spec.tile.rows * cols * x.itemsize / spec.cluster
    return Counts(assembly.listing, assembly.threads, spec.cluster, assembly.shared_bytes, result_bytes)


class Quack:
    """quack's kernels. Make it once in a process: its compiler reads the settings on import."""

    def __init__(self, folder: Path) -> None:
        os.environ.update(CUTE_DSL_ARCH=_ARCH, CUTE_DSL_KEEP="cubin", CUTE_DSL_DUMP_DIR=str(folder))
        os.environ.update(CUTE_DSL_NO_CACHE="1", QUACK_CACHE_ENABLED="0")
        import_module("cutlass")  # first, because it turns its own warnings on
        warnings.filterwarnings("ignore", r"cutlass\..* is deprecated")
        self._folder = folder
        self._softmax = import_module("quack.softmax")
        self.version = metadata.version("quack-kernels")

    def counts(self, op: str, dtype: str, cols: int) -> Counts | None:
        """quack's counts, or None where it has no kernel: log_softmax, and rows that end inside a vector."""
        row_bytes = cols * getattr(torch, dtype).itemsize
        if op not in _QUACK_CLASSES or row_bytes % 16:
            return None
        element = getattr(import_module("cutlass"), _QUACK_DTYPES[dtype])
        kernel = getattr(self._softmax, _QUACK_CLASSES[op])(element, cols)
        kernel.compile(*[element] * (2 if op == "softmax" else 3), cols)
        kernel._set_cluster_n()
        (cubin,) = self._folder.glob("*.cubin")
        listing = Listing.of(cubin)
        cubin.unlink()
        threads = kernel._num_threads()
        cluster = kernel.cluster_n
        # Its inputs pass through shared memory. The few bytes for partial results are left out.
        staged = threads * sum(_bytes(each.opcode, "LDGSTS") for each in listing.instructions)
        rows = threads // kernel._threads_per_row()
        return Counts(listing, threads, cluster, staged, rows * row_bytes / cluster)


def _bytes(opcode: str, kind: str) -> int:
    return access_bytes(opcode) if opcode.startswith(kind) and "DEPBAR" not in opcode else 0


def _figures(counts: Counts) -> dict[str, str]:
    return {
        "Threads": f"{counts.threads}",
        "Cluster": f"{counts.cluster}",
        "Registers": f"{counts.registers}",
        "Spilled": f"{counts.spilled_bytes}",
        "Blocks on an SM": f"{counts.resident_blocks}",
        "KiB in flight": f"{counts.bytes_in_flight / 1024:.0f}",
        "Passes": f"{counts.passes:g}",
        "Instructions a byte": f"{counts.instructions_per_byte:.2f}",
    }


def _line(own: Counts | None, peer: Counts | None) -> dict[str, str]:
    if own is None:
        return {"Threads": "streams the row, not counted"}
    theirs = _figures(peer) if peer else {}
    return {name: f"{figure} / {theirs[name]}" if peer else figure for name, figure in _figures(own).items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.softmax_counts", description=__doc__)
    parser.add_argument("--dtype", choices=_QUACK_DTYPES, default="bfloat16")
    parser.add_argument("--op", choices=_OPS, nargs="+", default=_OPS[:2], help="by default the first two")
    parser.add_argument("--cols", type=int, nargs="+", default=_WIDTHS, help="by default 64 to 262144")
    parser.add_argument(
        "--layout", choices=[each.value for each in Layout], help="for our kernel; by default the planner's"
    )
    options = parser.parse_args()
    spills = []
    if min(options.cols) < 1:
        parser.error("--cols must be positive")
    with tempfile.TemporaryDirectory() as folder:
        try:
            quack = Quack(Path(folder))
            print(f"Counted for {_ARCH}, not timed. Ours / quack {quack.version}, where it has a kernel.\n")
        except ImportError as error:
            quack = None
            print(f"Counted for {_ARCH}, not timed. For quack's, install quack-kernels and triton: {error}\n")
        for op in options.op:
            table = []
            for cols in tqdm(dict.fromkeys(options.cols), op, leave=False, disable=None):
                own = ours(op, options.dtype, cols, options.layout)
                peer = quack.counts(op, options.dtype, cols) if quack else None
                table.append({f"{op}, {options.dtype}": str(cols)} | _line(own, peer))
                if own and own.spilled_bytes:
                    spills.append(f"{op} spills at {cols} columns")
            print(tabulate(table, "keys", "github", disable_numparse=True), end="\n\n", flush=True)
    if spills:
        raise SystemExit("\n".join(spills))


if __name__ == "__main__":
    main()
