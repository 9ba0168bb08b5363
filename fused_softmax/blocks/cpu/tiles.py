"""The base class of the CPU's tiles, which live in scratch memory and call the primitives in include/."""

import copy
from typing import Any, TypeVar

import tilelang.language as T

from fused_softmax.blocks.scores import Scores
from fused_softmax.runtime.language.tracing import Buffer, Expr

Self = TypeVar("Self", bound="CpuTile")

WIDEST_VECTOR = 16  # floats


def call(primitive: str, *arguments: Expr) -> None:
    T.evaluate(T.call_extern("void", primitive, *arguments))


def start_of(buffer: Buffer) -> Expr:
    return T.address_of(buffer[(0,) * len(buffer.shape)])


def whole_vectors(words: Expr) -> Expr:
    """Rounds `words` up to a multiple of the widest SIMD vector."""
    return (words + WIDEST_VECTOR - 1) & -WIDEST_VECTOR


class CpuTile(Scores):
    """A tile that one thread owns: `slots` rows, each with `count` of its `capacity` columns in use."""

    buffer: Buffer

    def __init__(self, slots: int, capacity: int) -> None:
        self.slots = slots
        self.capacity = capacity
        self.count = capacity

    def first(self: Self, count: Expr) -> Self:
        """A view of the first `count` columns."""
        view = copy.copy(self)
        view.count = count
        return view

    def sum_shares(self, shares: Buffer) -> None:
        """Does nothing: one thread owns each row, so its partial sum is the whole sum."""

    def each_slot(self) -> Any:
        return T.serial(self.slots)

    def row(self, slot: Expr) -> Expr:
        return slot

    @property
    def leads_its_rows(self) -> Expr:
        return True
