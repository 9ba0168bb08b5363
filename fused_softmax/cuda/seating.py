"""Which elements of a row kernel's tile a thread holds."""

from fused_softmax.blocks.layout import FragmentLayout
from fused_softmax.runtime.tracing import Expr
from fused_softmax.specs import CudaRows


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
