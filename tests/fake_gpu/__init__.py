"""Two CUDA devices for PyTorch's CPU build, whose kernels reach the emulator through a fake driver.

    python -m tests.fake_gpu sm_90a -m pytest -m cuda

runs Python with them, and its children have them too. docs/testing.md says what they check.
This module imports no PyTorch, because the devices must exist before PyTorch looks for them.
"""

import ctypes
import functools
import os
from pathlib import Path

_FOLDER = Path(__file__).parent

IS_ACTIVE = "FAKE_GPU" in os.environ


def environment(*arches):
    """The variables that give a new process the devices: two of one architecture, or one for each named."""
    paths = [_FOLDER / "startup", _FOLDER.parents[1], os.environ.get("PYTHONPATH")]
    return {
        "FAKE_GPU": ",".join(arches if len(arches) > 1 else arches * 2),
        "FAKE_GPU_LIBRARY": str(_build()),
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
    }


@functools.cache
def library():
    """The fake driver, with the back end for PyTorch. Loading it changes the process for good."""
    return ctypes.CDLL(os.environ["FAKE_GPU_LIBRARY"])


def install():
    library()
    from benchmarks import fake_driver
    from fused_softmax.runtime.targets import Gpu
    from tests.fake_gpu import execution, torch_cuda

    gpus = [Gpu.named(arch) for arch in os.environ["FAKE_GPU"].split(",")]
    for index, gpu in enumerate(gpus):
        fake_driver.add_device(library(), index, gpu)
    execution.install(gpus)
    torch_cuda.install(gpus)


def _build():
    import torch

    from benchmarks import fake_driver
    from fused_softmax.runtime.cache.digests import digest_files
    from fused_softmax.runtime.compiling.cxx import compile_library

    if torch.version.cuda:
        raise RuntimeError("the fake GPU needs a CPU build of PyTorch")
    home = Path(torch.__file__).parent
    flags = [*fake_driver.flags(), "-std=c++20", "-O0", f"-I{home / 'include'}", f"-L{home / 'lib'}"]
    flags += [f"-Wl,-rpath,{home / 'lib'},--no-as-needed", "-lc10", "-ltorch_cpu"]
    versions = f"// {torch.__version__} {digest_files(fake_driver.FOLDER.glob('*.h'))}"  # for the cache's key
    return compile_library(f'{versions}\n#include "operators.h"', _FOLDER / "native", flags).path
