"""Which lane holds which element of a tile, and in which register."""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from fused_softmax.blocks.lanes import WARP, Lanes, Scope
from fused_softmax.blocks.scalars import minimum
from fused_softmax.runtime.language.tracing import Expr
from fused_softmax.runtime.targets import VECTOR_BYTES

MMA_ROWS = 16


@dataclass(frozen=True)
class FragmentLayout:
    """A `rows` x `cols` tile on `lanes` threads, each element with exactly one owner.

    A lane owns `rows_per_lane` rows, `row_jump` apart; these are its *slots*. The adjacent lanes that
    share a row take turns along it, `run` columns at a time. Indices may be integers or TIR expressions.
    """

    rows: int
    cols: int
    lanes: int
    rows_per_lane: int
    row_jump: int
    run: int

    @classmethod
    def contiguous(cls, rows: int, cols: int, lanes: int = WARP) -> "FragmentLayout":
        """One row per lane, and in it one unbroken run."""
        return cls(rows, cols, lanes, 1, 1, _whole_share(rows, cols, lanes, 1))

    @classmethod
    def split_rows(cls, rows: int, cols: int, lanes: int = WARP) -> "FragmentLayout":
        """Two rows per lane, half the tile apart, and in each one unbroken run."""
        return cls(rows, cols, lanes, 2, max(rows // 2, 1), _whole_share(rows, cols, lanes, 2))

    @classmethod
    def coalesced(
        cls, rows: int, cols: int, lanes: int = WARP, *, dtype: str = "float32"
    ) -> "FragmentLayout":
        """One row per lane, where neighbouring lanes hold neighbouring 16-byte vectors of `dtype`."""
        return cls(rows, cols, lanes, 1, 1, VECTOR_BYTES // T.dtype(dtype).bytes)

    @classmethod
    def tensor_core(cls, rows: int, cols: int, lanes: int = WARP) -> "FragmentLayout":
        """The accumulator of mma.sync and wgmma, when each warp has whole rows (`GemmWarpPolicy.FullRow`)."""
        if lanes < WARP or lanes % WARP or rows % (lanes // WARP * MMA_ROWS):
            raise ValueError(
                f"rows={rows}, lanes={lanes}: tensor cores need whole warps with 16, 32, ... rows each"
            )
        return cls(rows, cols, lanes, rows // (lanes // WARP) // 8, 8, 2)

    def __post_init__(self) -> None:
        def require(holds: bool, reason: str) -> None:
            if not holds:
                raise ValueError(f"no layout of {self.rows}x{self.cols} on {self.lanes} lanes: {reason}")

        for name, value in vars(self).items():
            require(
                isinstance(value, int) and value >= 1, f"{name} must be a positive integer, not {value!r}"
            )
        require(self.rows_per_lane == 1 or self.rows_per_lane % 2 == 0, "rows_per_lane must be 1 or even")
        band = self.rows_per_lane * self.row_jump
        require(
            self.rows % band == 0,
            f"rows must be a multiple of {band}, for {self.rows_per_lane} rows per lane",
        )
        groups = self.rows // self.rows_per_lane
        require(
            self.lanes % groups == 0, f"lanes must be a multiple of {groups}, for each row to get as many"
        )
        require(
            self.cols % self._sweep == 0,
            f"cols must be a multiple of {self._sweep}: {self.lanes_per_row} lanes, in runs of {self.run}",
        )

    @property
    def lanes_per_row(self) -> int:
        return self.lanes * self.rows_per_lane // self.rows

    @property
    def registers(self) -> int:
        """How many elements each lane holds."""
        return self.rows * self.cols // self.lanes

    @property
    def is_tensor_core(self) -> bool:
        return (self.row_jump, self.run, self.lanes_per_row) == (8, 2, 4) and self.rows_per_lane % 2 == 0

    @property
    def scope(self) -> Scope:
        """What a reduction along the rows takes."""
        return max(self.row_lanes(row).scope for row in range(self.rows))

    def row_lanes(self, row: int) -> Lanes:
        return Lanes(self.lanes_per_row, self.owner(row, 0)[0])

    # Registers follow the tensor cores' order: along a run, then over a pair of slots, then to the
    # lane's next run along the row, then to the next pair.

    def slot(self, register: Expr) -> Expr:
        """Which of its lane's rows a register belongs to."""
        return (
            register // (self._pair * self.cols // self.lanes_per_row) * self._pair
            + register // self.run % self._pair
        )

    def row(self, lane: Expr, slot: Expr) -> Expr:
        group = lane // self.lanes_per_row
        return (group // self.row_jump * self.rows_per_lane + slot) * self.row_jump + group % self.row_jump

    def position(self, lane: Expr, register: Expr) -> tuple[Expr, Expr]:
        """The (row, column) that a register holds."""
        nth_run = register // (self._pair * self.run) % (self.cols // self._sweep)
        column = nth_run * self._sweep + lane % self.lanes_per_row * self.run + register % self.run
        return self.row(lane, self.slot(register)), column

    def owner(self, row: Expr, column: Expr) -> tuple[Expr, Expr]:
        """The (lane, register) that holds an element."""
        slot = row // self.row_jump % self.rows_per_lane
        group = row // (self.row_jump * self.rows_per_lane) * self.row_jump + row % self.row_jump
        lane = group * self.lanes_per_row + column % self._sweep // self.run
        return lane, self.register(slot, column // self._sweep * self.run + column % self.run)

    def register(self, slot: Expr, rank: Expr) -> Expr:
        """The register that holds a lane's element number `rank` of a row."""
        nth_run = slot // self._pair * (self.cols // self._sweep) + rank // self.run
        return (nth_run * self._pair + slot % self._pair) * self.run + rank % self.run

    def held_before(self, lane: Expr, column: Expr) -> Expr:
        """How many elements of a row a lane holds left of `column`. It goes on counting past the edges."""
        ahead = column - lane % self.lanes_per_row * self.run
        return ahead // self._sweep * self.run + minimum(ahead % self._sweep, self.run)

    def to_tilelang(self) -> Any:
        """The same layout as a `T.Fragment`, for `T.annotate_layout`."""
        return T.Fragment(
            (self.rows, self.cols),
            forward_thread_fn=lambda row, column: self.owner(row, column)[0],
            forward_index_fn=lambda row, column: self.owner(row, column)[1],
        )

    def __str__(self) -> str:
        """The lane diagram: the owner of each element."""
        width = len(str(self.lanes - 1))
        owners = ([self.owner(row, column)[0] for column in range(self.cols)] for row in range(self.rows))
        return "\n".join(" ".join(f"{lane:{width}}" for lane in line) for line in owners)

    @property
    def _sweep(self) -> int:
        return self.lanes_per_row * self.run

    @property
    def _pair(self) -> int:
        return min(self.rows_per_lane, 2)


def _whole_share(rows: int, cols: int, lanes: int, rows_per_lane: int) -> int:
    """A lane's columns. At least 1, so that a tile that does not divide is refused with the reason."""
    return max(rows * cols // max(lanes * rows_per_lane, 1), 1)
