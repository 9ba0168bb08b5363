"""The on-disk cache of generated code. Entries are named by their inputs, and all are disposable.

An entry ends in the SHA-256 of the rest, because loading a truncated library would crash the interpreter.
"""

import functools
import hashlib
import json
import logging
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from filelock import FileLock
from platformdirs import user_cache_dir

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cache_directory() -> Path:
    return Path(os.environ.get("FUSED_SOFTMAX_CACHE") or user_cache_dir("fused-softmax")).absolute()


def make_writable(folder: Path) -> None:
    """Creates the folder, and raises OSError unless a file can be made in it."""
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def digest_files(paths: Iterable[Path]) -> str:
    return digest(*(hashlib.sha256(path.read_bytes()).digest() for path in sorted(paths)))


def cached_file(name: str, compute: Callable[[], bytes]) -> Path:
    """A whole entry, made by `compute` if there is none. Its checksum does not trouble a library's loader."""
    path = cache_directory() / name
    if _is_whole(path):
        return path
    try:
        lock = _locked(path)
        _announce(f"They are kept in {path.parent}")
    except OSError:
        _announce(f"They are not kept: {path.parent} cannot be written, so set FUSED_SOFTMAX_CACHE")
        lock = _locked(path := Path(_scratch(os.getpid()).name, name))
    with lock:
        if not _is_whole(path):
            content, partial = compute(), path.with_name(f"{name}.partial")
            partial.write_bytes(content + hashlib.sha256(content).digest())
            partial.replace(path)
    return path


def cached_bytes(name: str, compute: Callable[[], bytes]) -> bytes:
    return cached_file(name, compute).read_bytes()[:-_CHECKSUM_BYTES]


def cached_json(key: str, compute: Callable[[], Any]) -> Any:
    return json.loads(cached_bytes(f"{key}.json", lambda: json.dumps(compute()).encode()))


def _is_whole(path: Path) -> bool:
    try:
        entry = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(entry[:-_CHECKSUM_BYTES]).digest() == entry[-_CHECKSUM_BYTES:]


def _locked(path: Path) -> Any:
    make_writable(path.parent)
    return FileLock(f"{path}.lock").acquire()


@functools.cache
def _scratch(process: int) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix=f"fused-softmax-{process}-")


@functools.cache
def _announce(where: str) -> None:
    if not os.environ.get("FUSED_SOFTMAX_QUIET"):
        logging.getLogger("fused_softmax").warning(
            "fused_softmax is compiling kernels, for seconds each. %s. FUSED_SOFTMAX_QUIET=1 hides this.",
            where,
        )
