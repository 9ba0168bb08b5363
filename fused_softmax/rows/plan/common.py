"""What a choice of tile comes to, on either back end."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from fused_softmax.rows.plan.geometry import Geometry
from fused_softmax.rows.specs import CpuRows, CudaRows

STRATEGIES = ("thread", "warp", "block", "split")
LAYOUTS = ("coalesced", "contiguous", "split_rows")


class Forced(NamedTuple):
    """What the user has chosen in the planner's place."""

    strategy: str | None = None
    layout: str | None = None

    def splits(self, pays: bool) -> bool:
        return self.strategy == "split" if self.strategy else pays


UNFORCED = Forced()


@dataclass(frozen=True)
class Tiling:
    strategy: str
    kernel: CpuRows | CudaRows
    rows: int
    cols: int
    parts: int = 1
    part_cols: int = 0

    @property
    def copies(self) -> int:
        """The blocks that share a row."""
        return self.parts * (self.kernel.cluster if isinstance(self.kernel, CudaRows) else 1)

    def blocks(self, geometry: Geometry) -> int:
        """The blocks that cover all rows, for each part."""
        return geometry.outers * geometry.inners * tiles_in(geometry.rows, self.rows)

    def workspace_size(self, geometry: Geometry) -> int:
        """The float64 values that hold a split's partial results."""
        return (self.parts > 1) * self.kernel.task.state_size * self.parts * geometry.all_rows

    def split(self, geometry: Geometry, parts: int) -> "Tiling":
        """Splits each row into about that many parts, each of whole tiles."""
        tiles = tiles_in(geometry.cols, self.cols)
        if tiles < 2:
            raise ValueError(
                f"strategy 'split' needs rows longer than a tile of {self.cols}, not of {geometry.cols}: "
                "leave strategy out"
            )
        each = tiles_in(tiles, max(parts, 2))
        return replace(self, strategy="split", parts=tiles_in(tiles, each), part_cols=each * self.cols)


def tiles_in(length: int, size: int) -> int:
    return -(-length // size)
