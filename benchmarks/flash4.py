"""Compiles FlashAttention 4's Hopper kernels, which needs no GPU."""

import os
import re
import tempfile
from importlib import metadata, util
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from benchmarks.listing import Listing

_PRODUCERS = 128  # threads
_BATCH, _TOKENS, _HEADS = 2, 8192, 16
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


def compile_kernel(program: str, dim: int, option: str = "") -> TiledKernel:
    """Compiles the causal "forward" or "backward" kernel in bfloat16. Call it in a process of its own.

    `option` is "softcap", "bias", "ALiBi" or empty.
    """
    with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)  # its compiler prints a page of deprecation warnings, some from C++
        os.environ.update(SETTINGS, CUTE_DSL_DUMP_DIR=folder)  # read on import
        from flash_attn.cute import interface

        name = f"FlashAttention{program.title()}Sm90"
        with mock.patch.object(interface, name, wraps=getattr(interface, name)) as made, FakeTensorMode():
            q, k, v, out, dout = (
                torch.empty(_BATCH, _TOKENS, _HEADS, dim, dtype=torch.bfloat16, device="cuda")
                for _ in range(5)
            )
            options = _keywords(option)
            if program == "forward":
                interface._flash_attn_fwd(q, k, v, causal=True, return_lse=True, **options)
            else:
                if "score_mod" in options:
                    options["score_mod_bwd"] = _pass_gradient
                lse = torch.empty(_BATCH, _HEADS, _TOKENS, device="cuda")
                interface._flash_attn_bwd(q, k, v, out, dout, lse, causal=True, **options)
        (cubin,), (ptx,) = (Path(folder).glob(f"*{name}*.{kind}") for kind in ("cubin", "ptx"))
        threads = int(re.findall(r"\.reqntid (\d+)", ptx.read_text())[0])
        tile = made.call_args.kwargs
        return TiledKernel(Listing.of(cubin), tile["tile_m"], tile["tile_n"], threads - _PRODUCERS)


def _keywords(option: str) -> dict[str, Any]:
    """FlashAttention 4 has no argument for a bias or for ALiBi: each is a score_mod that reads a tensor."""
    if option == "bias":
        bias = torch.empty(_BATCH, _HEADS, _TOKENS, _TOKENS, dtype=torch.bfloat16, device="cuda")
        return {"score_mod": _add_bias, "aux_tensors": [bias]}
    if option == "ALiBi":
        return {"score_mod": _add_alibi, "aux_tensors": [torch.empty(_HEADS, device="cuda")]}
    return {"softcap": 30.0} if option == "softcap" else {}


# In these mods, the score and each index are vectors of one element.
def _add_bias(score: Any, batch: Any, head: Any, q_idx: Any, kv_idx: Any, aux_tensors: Any, **_: Any) -> Any:
    return score + aux_tensors[0][batch[0], head[0], q_idx[0], kv_idx[0]].to(score.dtype)


def _add_alibi(
    score: Any, batch: Any, head: Any, q_idx: Any, kv_idx: Any, seqlen_info: Any, aux_tensors: Any
) -> Any:
    from cutlass import cute

    behind = q_idx + (seqlen_info.seqlen_k - seqlen_info.seqlen_q) - kv_idx
    return score - cute.math.absf(behind.to(score.dtype)) * aux_tensors[0][head[0]]


def _pass_gradient(grad: Any, *_: Any, **__: Any) -> Any:
    """The derivative of a mod that only adds to the score."""
    return grad
