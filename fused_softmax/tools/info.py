"""The report of `python -m fused_softmax info`. A missing tool gives a line with its remedy, not an error."""

import os
import platform
import subprocess
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib import metadata

import torch
from cuda.bindings import driver as cuda

from fused_softmax.runtime.cache.disk import cache_directory, entry_sizes, size_limit
from fused_softmax.runtime.compiling import nvrtc
from fused_softmax.runtime.compiling.cxx import find_compiler
from fused_softmax.runtime.launching.cuda import driver
from fused_softmax.runtime.targets import Gpu, native_cpu, supported_simd_levels, target_of
from fused_softmax.runtime.tuning.tables import read_table, table_path, tables_directory


def report() -> Iterator[str]:
    gpus = range(torch.cuda.device_count())
    topics: dict[str, Callable[[], str]] = {
        "Versions": _versions,
        "CPU": _cpu,
        "C++": _compiler,
        "NVRTC": _nvrtc,
        "Headers": _headers,
        "Cache": _cache,
    }
    if gpus:
        topics["Driver"] = _driver
    else:
        topics["GPU"] = _no_gpu
        topics["Tuning"] = _no_table
    for index in gpus:
        topics[f"GPU {index}"] = partial(_gpu, index)
        topics[f"Tuning {index}"] = partial(_table, index)
    for topic, describe in topics.items():
        try:
            text = describe()
        except (RuntimeError, ValueError, OSError, subprocess.CalledProcessError) as error:
            text = f"unusable: {error}"
        yield line(topic, text)


def line(topic: str, text: str) -> str:
    return f"{topic:10}{text}"


def _versions() -> str:
    installed = []
    for name in ("fused-softmax", "tilelang"):
        with suppress(metadata.PackageNotFoundError):  # it runs from a source tree
            installed.append(f"{name} {metadata.version(name)}")
    return ", ".join([*installed, f"PyTorch {torch.__version__}", f"Python {platform.python_version()}"])


def _cpu() -> str:
    level = f"SIMD level {native_cpu().simd} (of {', '.join(supported_simd_levels())})"
    return f"{platform.machine()}, {torch.get_num_threads()} threads, {level}"


def _gpu(index: int) -> str:
    gpu = target_of(torch.device("cuda", index))
    family = ", held to the portable kernels" if isinstance(gpu, Gpu) and gpu.portable else ""
    return f"{torch.cuda.get_device_name(index)}, {gpu}{family}"


def _driver() -> str:
    version = driver.call(cuda.cuDriverGetVersion)  # 1000 * major + 10 * minor
    major, minor = divmod(version // 10, 100)
    return f"for CUDA {major}.{minor}"


def _no_gpu() -> str:
    return "none found" if torch.version.cuda else "none: this PyTorch is not built for CUDA"


def _compiler() -> str:
    version = subprocess.check_output([find_compiler(), "--version"], text=True).partition("\n")[0]
    return f"{find_compiler()}, {version}"


def _nvrtc() -> str:
    return "{}, {}.{}".format(nvrtc.library(), *nvrtc.version())


def _headers() -> str:
    return f"{nvrtc.headers('cudart')} and {nvrtc.headers('cccl')}; only your own kernels need them"


def _cache() -> str:
    folder = cache_directory()
    sizes = entry_sizes()
    size = f"{len(sizes)} entries, {sum(sizes.values()) / 1e6:.0f} of {size_limit() / 1e6:.0f} MB"
    if folder.exists() and not os.access(folder, os.W_OK):
        return f"{folder}, {size}, read-only"
    return f"{folder}, {size}"


def _table(index: int) -> str:
    name = torch.cuda.get_device_name(index)
    cases = len(read_table(name)["winners"])
    contents = f"{cases} cases" if cases else "none yet: python -m fused_softmax tune"
    return f"{table_path(name)}, {contents}"


def _no_table() -> str:
    return f"only GPUs have tables, in {tables_directory()}"
