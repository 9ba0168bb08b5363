"""Shortens what the suite repeats most: starting Python, g++ and `torch.compile`. No result changes."""

import logging
import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from fused_softmax.runtime.compiling.cxx import LANGUAGE_FLAGS, find_compiler
from fused_softmax.runtime.targets import native_cpu

STARTUP = Path(__file__).parent / "startup"


def stop_pytorchs_trace_log():
    """pytest listens to any logger that does not propagate, and PyTorch then prints every graph for it."""
    log = logging.getLogger("torch.__trace")
    if "TORCH_TRACE" not in os.environ:
        log.handlers.clear()
        log.propagate = True


def are_inherited():
    """Whether another pytest, which has arranged them already, started this process."""
    return str(STARTUP) in os.environ.get("PYTHONPATH", "")


@contextmanager
def for_child_processes():
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as environment:
        _precompile_system_headers(Path(folder))
        environment.setenv("CPLUS_INCLUDE_PATH", folder, prepend=os.pathsep)
        environment.setenv("PYTHONPATH", os.pathsep.join([str(STARTUP), str(STARTUP.parents[1])]), os.pathsep)
        yield


def _precompile_system_headers(folder):
    """Parsing them takes half of a row kernel's time in g++, which reads `omp.h.gch` in place of `omp.h`.

    It ignores that file under other flags, as for a lesser SIMD level.
    """
    command = [find_compiler(), *LANGUAGE_FLAGS, *native_cpu().flags, "-xc++-header"]
    subprocess.run([*command, STARTUP / "system_headers.h", "-o", folder / "omp.h.gch"], check=True)
