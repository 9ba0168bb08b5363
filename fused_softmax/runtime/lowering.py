"""Lowers a TileLang program to C++ or CUDA source, the same way for real and for emulated devices."""

import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import tilelang
from tilelang import tvm
from tilelang.contrib import nvcc

from fused_softmax.runtime.cxx import find_compiler

# Flushing denormals makes exp2 one instruction. Division and log stay exact, unlike under fast math.
_CUDA_OPTIONS = {"tl.device_compile_flags": ["-ftz=true"], "tl.disable_vectorize_256": True}
# CPU programs do their own bounds checks, and leave vectors to the SIMD header and to g++.
_CPU_OPTIONS = {"tl.disable_safe_memory_legalize": True, "tirx.disable_vectorize": True}


def serialize(func: Any) -> str:
    return tvm.ir.save_json(func)


def parameter_names(func: Any) -> list[str]:
    if not isinstance(func, tvm.tirx.PrimFunc):
        raise TypeError(f"kernel must be a function decorated with T.prim_func, not {type(func).__name__}")
    return [func.buffer_map[p].name if p in func.buffer_map else p.name for p in func.params]


def cuda_target(arch: str) -> Any:
    return tvm.target.Target({"kind": "cuda", "arch": arch})


def cuda_options(func: Any) -> dict[str, Any]:
    return {**_CUDA_OPTIONS, **_own_options(func)}


def find_nvcc() -> str:
    with suppress(RuntimeError):
        if os.path.exists(path := nvcc.get_nvcc_compiler()):
            return path
    raise RuntimeError(
        "nvcc was not found: install this package's `nvcc` extra (pip install '.[nvcc]' in its "
        "checkout), or put the nvcc of CUDA 13.0 on PATH"
    )


def toolchain() -> tuple[str, str]:
    """The versions of TileLang and nvcc."""
    find_nvcc()
    return tilelang.__version__, ".".join(map(str, nvcc.get_nvcc_version()))


def check_nvcc_can_run() -> None:
    """It needs a C++ compiler, and hands the paths that it is given to a shell, in double quotes."""
    paths = {"TMPDIR": tempfile.gettempdir(), "TileLang's folder": tilelang.__path__[0]}
    for name, path in (paths | {"CXX": find_compiler(), "nvcc's path": find_nvcc()}).items():
        if set(path) & set('$`"\\\n'):
            raise RuntimeError(f"{name} is {path!r}, which nvcc would run as shell code: use a plainer path")


def lower_for_cuda(func: Any, arch: str, options: Mapping[str, Any]) -> Any:
    return _lower(func, cuda_target(arch), options)


def lower_for_cpu(func: Any) -> Any:
    return _lower(func, tvm.target.Target("c"), {**_CPU_OPTIONS, **_own_options(func)})


def _own_options(func: Any) -> dict[str, Any]:
    options = func.attrs.get("tilelang_pass_configs") or {}
    return {str(name): getattr(value, "value", value) for name, value in options.items()}


def _lower(func: Any, target: Any, options: Mapping[str, Any]) -> Any:
    with tvm.transform.PassContext(opt_level=3, config=dict(options)), target:
        return tilelang.lower(func, target=target, target_host="c")
