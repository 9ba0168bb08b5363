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

from fused_softmax.runtime.cache.disk import Entry, cached_entry, digest, digest_files


def find_compiler() -> str:
    if compiler := shutil.which(_compiler_name()):
        return os.path.abspath(compiler)
    raise RuntimeError(
        f"the C++ compiler {_compiler_name()!r} was not found: install g++, or set CXX to its path"
    )


def compile_library(source: str, include: Path, flags: Sequence[str]) -> Entry:
    """The library's entry in the cache. Nothing is loaded."""

    def build() -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            command = [find_compiler(), "-std=c++17", "-shared", "-fPIC", "-fno-strict-aliasing", *flags]
            library = Path(folder, "kernel.so")
            command += [f"-I{include.absolute()}", "-xc++", "-", "-o", str(library)]
            # The compiler looks for headers in its working folder first, so that is an empty one.
            done = subprocess.run(command, input=source, text=True, capture_output=True, cwd=folder)
            if done.returncode:
                raise RuntimeError(f"{command[0]} failed; it must support C++17 and OpenMP:\n{done.stderr}")
            return library.read_bytes()

    # The compiler's version is no part of the name, so that a full cache serves a machine that has none.
    machine = _compiler_name(), platform.machine(), platform.libc_ver()
    return cached_entry(f"{digest(source, digest_files(include.glob('*.h')), flags, machine)}.so", build)


def build_library(source: str, include: Path, flags: Sequence[str]) -> ctypes.CDLL:
    entry = compile_library(source, include, flags)
    if entry.path:
        with suppress(OSError):  # another process has just evicted it
            return ctypes.CDLL(str(entry.path))
    with tempfile.NamedTemporaryFile(suffix=".so") as copy:
        Path(copy.name).write_bytes(entry.content)
        return ctypes.CDLL(copy.name)


def _compiler_name() -> str:
    return os.environ.get("CXX") or "g++"
