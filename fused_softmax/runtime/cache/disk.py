"""The on-disk cache of generated code. Entries are named by their inputs, and all are disposable.

An entry ends in the SHA-256 of the rest, because loading a truncated library would crash the interpreter.
It is only ever renamed into place or unlinked, so readers take no lock. Its mtime is its last use.
"""

import hashlib
import json
import logging
import os
import re
import tempfile
import uuid
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock
from platformdirs import user_cache_dir

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_USUAL_ENTRY_BYTES = 2**18
_DEFAULT_LIMIT_MB = "2000"
# The folder may hold the user's files too, and those are never removed.
_OURS = re.compile(r"[0-9a-f]{32}\.(so|json|ptx|cubin)(\.lock|(\.[0-9a-f]{32})?\.partial)?")

on_miss: ContextVar[Callable[[], None]] = ContextVar("on_miss", default=lambda: None)
_said: dict[str, object] = {}


class Entry(NamedTuple):
    content: bytes
    path: Path | None  # where it was a moment ago, if it could be kept


def cache_directory() -> Path:
    return Path(os.environ.get("FUSED_SOFTMAX_CACHE") or user_cache_dir("fused-softmax")).absolute()


def size_limit() -> int:
    setting = os.environ.get("FUSED_SOFTMAX_CACHE_MB") or _DEFAULT_LIMIT_MB
    if not setting.isdecimal():
        raise ValueError(f"FUSED_SOFTMAX_CACHE_MB is {setting!r}; unset it, or make it a whole number of MB")
    return int(setting) * 10**6


def make_writable(folder: Path) -> None:
    """Creates the folder, and raises OSError unless a file can be written in it."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as file:
        file.write(bytes(_USUAL_ENTRY_BYTES))


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def digest_files(paths: Iterable[Path]) -> str:
    return digest(*(hashlib.sha256(path.read_bytes()).digest() for path in sorted(paths)))


def cached_entry(name: str, compute: Callable[[], bytes]) -> Entry:
    """A whole entry, made by `compute` if there is none. Its checksum does not trouble a library's loader."""
    path = cache_directory() / name
    if entry := _read(path):
        return entry
    on_miss.get()()
    limit = size_limit()
    with ExitStack() as held:
        try:
            make_writable(path.parent)
            lock = held.enter_context(FileLock(f"{path}.lock"))
            held.callback(_remove, Path(lock.lock_file))  # whoever waits for it then finds the entry
        except OSError as error:
            _say_not_kept(path.parent, error)
        else:
            _say(f"They are kept in {path.parent}")
            return _read(path) or _write(path, compute(), limit)
    return Entry(compute(), None)


def cached_bytes(name: str, compute: Callable[[], bytes]) -> bytes:
    return cached_entry(name, compute).content


def cached_json(key: str, compute: Callable[[], Any]) -> Any:
    return json.loads(cached_bytes(f"{key}.json", lambda: json.dumps(compute()).encode()))


def entry_sizes() -> dict[Path, int]:
    """Most recently used first."""
    found = {}
    for path in cache_directory().glob("*"):
        with suppress(FileNotFoundError):
            if _OURS.fullmatch(path.name):
                found[path] = path.stat()
    return {path: found[path].st_size for path in sorted(found, key=lambda path: -found[path].st_mtime_ns)}


def _read(path: Path) -> Entry | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    content, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
    if hashlib.sha256(content).digest() != checksum:
        return None
    with suppress(OSError):
        os.utime(path)
    return Entry(content, path)


def _write(path: Path, content: bytes, limit: int) -> Entry:
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content + hashlib.sha256(content).digest())
        partial.replace(path)
    except OSError as error:
        _remove(partial)
        if not isinstance(error, FileNotFoundError):  # then the cache was cleared meanwhile
            _say_not_kept(path.parent, error)
        return Entry(content, None)
    total = 0
    for entry, size in entry_sizes().items():
        if (total := total + size) > limit:
            _remove(entry)
    return Entry(content, path)


def _remove(path: Path) -> None:
    with suppress(OSError):  # another process was first, or it is another user's
        path.unlink()


def _say_not_kept(folder: Path, error: OSError) -> None:
    _say(f"They are not kept: {folder} cannot be written ({error.strerror}), so set FUSED_SOFTMAX_CACHE")


def _say(where: str) -> None:
    is_first = _said.setdefault(where, mine := object()) is mine  # several threads compile
    if is_first and not os.environ.get("FUSED_SOFTMAX_QUIET"):
        logging.getLogger("fused_softmax").warning(
            "fused_softmax is compiling kernels, for seconds each. %s. FUSED_SOFTMAX_QUIET=1 hides this.",
            where,
        )
