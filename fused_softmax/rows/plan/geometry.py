"""Describes tensors of any rank and strides by the four axes that the row kernels know."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fused_softmax.rows.operations.descriptors import Operand, Span, X
from fused_softmax.rows.operations.softmax import CAUSAL
from fused_softmax.rows.specs import PerAxis

_MIN_ROWS_ACROSS = 4  # side by side; with fewer, vectors across them would be mostly empty
_ROW_AXES = len(PerAxis._fields) - 1  # all but the column


class Placement(NamedTuple):
    """All that planning needs to know about a tensor."""

    dtype: torch.dtype
    shape: Sequence[int]
    strides: Sequence[int]
    misalignment: int  # in bytes

    @staticmethod
    def contiguous(dtype: torch.dtype, shape: Sequence[int]) -> "Placement":
        """Returns the placement of a new tensor."""
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return Placement(dtype, shape, strides, misalignment=0)


@dataclass(frozen=True)
class Geometry:
    """The sizes of the four axes, and each operand's strides along them."""

    outers: int
    inners: int
    rows: int
    cols: int
    strides: Mapping[str, PerAxis]  # by the operand's name
    interleaved: bool  # in `x`, neighbouring rows are adjacent and a row's own elements are not

    @property
    def all_rows(self) -> int:
        return self.outers * self.inners * self.rows


class _Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # of each operand, of which `x` is first


def extent_of(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Returns the distance from a tensor's first element to just past its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def geometry_of(
    operands: Sequence[Operand], placements: Mapping[str, Placement], dim: int, causal: bool
) -> Geometry | None:
    """Returns the axes of the operands, of which `x` is first, or None if their strides need over four."""
    shape = tuple(placements[X.name].shape) or (1,)
    rank = len(shape)
    strides = {each.name: _broadcast_strides(each, placements[each.name], rank, dim) for each in operands}
    if causal:  # it is addressed like an operand: an element's offset is its key minus its query
        strides[CAUSAL.name] = [0] * (rank - 2) + [-1, 1]
    axes = list(map(_Axis, shape, zip(*strides.values(), strict=True)))
    column = axes.pop(dim)
    others = _merged(axes)
    if len(others) > _ROW_AXES:
        return None

    def lies_across(axis: _Axis) -> bool:
        has_gaps = column.strides[0] != 1 and column.size > 1
        return has_gaps and axis.strides[0] == 1 and axis.size >= _MIN_ROWS_ACROSS

    # Tiles span the row axis, so that is the one whose elements are adjacent, or else the longest.
    unused = _Axis(1, (0,) * len(strides))
    row = max(others, key=lambda axis: (lies_across(axis), axis.size), default=unused)
    outside = [axis for axis in others if axis is not row]
    outer, inner = [unused, unused, *outside][-2:]
    by_operand = map(PerAxis, outer.strides, inner.strides, row.strides, column.strides)
    return Geometry(
        outers=outer.size,
        inners=inner.size,
        rows=row.size,
        cols=column.size,
        strides=dict(zip(strides, by_operand, strict=True)),
        interleaved=lies_across(row),
    )


def _broadcast_strides(operand: Operand, placement: Placement, rank: int, dim: int) -> list[int]:
    """Returns an operand's stride along each of `x`'s dimensions: 0 where it has one value for all."""
    pairs = zip(placement.shape, placement.strides, strict=True)
    strides = [stride if size > 1 else 0 for size, stride in pairs]
    if operand.is_shared_by_rows:
        return [strides[0] if axis == dim else 0 for axis in range(rank)]
    if operand.span is Span.TOTALS:  # kernels address its first dimension as columns
        strides.insert(dim, strides.pop(0))
    if operand.span is Span.ROW and len(strides) == rank - 1:
        strides.insert(dim, 0)
    return [0] * (rank - len(strides)) + strides


def _merged(axes: list[_Axis]) -> list[_Axis]:
    """Joins neighbouring axes that every operand steps through evenly, and drops those of size 1."""
    merged: list[_Axis] = []
    for axis in axes:
        if merged and merged[-1].strides == tuple(axis.size * stride for stride in axis.strides):
            merged[-1] = _Axis(merged[-1].size * axis.size, axis.strides)
        elif axis.size != 1:
            merged.append(axis)
    return merged
