"""Tabulates the main loops of our default Hopper kernels beside FlashAttention 4's."""

from functools import partial
from typing import Any

from tabulate import tabulate

from attention.kernels.variant import Variant
from attention.plan.backends import chosen_kernel
from attention.plan.gpu.tiles import KernelCase
from attention.plan.protocols import Program
from benchmarks import flash4
from benchmarks.flash4 import TiledKernel
from benchmarks.iterations import count_iterations
from benchmarks.sass import assemble
from fused_softmax.runtime.targets import Gpu
from fused_softmax.tools.isolation import Failure, on_all_cores

ARCH = "sm_90a"
VARIANTS = {
    "": Variant("bfloat16"),
    "softcap": Variant("bfloat16", scales_first=True, numbers=("softcap",)),
    "bias": Variant("bfloat16", (("attn_mask", "bfloat16"),), scales_first=True),
    "ALiBi": Variant("bfloat16", (("alibi_slopes", "float32"),), scales_first=True),
}
CASES = {
    f"{program} {dim} {option}".strip(): (program, dim, option)
    for option in VARIANTS
    for program in ("forward", "backward")
    for dim in (64, 128, 256)
}
_LEGEND = """\
Instructions that a warp issues in a main-loop iteration, bfloat16, causal. Counted in the SASS, not timed.
In brackets, the same for each score that a thread holds, which compares tiles of different shapes.
Rescaling is an unmasked iteration in which a row's maximum grew.
A tile is queries x keys on consumer threads, and the registers are theirs."""


def our_kernel(program: str, dim: int, option: str = "") -> TiledKernel:
    case = KernelCase(Program(program), VARIANTS[option], (dim, dim), is_banded=True)
    spec = chosen_kernel(Gpu.named(ARCH), case)
    return TiledKernel(assemble(spec, ARCH).listing, spec.queries, spec.keys, spec.threads)


def rows(name: str, ours: TiledKernel, theirs: TiledKernel | None) -> list[dict[str, Any]]:
    kernels = {"ours": ours} | ({"FA4": theirs} if theirs else {})
    table: list[dict[str, Any]] = []
    per_score = {}
    for side, (listing, queries, keys, threads) in kernels.items():
        found = count_iterations(listing)
        counts = {"Unmasked": found.unmasked.total(), "Masked": found.masked.total()}
        if name.startswith("forward"):
            counts["Rescaling"] = found.rescaling.total()
        per_score[side] = {kind: count * threads / (queries * keys) for kind, count in counts.items()}
        table.append(
            {"Main loop": name, "Kernel": side, "Tile": f"{queries} x {keys} on {threads}"}
            | {"Registers": listing.registers, "Spilled": listing.stack_bytes}
            | {kind: f"{count} ({per_score[side][kind]:.2f})" for kind, count in counts.items()}
        )
    if theirs:
        ratios = {kind: f"{cost / per_score['FA4'][kind]:.0%}" for kind, cost in per_score["ours"].items()}
        table.append({"Main loop": name, "Kernel": "ours / FA4, per score"} | ratios)
    return table


def report(names: list[str]) -> tuple[str, list[str]]:
    """The text to print, and our kernels' failures. FlashAttention 4's are only printed."""
    obstacle = flash4.obstacle()
    ours = on_all_cores((partial(our_kernel, *CASES[name]) for name in names), "Main loops")
    works = [] if obstacle else [partial(flash4.compile_kernel, *CASES[name]) for name in names]
    theirs = dict(zip(names, on_all_cores(works, "FlashAttention 4"), strict=False))
    notes = [
        f"FlashAttention 4 is left out, as {obstacle}"
        if obstacle
        else f"FA4 is flash-attn-4 {flash4.version()}."
    ]
    table = []
    failures = []
    for name, kernel in zip(names, ours, strict=True):
        peer = theirs.get(name)
        if isinstance(peer, Failure):
            notes.append(f"FlashAttention 4's {name} did not compile: {peer.reason}")
            peer = None
        if isinstance(kernel, Failure):
            failures.append(f"{ARCH}, {name}: {kernel.reason}")
        else:
            table += rows(name, kernel, peer)
    return "\n".join([tabulate(table, "keys", "github"), "", _LEGEND, *notes]), failures
