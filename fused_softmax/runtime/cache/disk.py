"""The on-disk cache of generated code. Entries are named by their inputs, and all are disposable.

An entry ends in the SHA-256 of the rest, because loading a truncated library would crash the interpreter.
It is only ever renamed into place or unlinked, so readers take no lock. Its mtime is its last use.
"""

import hashlib
import logging
import os
import re
import tempfile
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from platformdirs import user_cache_dir

from fused_softmax.runtime.cache.digests import DIGEST_LENGTH

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_USUAL_ENTRY_BYTES = 2**18
_DEFAULT_LIMIT_MB = "2000"
# The folder may hold the user's files too, and those are never removed.
_ENTRY_NAME = re.compile(
    rf"[0-9a-f]{{{DIGEST_LENGTH}}}\.(so|json|ptx|cubin)(\.lock|(\.[0-9a-f]{{32}})?\.partial)?"
)

# Called when an entry is missing, before the wait for it.
on_miss: ContextVar[Callable[[], None]] = ContextVar("on_miss", default=lambda: None)
_first_to_log: dict[str, object] = {}  # by message


class Entry(NamedTuple):
    content: bytes
    path: Path | None  # where it was a moment ago, if it could be kept


def cache_directory() -> Path:
    return Path(os.environ.get("FUSED_SOFTMAX_CACHE") or user_cache_dir("fused-softmax")).absolute()


def size_limit() -> int:
    """Returns the cache's max size, in bytes."""
    setting = os.environ.get("FUSED_SOFTMAX_CACHE_MB") or _DEFAULT_LIMIT_MB
    if not setting.isdecimal():
        raise ValueError(f"FUSED_SOFTMAX_CACHE_MB is {setting!r}; unset it, or make it a whole number of MB")
    return int(setting) * 10**6


def make_writable(folder: Path) -> None:
    """Creates the folder, and raises OSError unless a file can be written in it."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as file:
        file.write(bytes(_USUAL_ENTRY_BYTES))


def cached_entry(
    name: str, compute: Callable[[], bytes], may_keep: Callable[[], bool] = lambda: True
) -> Entry:
    """Returns the entry `name`. If there is none, one process makes it by `compute` while the others wait.

    `may_keep` is asked afterwards. A library can be loaded from the entry's path, in spite of the checksum.
    """
    path = cache_directory() / name
    entry = _read(path)
    if entry is not None:
        return entry
    on_miss.get()()
    limit = size_limit()
    with ExitStack() as held:
        try:
            make_writable(path.parent)
            lock = held.enter_context(FileLock(f"{path}.lock"))
        except OSError as error:
            _log_not_kept(path.parent, error)
        else:
            held.callback(_remove, Path(lock.lock_file))  # whoever waits for it then finds the entry
            _log_once(f"They are kept in {path.parent}")
            return _read(path) or _compute_and_keep(path, compute, may_keep, limit)
    return Entry(compute(), None)


def cached_bytes(name: str, compute: Callable[[], bytes]) -> bytes:
    """Returns the content of `cached_entry`."""
    return cached_entry(name, compute).content


def cached_quietly(name: str, compute: Callable[[], bytes]) -> bytes:
    """Like `cached_bytes`, for what needs no compiler: it takes no lock, and logs and reports nothing."""
    path = cache_directory() / name
    entry = _read(path)
    if entry is not None:
        return entry.content
    content = compute()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        _write(path, content)
        _evict_beyond(size_limit())
    return content


def entry_sizes() -> dict[Path, int]:
    """Returns each entry's bytes, with the most recently used first."""
    found = {}
    for path in cache_directory().glob("*"):
        with suppress(FileNotFoundError):
            if _ENTRY_NAME.fullmatch(path.name):
                found[path] = path.stat()
    latest_first = sorted(found, key=lambda path: -found[path].st_mtime_ns)
    return {path: found[path].st_size for path in latest_first}


def _read(path: Path) -> Entry | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    content = stored[:-_CHECKSUM_BYTES]
    if hashlib.sha256(content).digest() != stored[-_CHECKSUM_BYTES:]:
        return None
    with suppress(OSError):
        os.utime(path)
    return Entry(content, path)


def _compute_and_keep(
    path: Path, compute: Callable[[], bytes], may_keep: Callable[[], bool], limit: int
) -> Entry:
    content = compute()
    if not may_keep():
        return Entry(content, None)
    try:
        _write(path, content)
    except FileNotFoundError:  # the cache was cleared meanwhile
        return Entry(content, None)
    except OSError as error:
        _log_not_kept(path.parent, error)
        return Entry(content, None)
    _evict_beyond(limit)
    return Entry(content, path)


def _write(path: Path, content: bytes) -> None:
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content + hashlib.sha256(content).digest())
        partial.replace(path)
    except OSError:
        _remove(partial)
        raise


def _evict_beyond(limit: int) -> None:
    total = 0
    for path, size in entry_sizes().items():
        total += size
        if total > limit:
            _remove(path)


def _remove(path: Path) -> None:
    with suppress(OSError):  # another process was first, or it is another user's
        path.unlink()


def _log_not_kept(folder: Path, error: OSError) -> None:
    _log_once(f"They are not kept: {folder} cannot be written ({error.strerror}), so set FUSED_SOFTMAX_CACHE")


def _log_once(where_kept: str) -> None:
    this_call = object()
    is_first = _first_to_log.setdefault(where_kept, this_call) is this_call  # atomic: several threads compile
    if is_first and not os.environ.get("FUSED_SOFTMAX_QUIET"):
        logging.getLogger("fused_softmax").warning(
            "fused_softmax is compiling kernels, for seconds each. %s. FUSED_SOFTMAX_QUIET=1 hides this.",
            where_kept,
        )
