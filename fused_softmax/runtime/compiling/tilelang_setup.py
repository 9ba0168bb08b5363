"""Importing this imports TileLang, and leaves the process as it was.

Left to itself, TileLang's import has these effects, which a program that only calls softmax did not ask for:

- `sys.excepthook` ends every `multiprocessing` child, even one that is saving a checkpoint.
- `sys.path` and `PYTHONPATH` start with its copy of TVM, and three more variables point into it.
- Its handler of SIGSEGV replaces `faulthandler`'s, and `readline` takes over `input()` and SIGWINCH.
- It makes folders in `~/.tilelang`, and fails if it cannot.

Other threads run meanwhile, so each effect is undone by itself and their changes stay.
"""

import ctypes
import importlib
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

_VARIABLES = ("PYTHONPATH", "TVM_LIBRARY_PATH", "TL_CUTLASS_PATH", "TL_TEMPLATE_PATH", "TILELANG_CACHE_DIR")
_SIGACTION_BYTES = 256  # room for any C library's `struct sigaction`


@contextmanager
def _keeping_variables() -> Iterator[None]:
    """TileLang keeps its own copy of those that it needs later."""
    before = {name: os.environ.get(name) for name in _VARIABLES}
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def _keeping_handlers() -> Iterator[None]:
    """Python's `signal` module neither sees a handler that C has set, nor works off the main thread."""
    excepthook = sys.excepthook
    sigaction = ctypes.CDLL(None).sigaction
    on_segfault = ctypes.create_string_buffer(_SIGACTION_BYTES)
    sigaction(signal.SIGSEGV, None, on_segfault)
    try:
        yield
    finally:
        sigaction(signal.SIGSEGV, on_segfault, None)
        if sys.excepthook.__module__ == "tvm":
            sys.excepthook = excepthook


@contextmanager
def _keeping_path() -> Iterator[None]:
    before = set(sys.path)
    try:
        yield
    finally:
        for folder in set(sys.path) - before:
            if "tilelang" in folder:
                sys.path.remove(folder)


@contextmanager
def _without_readline() -> Iterator[None]:
    """TVM imports it for its debugger, and does without if that fails."""
    sys.modules.setdefault("readline", None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if sys.modules["readline"] is None:
            del sys.modules["readline"]


def _import_tilelang() -> None:
    with (
        _keeping_variables(),
        _keeping_handlers(),
        _keeping_path(),
        _without_readline(),
        tempfile.TemporaryDirectory() as unused_cache,
    ):
        os.environ["TILELANG_CACHE_DIR"] = unused_cache
        importlib.import_module("tilelang")


if "tilelang" not in sys.modules:
    _import_tilelang()
