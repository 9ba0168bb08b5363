"""Compiles CUDA source with NVRTC, which every CUDA build of PyTorch brings."""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import NamedTuple

import torch
from cuda import pathfinder

INCLUDE = Path(__file__).parent / "include"
_INVALID_OPTION = 5  # nvrtcResult


class Compiled(NamedTuple):
    ptx: bytes
    cubin: bytes  # empty for a virtual architecture, "compute_*"
    log: str


def cuda_major() -> str:
    """A driver for CUDA 12 cannot load what NVRTC 13 makes. The `nvrtc` extra is CUDA 13."""
    return (torch.version.cuda or "13").partition(".")[0]


@functools.cache
def library() -> ctypes.CDLL:
    try:
        path = Path(str(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path))
    except pathfinder.DynamicLibNotFoundError:
        raise _missing("NVRTC, the compiler of GPU kernels, was", "nvrtc") from None
    for builtins in path.parent.glob("libnvrtc-builtins.so.*"):  # NVRTC asks the loader for it by name
        ctypes.CDLL(str(builtins))
    return ctypes.CDLL(str(path))


def version() -> tuple[int, int]:
    library().nvrtcVersion(byref(major := c_int()), byref(minor := c_int()))
    return major.value, minor.value


def headers(component: str) -> str:
    """The folder of "cudart"'s or "cccl"'s headers."""
    if folder := pathfinder.find_nvidia_header_directory(component):
        return folder
    raise _missing(f"CUDA's {component} headers were", component)


def compile_cuda(source: str, arch: str, flags: Sequence[str]) -> Compiled:
    nvrtc, program = library(), c_void_p()
    options = [f"-arch={arch}", "-std=c++20", "-default-device", "-lineinfo", f"-I{INCLUDE}", *flags]
    options += ["-diag-suppress=177,550,1046"]  # unused variables, and rounded constants
    options += ["-no-cache"] * (version() >= (12, 9))  # its own cache would start the driver
    if "<tl_templates/" in source:
        options += _tilelang_options()

    def output(name: str) -> bytes:
        getattr(nvrtc, f"nvrtcGet{name}Size")(program, byref(size := c_size_t()))
        getattr(nvrtc, f"nvrtcGet{name}")(program, content := ctypes.create_string_buffer(size.value))
        return content.raw

    nvrtc.nvrtcCreateProgram(byref(program), source.encode(), b"kernel.cu", 0, None, None)
    try:
        encoded = (c_char_p * len(options))(*(option.encode() for option in options))
        status = nvrtc.nvrtcCompileProgram(program, len(options), encoded)
        log = output("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            hint = "a flag, or this GPU, is unknown to it:\n" * (status == _INVALID_OPTION)
            raise RuntimeError("NVRTC {}.{} cannot compile for {}: {}{}".format(*version(), arch, hint, log))
        return Compiled(output("PTX").rstrip(b"\0"), output("CUBIN"), log)
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))


def _tilelang_options() -> list[str]:
    from tilelang.env import CUTLASS_INCLUDE_DIR, TILELANG_TEMPLATE_PATH

    folders = TILELANG_TEMPLATE_PATH, CUTLASS_INCLUDE_DIR, headers("cudart"), headers("cccl")
    return [f"-D__CUDACC_VER_MAJOR__={version()[0]}", *(f"-I{folder}" for folder in folders)]


def _missing(subject: str, component: str) -> RuntimeError:
    wanted = (
        f"cuda-toolkit[{component}]=={torch.version.cuda}.*" if torch.version.cuda else "fused-softmax[nvrtc]"
    )
    return RuntimeError(f"{subject} not found: pip install '{wanted}'")
