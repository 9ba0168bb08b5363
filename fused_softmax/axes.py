"""Names for a tensor's dimensions, from which the ops' rules for `vmap` and DTensors follow."""

from enum import Enum


class Axis(Enum):
    """A dimension along which an op's work can be divided."""

    BATCH = "batch"
    HEAD = "head"


# Tensors have the same label on dimensions that belong together, as in `einsum`. An op whose dimensions have
# no fixed meaning numbers them instead.
Label = Axis | int
# One entry per dimension of a tensor. None is a dimension that the op needs whole.
Axes = tuple[Label | None, ...]
