"""Addresses the rows that a main loop loads from one pointer, which is computed before the loop."""

from collections.abc import Callable
from dataclasses import dataclass, field

import tilelang.language as T

from attention.kernels.common.sequences import RowSet
from fused_softmax.blocks.tile import GatheredTile, Tile
from fused_softmax.runtime.language.inline_ptx import global_address, opaque
from fused_softmax.runtime.language.tracing import Buffer, Expr


class RowPointer:
    """Points into a (slot, row, head, dim) tensor, at the slot or the head that all of a loop's rows share.

    Left alone, NVRTC keeps each term of such an address in two registers, or recomputes it in every step.
    """

    def __init__(self, tensor: Buffer, *, slot: Expr = None, head: Expr = None) -> None:
        self._tensor = tensor
        common = slot, None, head
        self._varying = [axis for axis, index in enumerate(common) if index is None]
        self._pointer = opaque(global_address(tensor, *(0 if x is None else x for x in common), 0))

    def tile(self, rows: RowSet) -> Tile:
        """Like `rows.of(tensor)`."""

        def address(row: Expr) -> Expr:
            index = rows.index(row)
            strides = self._tensor.strides
            elements = sum(T.Cast("int64", index[axis]) * strides[axis] for axis in self._varying)
            return self._pointer + T.Cast("uint64", elements * self._tensor.dtype.bytes)

        return _AddressedTile(**vars(rows.of(self._tensor)), address=address)


@dataclass(frozen=True)
class _AddressedTile(GatheredTile):
    address: Callable[[Expr], Expr] = field(kw_only=True)

    def row_address(self, row: Expr) -> Expr:
        return self.address(row)
