"""Compiles CUDA source with NVRTC, which every CUDA build of PyTorch brings."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from cuda import pathfinder
from cuda.bindings import nvrtc

from fused_softmax.runtime.spec import import_with_tilelang

INCLUDE = Path(__file__).parent / "include"


class Compiled(NamedTuple):
    ptx: bytes
    cubin: bytes  # empty for a virtual architecture, "compute_*"
    log: str


def cuda_major() -> str:
    """Returns the major version of CUDA that kernels are compiled for. The `nvrtc` extra is CUDA 13.

    A driver for CUDA 12 cannot load what NVRTC 13 makes.
    """
    return (torch.version.cuda or "13").partition(".")[0]


@functools.cache
def library() -> Path:
    """Loads NVRTC, which the bindings then find in the process, and returns its path."""
    try:
        path = Path(str(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path))
    except pathfinder.DynamicLibNotFoundError:
        raise _missing("NVRTC, the compiler of GPU kernels, was", "nvrtc") from None
    for builtins in path.parent.glob("libnvrtc-builtins.so.*"):  # NVRTC asks the loader for it by name
        ctypes.CDLL(str(builtins))
    return path


def version() -> tuple[int, int]:
    major, minor = _call(nvrtc.nvrtcVersion)
    return major, minor


def capabilities() -> list[int]:
    """Returns the compute capabilities that NVRTC can compile for: 86 stands for sm_86."""
    (known,) = _call(nvrtc.nvrtcGetSupportedArchs)
    return known


def headers(component: str) -> str:
    """Returns the folder of "cudart"'s or "cccl"'s headers."""
    folder = pathfinder.find_nvidia_header_directory(component)
    if not folder:
        raise _missing(f"CUDA's {component} headers were", component)
    return folder


def compile_cuda(source: str, arch: str, flags: Sequence[str]) -> Compiled:
    options = [f"-arch={arch}", "-std=c++20", "-default-device", "-lineinfo", f"-I{INCLUDE}", *flags]
    options.append("-diag-suppress=177,550,1046")  # unused variables, and rounded constants
    if version() >= (12, 9):
        options.append("-no-cache")  # its own cache would start the driver
    if "<tl_templates/" in source:
        options += _tilelang_options()

    name = bytes(INCLUDE / "kernel.cu")  # headers are first sought beside it: not in the working folder
    (program,) = _call(nvrtc.nvrtcCreateProgram, source.encode(), name, 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = _output(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        messages = log.rstrip(b"\0").decode(errors="replace")
        if status == nvrtc.nvrtcResult.NVRTC_ERROR_INVALID_OPTION:
            messages = f"a flag, or this GPU, is unknown to it:\n{messages}"
        if status:
            raise RuntimeError("NVRTC {}.{} cannot compile for {}: {}".format(*version(), arch, messages))
        ptx = _output(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
        cubin = _output(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        return Compiled(ptx.rstrip(b"\0"), cubin, messages)
    finally:
        _call(nvrtc.nvrtcDestroyProgram, program)


def _call(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> list[Any]:
    """Calls a function of NVRTC and checks its status. Returns its results."""
    library()
    status, *results = function(*arguments)
    if status:
        raise RuntimeError(f"{function.__name__} failed with {status.name}")
    return results


def _output(program: Any, get_size: Callable[..., Any], get: Callable[..., Any]) -> bytes:
    (size,) = _call(get_size, program)
    content = bytearray(size)
    if size:
        _call(get, program, content)
    return bytes(content)


def _tilelang_options() -> list[str]:
    env = import_with_tilelang("tilelang.env")
    folders = env.TILELANG_TEMPLATE_PATH, env.CUTLASS_INCLUDE_DIR, headers("cudart"), headers("cccl")
    return [f"-D__CUDACC_VER_MAJOR__={version()[0]}", *(f"-I{folder}" for folder in folders)]


def _missing(subject: str, component: str) -> RuntimeError:
    wanted = (
        f"cuda-toolkit[{component}]=={torch.version.cuda}.*" if torch.version.cuda else "fused-softmax[nvrtc]"
    )
    return RuntimeError(f"{subject} not found: pip install '{wanted}'")
