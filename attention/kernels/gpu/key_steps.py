"""The main loop of a GPU's forward and decode kernels: which keys each step takes."""

from attention.kernels.common.query_tiles import QueryTile
from attention.kernels.common.sequences import RowSet
from fused_softmax.blocks import Span
from fused_softmax.runtime.language.tracing import Expr, settled


class KeySteps:
    """The `count` tiles of keys that a tile of queries visits, one per step."""

    def __init__(self, tile: QueryTile, size: int) -> None:
        self.tile = tile
        self.size = size
        tiles = tile.keys.tiles(size)
        self.first = settled(tiles.start)
        self.count = tile.block_list.count if tile.block_list else settled(tiles.stop - tiles.start)

    def span(self, step: Expr) -> Span:
        number = self.tile.block_list.tile(step) if self.tile.block_list else self.first + step
        return Span(number * self.size, (number + 1) * self.size)

    def rows(self, step: Expr) -> RowSet:
        return self.tile.key_rows(self.span(step))
