"""Builds C++ into a cached shared library."""

import ctypes
import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from fused_softmax.runtime.cache import cached_file, digest, digest_files


def tool_identity(path: str) -> tuple[str, int, int]:
    """Tells compiler installations apart without the cost of running them."""
    stat = os.stat(path)
    return os.path.realpath(path), stat.st_size, stat.st_mtime_ns


def build_library(source: str, include: Path, flags: Sequence[str]) -> ctypes.CDLL:
    name = os.environ.get("CXX") or "g++"
    compiler = shutil.which(name)
    if compiler is None:
        raise RuntimeError(f"the C++ compiler {name!r} was not found: install g++, or set CXX to its path")

    def write(output: Path) -> None:
        command = [compiler, "-std=c++17", "-shared", "-fPIC", "-fno-strict-aliasing", *flags, f"-I{include}"]
        done = subprocess.run(
            [*command, "-xc++", "-", "-o", output], input=source, text=True, capture_output=True
        )
        if done.returncode:
            raise RuntimeError(f"{compiler} failed; it must support C++17 and OpenMP:\n{done.stderr}")

    key = digest(source, digest_files(include.iterdir()), flags, tool_identity(compiler))
    return ctypes.CDLL(str(cached_file(key, ".so", write)))
