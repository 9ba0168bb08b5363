"""Finds where each traced tensor's dimensions lie among the rows and the columns.

Shapes cannot tell: a vector may have a value per row or per column, and there may be as many of both. But use
does. Tensors that broadcast together end at the same dimension, and one that is reduced ends at the columns.
"""

from typing import NamedTuple


class End(NamedTuple):
    """Where a tensor's last dimension is: `offset` dimensions to the left of its `group`'s origin."""

    group: int
    offset: int = 0

    def moved_left(self, dimensions: int) -> "End":
        return End(self.group, self.offset + dimensions)


COLUMNS = End(group=0)


class Axes:
    """The groups of tensors whose places are known relative to each other. It is a union-find structure."""

    def __init__(self) -> None:
        self._origins = [COLUMNS]  # by group: where its origin is, in an earlier group or in itself

    def new_end(self) -> End:
        """Returns the end of a tensor that has not been used yet."""
        self._origins.append(End(len(self._origins)))
        return self._origins[-1]

    def align(self, a: End, b: End) -> bool:
        """Notes that two ends are at the same dimension. Returns False if they are known not to be."""
        first, second = sorted([self._resolved(a), self._resolved(b)])
        if first.group == second.group:
            return first == second
        self._origins[second.group] = first.moved_left(-second.offset)
        return True

    def left_of_columns(self, end: End) -> int | None:
        """Returns how many dimensions follow that end: 0 for the columns. None if no use has said."""
        end = self._resolved(end)
        return end.offset if end.group == COLUMNS.group else None

    def _resolved(self, end: End) -> End:
        while self._origins[end.group].group != end.group:
            end = self._origins[end.group].moved_left(end.offset)
        return end
