"""Reads FlashAttention 2's kernels out of a CUDA build of PyTorch, which needs no GPU."""

import re
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.listing import Listing, nvidia_tool

INSTALLED_LIBRARY = Path(torch.__file__).parent / "lib" / "libtorch_cuda.so"
_CUBIN_ARCHES = {"sm_80": "sm_80", "sm_86": "sm_86", "sm_89": "sm_86", "sm_120": "sm_120"}
ARCHES = tuple(_CUBIN_ARCHES)
Case = tuple[str, int]  # a program, and a head dimension


@dataclass(frozen=True)
class Tiling:
    """What FlashAttention 2's host code chooses for one kernel."""

    queries: int
    keys: int
    warps: int
    keeps_v_in_registers: bool = False  # this and the next are the backward's ways to save shared memory
    q_stages: int = 2


@dataclass(frozen=True)
class PeerKernel:
    listing: Listing
    tiling: Tiling
    shared_bytes: int


# By program and head dimension: on an A100, and on GPUs with 99 KB of shared memory.
_TILINGS = {
    ("forward", 64): (Tiling(128, 128, 4), Tiling(128, 128, 4)),
    ("forward", 128): (Tiling(128, 64, 4), Tiling(128, 64, 4)),
    ("forward", 256): (Tiling(128, 64, 8), Tiling(64, 64, 4)),
    ("backward", 64): (Tiling(128, 128, 8), Tiling(64, 128, 8, True)),
    ("backward", 128): (Tiling(64, 128, 8), Tiling(64, 64, 8, True)),
    ("backward", 256): (Tiling(64, 64, 8, False, 1), Tiling(64, 32, 8, True, 1)),
    ("decode", 64): (Tiling(64, 256, 4), Tiling(64, 256, 4)),
    ("decode", 128): (Tiling(64, 128, 4), Tiling(64, 128, 4)),
    ("decode", 256): (Tiling(64, 64, 4), Tiling(64, 64, 4)),
}
_FORWARD_128_ON_SM_86 = Tiling(128, 32, 4)

# Each program's template, and those of its flags, in order, that are true. The lengths are whole tiles, but
# for a decode's, and for heads of 256, which have no such kernel.
_FORWARD_FLAGS = ("dropout", "causal", "local", "alibi", "even_lengths", "even_dim", "softcap", "returns_p")
_DECODE_FLAGS = ("causal", "local", "alibi", "even_lengths", "even_dim", "softcap", "split", "appends")
_TEMPLATES = {
    "forward": ("flash_fwd_kernel", _FORWARD_FLAGS),
    "backward": ("flash_bwd_dq_dk_dv_loop_seqk_parallel_kernel", _FORWARD_FLAGS[:-1]),
    "decode": ("flash_fwd_splitkv_kernel", _DECODE_FLAGS),
}


def tiling(program: str, dim: int, arch: str) -> Tiling:
    if (program, dim) == ("forward", 128) and _CUBIN_ARCHES[arch] == "sm_86":
        return _FORWARD_128_ON_SM_86
    on_a100, elsewhere = _TILINGS[program, dim]
    return on_a100 if arch == "sm_80" else elsewhere


def kernels(library: Path, cases: Sequence[Case], arch: str) -> dict[Case, PeerKernel]:
    """The bfloat16 kernels that `library`, a libtorch_cuda.so, runs without a mask or any other option.

    It has thousands of cubins, so only those with these kernels are extracted.
    """
    functions = _functions_by_cubin(library, _CUBIN_ARCHES[arch])
    places = {case: _find(functions, *case, arch) for case in cases}
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        cubins = ",".join({cubin for cubin, _ in places.values()})
        _cuobjdump(library, _CUBIN_ARCHES[arch], "-xelf", cubins, folder=folder)
        for (program, dim), (cubin, function) in places.items():
            tiles = tiling(program, dim, arch)
            listing = Listing.of(Path(folder, cubin), function)
            found[program, dim] = PeerKernel(listing, tiles, _shared_bytes(program, dim, tiles))
    return found


def _shared_bytes(program: str, dim: int, tiles: Tiling) -> int:
    q = 2 * tiles.queries * dim
    k = 2 * tiles.keys * dim
    scores = 2 * tiles.queries * tiles.keys
    if program != "backward":
        return q + 2 * k
    v_and_scores = max(k, 2 * scores) if tiles.keeps_v_in_registers else k + 2 * scores
    return (tiles.q_stages + 1) * q + k + v_and_scores


def _mangled_name(program: str, dim: int, tiles: Tiling) -> str:
    """A regular expression for the kernel's symbol."""
    template, flags = _TEMPLATES[program]
    true = {"even_dim", "split"}
    if dim <= 128 and program != "decode":
        true.add("even_lengths")
    traits = "".join(f"Li{size}E" for size in (dim, tiles.queries, tiles.keys, tiles.warps))
    if program == "backward":
        traits += rf"(?:Li\dE){{3}}Lb{tiles.keeps_v_in_registers:d}ELb{tiles.q_stages == 1:d}E"
    options = "".join(f"Lb{flag in true:d}E" for flag in flags)
    return rf"_ZN13pytorch_flash\d+{template}I\w+?_traitsI{traits}\w*?bfloat16_t\w+?EE{options}EEv\w+"


def _find(functions: dict[str, str], program: str, dim: int, arch: str) -> tuple[str, str]:
    """The names of a kernel's cubin and of its function."""
    pattern = re.compile(_mangled_name(program, dim, tiling(program, dim, arch)))
    for cubin, report in functions.items():
        found = pattern.search(report)
        if found:
            return cubin, found[0]
    raise LookupError(f"the library has no {program} of FlashAttention 2 for heads of {dim} on {arch}")


def _functions_by_cubin(library: Path, arch: str) -> dict[str, str]:
    """For each cubin of this architecture, a text that names its functions."""
    cubins = re.findall(rf"\S+\.{arch}\.cubin", _cuobjdump(library, arch, "-lelf"))
    reports = _cuobjdump(library, arch, "-res-usage").split("Fatbin elf code")
    return dict(zip(cubins, [report for report in reports if f"arch = {arch}\n" in report], strict=True))


def _cuobjdump(library: Path, arch: str, *arguments: str, folder: str | None = None) -> str:
    command = [nvidia_tool("cuobjdump"), "-arch", arch, *arguments, str(library.resolve())]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout
