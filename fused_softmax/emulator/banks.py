"""Counts of shared-memory bank conflicts, for tests to assert on."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

counted_conflicts: ContextVar[Counter[str] | None] = ContextVar("counted_conflicts", default=None)


@contextmanager
def bank_conflicts() -> Iterator[Counter[str]]:
    """Counts the excess wavefronts of the launches in this context, by "file:line"."""
    conflicts: Counter[str] = Counter()
    token = counted_conflicts.set(conflicts)
    try:
        yield conflicts
    finally:
        counted_conflicts.reset(token)
