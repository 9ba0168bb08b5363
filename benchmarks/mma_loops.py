"""Tabulates the main loops of our default mma.sync kernels beside FlashAttention 2's, per MMA."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from tabulate import tabulate

from attention.kernels.gpu.specs import CudaSpec
from attention.plan.gpu.tiles import Storage
from attention.plan.protocols import Program
from attention.tools.tuning import AttentionCase
from benchmarks import flash2
from benchmarks.iterations import iteration
from benchmarks.listing import Instruction, Listing
from benchmarks.sass import access_bytes, assemble, resident_blocks
from fused_softmax import emulate
from fused_softmax.emulator.banks import bank_conflicts
from fused_softmax.runtime.targets import Gpu
from fused_softmax.tools.isolation import Failure, on_all_cores

ARCHES = flash2.ARCHES
CASES = {
    f"{program} {dim}": (program, dim)
    for program in ("forward", "backward", "decode")
    for dim in (64, 128, 256)
}
_WARP = 32
_MATRIX_BYTES = 128  # of the 8x8 that ldmatrix reads one, two or four of
_LEGEND = """\
An unmasked main-loop iteration of one warp, in bfloat16. Counted in the SASS, not timed. Each cell is ours,
then FlashAttention 2's. That rescales O in every iteration, and we only when a row's maximum has grown much.
A tile is queries x keys on threads. Bank conflicts are ours alone, counted in the emulator."""


@dataclass(frozen=True)
class LoopCost:
    tile: str
    instructions: float  # that are not MMAs, per MMA
    when_rescaling: float
    shared_bytes: float  # read and written, per MMA
    spilled_bytes: int
    resident_warps: int  # on an SM

    @classmethod
    def of(
        cls, listing: Listing, queries: int, keys: int, threads: int, shared: int, arch: str
    ) -> "LoopCost":
        usual = iteration(listing)
        rescaling = iteration(listing, "rescale")
        mmas = sum(each.opcode.startswith("HMMA") for each in usual)
        blocks = resident_blocks(listing.registers, threads, shared, Gpu.named(arch))
        return cls(
            tile=f"{queries} x {keys} on {threads}",
            instructions=(len(usual) - mmas) / mmas,
            when_rescaling=(len(rescaling) - mmas) / mmas,
            shared_bytes=sum(map(_shared_bytes, usual)) / mmas,
            spilled_bytes=listing.stack_bytes,
            resident_warps=blocks * threads // _WARP,
        )


def our_cost(program: str, dim: int, arch: str) -> LoopCost:
    spec = next(iter(_case(program, dim).candidates(Gpu.named(arch)).values()))
    assert isinstance(spec, CudaSpec)
    assembly = assemble(spec, arch)
    return LoopCost.of(assembly.listing, spec.queries, spec.keys, spec.threads, assembly.shared_bytes, arch)


def our_bank_conflicts(program: str, dim: int, arch: str) -> int:
    """The excess wavefronts of a small call in the emulator, which is also checked against float64."""
    with emulate(arch), bank_conflicts() as conflicts:
        _case(program, dim).checked_call(torch.device("cpu"), tiny=True)
    return conflicts.total()


def their_costs(library: Path, names: list[str], arch: str) -> dict[str, LoopCost]:
    found = flash2.kernels(library, [CASES[name] for name in names], arch)
    costs = {}
    for name in names:
        kernel = found[CASES[name]]
        tile = kernel.tiling.queries, kernel.tiling.keys, kernel.tiling.warps * _WARP
        costs[name] = LoopCost.of(kernel.listing, *tile, kernel.shared_bytes, arch)
    return costs


def row(ours: LoopCost, theirs: LoopCost | None) -> dict[str, str]:
    def cell(field: str, form: str = "") -> str:
        return " / ".join(format(getattr(side, field), form) for side in (ours, theirs) if side)

    return {
        "Tile": cell("tile"),
        "Other instructions": cell("instructions", ".2f"),
        "When rescaling": format(ours.when_rescaling, ".2f"),
        "Shared bytes": cell("shared_bytes", ".0f"),
        "Spilled bytes": cell("spilled_bytes"),
        "Resident warps": cell("resident_warps"),
    }


def report(names: list[str], arches: list[str], library: Path) -> tuple[str, list[str]]:
    """The text to print, and our kernels' failures. `library` is the libtorch_cuda.so with the peer."""
    table = []
    failures = []
    for arch in arches:
        theirs = their_costs(library, names, arch) if library.exists() else {}
        results = on_all_cores((partial(_measure, *CASES[name], arch) for name in names), arch)
        for name, result in zip(names, results, strict=True):
            if isinstance(result, Failure):
                failures.append(f"{arch}, {name}: {result.reason}")
                continue
            ours, conflicts = result
            if conflicts:
                failures.append(f"{arch}, {name}: it has {conflicts} bank conflicts")
            cells = row(ours, theirs.get(name))
            table.append({"GPU": arch, "Main loop": name, **cells, "Bank conflicts": conflicts})
    lines = [tabulate(table, "keys", "github", disable_numparse=True), "", _LEGEND]
    if not library.exists():
        lines.append(f"FlashAttention 2 is left out, as there is no {library}: pass --torch-cuda")
    return "\n".join(lines), failures


def _measure(program: str, dim: int, arch: str) -> tuple[LoopCost, int]:
    return our_cost(program, dim, arch), our_bank_conflicts(program, dim, arch)


def _case(program: str, dim: int) -> AttentionCase:
    storage = Storage.CACHED if program == "decode" else Storage.DENSE
    return AttentionCase(Program(program), torch.bfloat16, dim, storage, causal=False)


def _shared_bytes(instruction: Instruction) -> int:
    """What a warp's instruction moves to or from shared memory. A broadcast counts for every lane."""
    kind, *modifiers = instruction.opcode.split(".")
    if kind in ("LDSM", "STSM"):
        return _MATRIX_BYTES * (int(modifiers[-1]) if modifiers[-1] in ("2", "4") else 1)
    if kind in ("LDS", "STS", "LDGSTS") and not instruction.operands.lstrip().startswith("RZ"):
        return _WARP * access_bytes(instruction.opcode)
    return 0  # ptxas puts loads into RZ, which never run, before cp.async
