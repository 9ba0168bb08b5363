"""Which elements of a row kernel's tile a thread holds."""

import tilelang.language as T

from fused_softmax.blocks.layout import FragmentLayout
from fused_softmax.rows.specs import CudaRows
from fused_softmax.runtime.tracing import Expr, settled


class Seating:
    """With vectors across the rows, the tile is the transpose of its `FragmentLayout`.

    The threads that share a row are `stride` apart, and this one is number `place` among them.
    """

    def __init__(self, spec: CudaRows, thread: Expr) -> None:
        self._across, self._thread = spec.across, thread
        tile = spec.tile
        if spec.across:
            self._layout = FragmentLayout(
                tile.cols, tile.rows, tile.threads, tile.cols // tile.lanes, 1, spec.vector
            )
        elif spec.layout == "coalesced":
            self._layout = FragmentLayout(tile.rows, tile.cols, tile.threads, 1, 1, spec.vector)
        else:
            self._layout = getattr(FragmentLayout, spec.layout)(tile.rows, tile.cols, tile.threads)
        self.registers = self._layout.registers
        self.slots = spec.vector if spec.across else self._layout.rows_per_lane
        self.stride = tile.threads // tile.lanes if spec.across else 1
        self.place = thread // self.stride % tile.lanes

    def position(self, register: Expr) -> tuple[Expr, Expr]:
        return self._oriented(self._layout.position(self._thread, register))

    def from_first(self, register: Expr) -> tuple[Expr, Expr]:
        """The rows and columns from register 0 to `register`, which are the same for every thread."""
        return self._oriented(self._layout.position(0, register))

    def slot(self, register: Expr) -> Expr:
        return register % self.slots if self._across else self._layout.slot(register)

    def row(self, slot: Expr) -> Expr:
        return self.position(slot)[0] if self._across else self._layout.row(self._thread, slot)

    def _oriented(self, position: tuple[Expr, Expr]) -> tuple[Expr, Expr]:
        return (position[1], position[0]) if self._across else position


class Stretch:
    """A seating on `count` columns, of which the first is at offset `first` in `x`.

    If the kernel peels, vectors begin where one does in memory. The columns before the first whole vector and
    after the last go one to a lane, in a register after all the others.
    """

    def __init__(self, spec: CudaRows, seating: Seating, first: Expr, count: Expr, masked: bool) -> None:
        self._spec, self._seating, self._count, self._masked = spec, seating, count, masked
        if spec.peels:
            self._head = settled(T.min(T.cast(-first & spec.vector - 1, "int32"), count))
            self._body = settled(count - self._head & -spec.vector)
            self._loose = settled(seating.place + T.Select(seating.place < self._head, 0, self._body))

    def position(self, register: Expr) -> tuple[Expr, Expr]:
        row, column = self._seating.position(register)
        if not self._spec.peels:
            return row, column
        return self._seating.row(0), self._unless_loose(register, self._head + column, self._loose)

    def has(self, register: Expr) -> Expr:
        """Vectors along the row are there whole or not at all."""
        spec = self._spec
        first = register // spec.vector * spec.vector if spec.aligned and not spec.across else register
        column = self._seating.position(first)[1]
        if spec.peels:
            return self._unless_loose(register, column < self._body, self._loose < self._count)
        return not self._masked or column < self._count

    def _unless_loose(self, register: Expr, usual: Expr, loose: Expr) -> Expr:
        return T.Select(register < self._seating.registers, usual, loose)
