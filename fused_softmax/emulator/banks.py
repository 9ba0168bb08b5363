"""Counts of shared-memory bank conflicts, for tests to assert on."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

counted_conflicts: ContextVar[Counter[str] | None] = ContextVar("counted_conflicts", default=None)


@contextmanager
def bank_conflicts() -> Iterator[Counter[str]]:
    """The excess wavefronts of the launches inside, by "file:line". A line that has none counts 0."""
    conflicts: Counter[str] = Counter()
    token = counted_conflicts.set(conflicts)
    try:
        yield conflicts
    finally:
        counted_conflicts.reset(token)
