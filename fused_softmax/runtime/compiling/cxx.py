"""Builds C++ into a cached shared library."""

import ctypes
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fused_softmax.runtime.cache.digests import digest, digest_files
from fused_softmax.runtime.cache.disk import Entry, cached_entry

LANGUAGE_FLAGS = ("-std=c++17", "-fPIC", "-fno-strict-aliasing")


def find_compiler() -> str:
    """Returns the path of the C++ compiler: CXX, or else g++."""
    compiler = shutil.which(_compiler_name())
    if compiler is None:
        raise RuntimeError(
            f"the C++ compiler {_compiler_name()!r} was not found: install g++, or set CXX to its path"
        )
    return os.path.abspath(compiler)


def compile_library(source: str, include: Path, flags: Sequence[str]) -> Entry:
    """Returns the library's entry in the cache. Nothing is loaded."""

    def build() -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            command = [find_compiler(), *LANGUAGE_FLAGS, "-shared", *flags]
            library = Path(folder, "kernel.so")
            command += [f"-I{include.absolute()}", "-xc++", "-", "-o", str(library)]
            # The compiler looks for headers in its working folder first, so that is an empty one.
            done = subprocess.run(command, input=source, text=True, capture_output=True, cwd=folder)
            if done.returncode:
                raise RuntimeError(f"{command[0]} failed; it must support C++17 and OpenMP:\n{done.stderr}")
            return library.read_bytes()

    # The compiler's version is no part of the name, so that a full cache serves a machine that has none.
    machine = _compiler_name(), platform.machine(), platform.libc_ver()
    key = digest(source, digest_files(include.glob("*.h")), flags, machine)
    return cached_entry(f"{key}.so", build)


def build_library(source: str, include: Path, flags: Sequence[str]) -> ctypes.CDLL:
    """Compiles a library, or finds it in the cache, and loads it."""
    entry = compile_library(source, include, flags)
    if entry.path:
        with suppress(OSError):  # another process has just evicted it
            return ctypes.CDLL(str(entry.path))
    with tempfile.NamedTemporaryFile(suffix=".so") as copy:
        Path(copy.name).write_bytes(entry.content)
        return ctypes.CDLL(copy.name)


def _compiler_name() -> str:
    return os.environ.get("CXX") or "g++"
