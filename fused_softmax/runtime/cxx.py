"""Builds C++ into a cached shared library."""

import ctypes
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from fused_softmax.runtime.cache import cached_file, digest, digest_files


def find_compiler() -> str:
    if compiler := shutil.which(_compiler_name()):
        return compiler
    raise RuntimeError(
        f"the C++ compiler {_compiler_name()!r} was not found: install g++, or set CXX to its path"
    )


def cached_library(key: str, link: Callable[[Path], object]) -> Path:
    """The compiler's version is no part of the name, so that a full cache serves a machine that has none."""

    def build() -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            link(library := Path(folder, "kernel.so"))
            return library.read_bytes()

    return cached_file(f"{digest(key, _compiler_name(), platform.machine(), platform.libc_ver())}.so", build)


def build_library(source: str, include: Path, flags: Sequence[str]) -> ctypes.CDLL:
    def link(output: Path) -> None:
        command = [find_compiler(), "-std=c++17", "-shared", "-fPIC", "-fno-strict-aliasing", *flags]
        command += [f"-I{include}", "-xc++", "-", "-o", str(output)]
        done = subprocess.run(command, input=source, text=True, capture_output=True)
        if done.returncode:
            raise RuntimeError(f"{command[0]} failed; it must support C++17 and OpenMP:\n{done.stderr}")

    return ctypes.CDLL(str(cached_library(digest(source, digest_files(include.glob("*.h")), flags), link)))


def _compiler_name() -> str:
    return os.environ.get("CXX") or "g++"
