"""The on-disk cache of generated code. Entries are named by their inputs, and all are disposable."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from filelock import FileLock
from platformdirs import user_cache_dir


def cache_directory() -> Path:
    return Path(os.environ.get("FUSED_SOFTMAX_CACHE") or user_cache_dir("fused-softmax"))


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def digest_files(paths: Iterable[Path]) -> str:
    return digest(*(hashlib.sha256(path.read_bytes()).digest() for path in sorted(paths)))


def cached_file(key: str, suffix: str, write: Callable[[Path], object]) -> Path:
    """The entry for `key`, made by `write` if it is missing. It appears whole or not at all."""
    path = cache_directory() / f"{key}{suffix}"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            if not path.exists():
                partial = path.with_name(f"{key}.partial{suffix}")
                write(partial)
                partial.replace(path)
    return path


def cached_json(key: str, compute: Callable[[], Any]) -> Any:
    return json.loads(
        cached_file(key, ".json", lambda path: path.write_text(json.dumps(compute()))).read_text()
    )
