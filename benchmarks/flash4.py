"""Compiles FlashAttention 4's Hopper kernels, which needs no GPU."""

import os
import re
import tempfile
from importlib import metadata, util
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from benchmarks.listing import Listing

_PRODUCERS = 128  # threads
SETTINGS = {
    "FLASH_ATTENTION_ARCH": "sm_90",
    "FLASH_ATTENTION_NUM_SMS": "132",
    "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED": "0",  # a cached kernel leaves no cubin
    "CUTE_DSL_ARCH": "sm_90a",
    "CUTE_DSL_KEEP_CUBIN": "1",
    "CUTE_DSL_KEEP_PTX": "1",
}


class TiledKernel(NamedTuple):
    listing: Listing
    queries: int
    keys: int
    threads: int  # the consumers, which share a tile


def obstacle() -> str | None:
    """The reason why FlashAttention 4 cannot be compiled here, or None."""
    try:
        version()
    except metadata.PackageNotFoundError:
        return "it is not installed: pip install '.[compare]'"
    if util.find_spec("triton") is None:
        return "it imports triton, which only the CUDA builds of PyTorch bring along: pip install triton"
    return None


def version() -> str:
    return metadata.version("flash-attn-4")


def compile_kernel(program: str, dim: int) -> TiledKernel:
    """Compiles the causal "forward" or "backward" kernel in bfloat16. Call it in a process of its own."""
    with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)  # its compiler prints a page of deprecation warnings, some from C++
        os.environ.update(SETTINGS, CUTE_DSL_DUMP_DIR=folder)  # read on import
        from flash_attn.cute import interface

        name = f"FlashAttention{program.title()}Sm90"
        with mock.patch.object(interface, name, wraps=getattr(interface, name)) as made, FakeTensorMode():
            q, k, v, out, dout = (
                torch.empty(2, 8192, 16, dim, dtype=torch.bfloat16, device="cuda") for _ in range(5)
            )
            if program == "forward":
                interface._flash_attn_fwd(q, k, v, causal=True, return_lse=True)
            else:
                interface._flash_attn_bwd(
                    q, k, v, out, dout, torch.empty(2, 16, 8192, device="cuda"), causal=True
                )
        (cubin,), (ptx,) = (Path(folder).glob(f"*{name}*.{kind}") for kind in ("cubin", "ptx"))
        threads, tile = int(re.findall(r"\.reqntid (\d+)", ptx.read_text())[0]), made.call_args.kwargs
        return TiledKernel(Listing.of(cubin), tile["tile_m"], tile["tile_n"], threads - _PRODUCERS)
