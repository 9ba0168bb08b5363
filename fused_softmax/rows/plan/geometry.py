"""Describes tensors of any rank and strides by the four axes that the row kernels know."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fused_softmax.rows.specs import AXES, BY_COLUMN, ELEMENTWISE

_FEWEST_ACROSS = 4  # rows side by side; with fewer, vectors across them would be mostly empty


class Placement(NamedTuple):
    """All that planning needs to know about a tensor."""

    name: str
    dtype: torch.dtype
    shape: Sequence[int]
    strides: Sequence[int]
    misalignment: int  # in bytes

    @property
    def extent(self) -> int:
        """The distance from the first element to just past the last."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))


@dataclass(frozen=True)
class Geometry:
    outers: int
    inners: int
    rows: int
    cols: int
    strides: Mapping[str, tuple[int, ...]]  # by operand, along `AXES`
    interleaved: bool  # in `x`, neighbouring rows are adjacent and a row's own elements are not

    @property
    def all_rows(self) -> int:
        return self.outers * self.inners * self.rows


def geometry_of(placements: Sequence[Placement], dim: int, causal: bool) -> Geometry | None:
    """The axes of the operands, of which `x` is first. None if their strides need more than four."""
    shape = tuple(placements[0].shape) or (1,)
    strides = {placement.name: _broadcast(placement, len(shape), dim) for placement in placements}
    if causal:
        strides["causal"] = [0] * (len(shape) - 2) + [-1, 1]
    axes = [(size, tuple(steps[axis] for steps in strides.values())) for axis, size in enumerate(shape)]
    column = axes.pop(dim)
    kept = _merged(axes)
    if len(kept) >= len(AXES):
        return None

    def lies_across(axis: _Axis) -> bool:
        return axis[1][0] == 1 and axis[0] >= _FEWEST_ACROSS and column[1][0] != 1 and column[0] > 1

    row = max(kept, key=lambda axis: (lies_across(axis), axis[0]), default=None)
    kept.sort(key=lambda axis: axis is row)
    axes = [(1, (0,) * len(strides))] * (len(AXES) - 1 - len(kept)) + [*kept, column]
    by_operand = dict(zip(strides, zip(*(steps for _, steps in axes), strict=True), strict=True))
    outers, inners, rows, cols = (size for size, _ in axes)
    return Geometry(outers, inners, rows, cols, by_operand, lies_across(axes[-2]))


_Axis = tuple[int, tuple[int, ...]]  # a size, and each operand's stride


def _broadcast(placement: Placement, rank: int, dim: int) -> list[int]:
    """An operand's stride along each of `x`'s dimensions. One with a value a row may lack `dim`."""
    strides = [stride * (size > 1) for size, stride in zip(placement.shape, placement.strides, strict=True)]
    if placement.name in BY_COLUMN:
        return [strides[0] * (axis == dim) for axis in range(rank)]
    if placement.name == "totals":  # kernels address its first dimension as columns
        strides.insert(dim, strides.pop(0))
    if placement.name not in ELEMENTWISE and len(strides) == rank - 1:
        strides.insert(dim, 0)
    return [0] * (rank - len(strides)) + strides


def _merged(axes: list[_Axis]) -> list[_Axis]:
    """Joins neighbouring axes that every operand steps through evenly."""
    merged: list[_Axis] = []
    for size, steps in axes:
        if merged and merged[-1][1] == tuple(size * step for step in steps):
            merged[-1] = (merged[-1][0] * size, steps)
        elif size != 1:
            merged.append((size, steps))
    return merged
