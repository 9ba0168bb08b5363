"""The report of `python -m fused_softmax info`. A missing tool gives a line with its remedy, not an error."""

import os
import platform
import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata

import torch
from cuda.bindings import driver as cuda

from fused_softmax.runtime.cache.disk import cache_directory, entry_sizes, size_limit
from fused_softmax.runtime.compiling import nvrtc
from fused_softmax.runtime.compiling.cxx import find_compiler
from fused_softmax.runtime.launching.cuda import driver
from fused_softmax.runtime.targets import native_cpu, supported_simd_levels, target_of
from fused_softmax.runtime.tuning.tables import read_table, table_path, tables_directory


def report() -> Iterator[str]:
    gpus = range(torch.cuda.device_count())
    topics: dict[str, Callable[[], str]] = {
        "Versions": _versions,
        "CPU": _cpu,
        "C++": _compiler,
        "NVRTC": _nvrtc,
        "Headers": _headers,
    }
    topics |= (
        {"Cache": _cache, "Driver": _driver}
        if gpus
        else {"Cache": _cache, "GPU": _no_gpu, "Tuning": _no_table}
    )
    for index in gpus:
        topics |= {f"GPU {index}": partial(_gpu, index), f"Tuning {index}": partial(_table, index)}
    for topic, describe in topics.items():
        try:
            text = describe()
        except (RuntimeError, ValueError, OSError, subprocess.CalledProcessError) as error:
            text = f"unusable: {error}"
        yield f"{topic:10}{text}"


def _versions() -> str:
    wanted = {name: metadata.distributions(name=name) for name in ("fused-softmax", "tilelang")}
    installed = [f"{name} {each.version}" for name, found in wanted.items() for each in list(found)[:1]]
    return ", ".join([*installed, f"PyTorch {torch.__version__}", f"Python {platform.python_version()}"])


def _cpu() -> str:
    level = f"SIMD level {native_cpu().simd} (of {', '.join(supported_simd_levels())})"
    return f"{platform.machine()}, {torch.get_num_threads()} threads, {level}"


def _gpu(index: int) -> str:
    gpu = target_of(torch.device("cuda", index))
    family = ", held to the portable kernels" if getattr(gpu, "portable", False) else ""
    return f"{torch.cuda.get_device_name(index)}, {gpu}{family}"


def _driver() -> str:
    major, minor = divmod(driver.call(cuda.cuDriverGetVersion) // 10, 100)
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
    folder, sizes = cache_directory(), entry_sizes()
    size = f"{len(sizes)} entries, {sum(sizes.values()) / 1e6:.0f} of {size_limit() / 1e6:.0f} MB"
    return f"{folder}, {size}" + ", read-only" * (folder.exists() and not os.access(folder, os.W_OK))


def _table(index: int) -> str:
    name = torch.cuda.get_device_name(index)
    cases = len(read_table(name)["winners"])
    return f"{table_path(name)}, {f'{cases} cases' if cases else 'none yet: python -m fused_softmax tune'}"


def _no_table() -> str:
    return f"only GPUs have tables, in {tables_directory()}"
