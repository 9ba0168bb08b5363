"""Hashes that name the cache's entries."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

DIGEST_LENGTH = 32  # hexadecimal digits: 128 bits never collide by chance


def digest(*parts: object) -> str:
    """Hashes values by their `repr`, which must be the same in every process."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:DIGEST_LENGTH]


def digest_files(paths: Iterable[Path]) -> str:
    """Hashes the files' contents, but not their paths."""
    return digest(*(hashlib.sha256(path.read_bytes()).digest() for path in sorted(paths)))
