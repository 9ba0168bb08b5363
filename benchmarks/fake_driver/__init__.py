"""A stand-in for the CUDA driver, which `cuda-bindings` finds in the process in place of the real one."""

import ctypes
from pathlib import Path

from fused_softmax.runtime.compiling import nvrtc
from fused_softmax.runtime.compiling.cxx import build_library
from fused_softmax.runtime.targets import Gpu

FOLDER = Path(__file__).parent


def flags() -> list[str]:
    """For a library that includes driver.h. Its calls to itself must not reach a real driver."""
    return [f"-I{FOLDER}", f"-I{nvrtc.headers('cudart')}", "-O1", "-Wl,-soname,libcuda.so.1,-Bsymbolic"]


def load() -> ctypes.CDLL:
    """Loads it for good, with no devices yet, and launches that do nothing."""
    return build_library('#include "driver.h"', FOLDER, flags())


def add_device(driver: ctypes.CDLL, index: int, gpu: Gpu) -> None:
    driver.fake_add_device(index, gpu.capability // 10, gpu.shared_bytes, gpu.cluster)
