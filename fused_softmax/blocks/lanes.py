"""Sets of threads as strided ranges, and how far apart their members are."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

import tilelang.language as T

from fused_softmax.blocks.scalars import all_of
from fused_softmax.runtime.language.inline_ptx import opaque
from fused_softmax.runtime.language.tracing import Expr

WARP = 32
WARPGROUP = 128
_MAX_THREADS = 1024  # per block


def lane() -> Expr:
    """The calling thread's number in its warp."""
    return T.get_thread_binding() % WARP


def opaque_thread() -> Expr:
    """The calling thread's number in its block. In a loop, what follows from it is computed anew.

    That takes a few instructions, where NVRTC would keep every derived address in a register of its own.
    """
    return opaque(T.get_thread_binding()) & (_MAX_THREADS - 1)  # the mask tells NVRTC that it is small


class Scope(IntEnum):
    """The smallest unit of the hardware that holds a set of lanes, and so how they exchange values.

    Scopes are ordered, from the smallest to the largest.

    Attributes:
        THREAD: One thread, which needs only its registers.
        WARP: Lanes of one warp, which shuffle.
        WARPGROUP: Lanes of one group of four warps, which go through shared memory.
        BLOCK: Any lanes of the block, which go through shared memory.

    Example:
        >>> from fused_softmax.blocks import FragmentLayout, Scope
        >>> FragmentLayout.contiguous(1, 256, lanes=64).scope > Scope.WARP
        True
    """

    THREAD = 0
    WARP = 1
    WARPGROUP = 2
    BLOCK = 3


@dataclass(frozen=True)
class Lanes:
    """A strided range of threads: `offset`, `offset + stride`, and so on. Iterating gives their indices.

    Args:
        extent: How many threads there are.
        offset: The first thread.
        stride: The distance between two of them.

    Raises:
        ValueError: `extent` or `offset` is negative, or `stride` is below 1.

    Members:
        within, congruent, contains

    Example:
        >>> from fused_softmax.blocks import Lanes
        >>> lanes = Lanes(32).within(8, 16).congruent(1, 2)
        >>> list(lanes), lanes.contains(11)
        ([9, 11, 13, 15], True)
    """

    extent: int
    offset: int = 0
    stride: int = 1

    def __post_init__(self) -> None:
        if self.extent < 0 or self.offset < 0 or self.stride < 1:
            raise ValueError(f"{self}: extent and offset must be at least 0, and stride at least 1")

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.offset, self.last + 1, self.stride))

    @property
    def last(self) -> int:
        return self.offset + (self.extent - 1) * self.stride

    def contains(self, thread: Expr) -> Expr:
        """Returns the condition that `thread`, an integer or a TIR expression, is one of these lanes."""
        on_stride = self.stride == 1 or thread % self.stride == self.offset % self.stride
        return all_of(thread >= self.offset, thread <= self.last, on_stride)

    def within(self, start: int, stop: int) -> "Lanes":
        """Returns those of the lanes that are at least `start` and below `stop`."""
        return _spaced([thread for thread in self if start <= thread < stop], self.stride)

    def congruent(self, remainder: int, modulus: int) -> "Lanes":
        """Returns those of the lanes that leave `remainder` when divided by `modulus`."""
        if modulus < 1:
            raise ValueError(f"modulus must be at least 1, not {modulus}")
        return _spaced(
            [thread for thread in self if thread % modulus == remainder], math.lcm(self.stride, modulus)
        )

    @property
    def scope(self) -> Scope:
        for scope, size in ((Scope.THREAD, 1), (Scope.WARP, WARP), (Scope.WARPGROUP, WARPGROUP)):
            if self.extent == 0 or self.offset // size == self.last // size:
                return scope
        return Scope.BLOCK

    @property
    def member_mask(self) -> int:
        """The mask that a shuffle among exactly these lanes takes."""
        if self.scope > Scope.WARP:
            raise ValueError(f"{self} spans several warps, so it has no member mask: narrow it with `within`")
        return sum(1 << thread % WARP for thread in self)


def _spaced(threads: list[int], stride: int) -> Lanes:
    return Lanes(len(threads), threads[0], stride) if threads else Lanes(0)
