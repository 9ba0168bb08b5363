"""How a call's rows are cut into tiles and parts, on any back end."""

from dataclasses import dataclass, replace
from enum import Enum
from typing import Generic, NamedTuple, TypeVar

from fused_softmax.rows.plan.geometry import Geometry
from fused_softmax.rows.specs import Layout, Phase, RowKernel

Kernel = TypeVar("Kernel", bound=RowKernel)


class Strategy(Enum):
    """What reduces one row."""

    THREAD = "thread"
    WARP = "warp"
    BLOCK = "block"  # or a cluster of them
    SPLIT = "split"  # several blocks or CPU threads, whose results a second launch merges


class Forced(NamedTuple):
    """What the user has chosen in the planner's place."""

    strategy: Strategy | None = None
    layout: Layout | None = None

    def splits(self, pays: bool) -> bool:
        """Returns whether rows are split, where the planner would split them if it `pays`."""
        return pays if self.strategy is None else self.strategy is Strategy.SPLIT


UNFORCED = Forced()


@dataclass(frozen=True)
class Tiling(Generic[Kernel]):
    """A kernel, and the sizes that divide the rows among its blocks. A CPU's block is an OpenMP task."""

    strategy: Strategy
    kernel: Kernel
    rows: int  # per block
    cols: int  # per tile
    cluster: int = 1  # the blocks that share a row in one launch
    parts: int = 1  # into which a split cuts a row
    part_cols: int = 0  # in such a part, or in one block's share of a cluster's row

    @property
    def only_merges(self) -> bool:
        """Whether the launch reads the parts' states and no elements, so that one block serves all parts."""
        return self.kernel.phase is Phase.MERGE and not self.kernel.task.writes_elements

    @property
    def copies(self) -> int:
        """The blocks that are launched for one tile of rows."""
        return 1 if self.only_merges else self.parts * self.cluster

    def blocks(self, geometry: Geometry) -> int:
        """Returns the blocks that cover all rows once."""
        return geometry.outers * geometry.inners * tiles_in(geometry.rows, self.rows)

    def workspace_size(self, geometry: Geometry) -> int:
        """Returns how many values hold a split's partial results."""
        if self.parts == 1:
            return 0
        return self.kernel.task.state_size * self.parts * geometry.all_rows

    def split(self, geometry: Geometry, parts: int) -> "Tiling[Kernel]":
        """Splits each row into about that many parts, each of whole tiles."""
        tiles = tiles_in(geometry.cols, self.cols)
        if tiles < 2:
            raise ValueError(
                f"strategy 'split' needs rows longer than a tile of {self.cols}, not of {geometry.cols}: "
                "leave strategy out"
            )
        tiles_per_part = tiles_in(tiles, max(parts, 2))
        return replace(
            self,
            strategy=Strategy.SPLIT,
            parts=tiles_in(tiles, tiles_per_part),
            part_cols=tiles_per_part * self.cols,
        )

    def in_phase(self, phase: Phase) -> "Tiling[Kernel]":
        return replace(self, kernel=replace(self.kernel, phase=phase))


def tiles_in(length: int, size: int) -> int:
    return -(-length // size)
