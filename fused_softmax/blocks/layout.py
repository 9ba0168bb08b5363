"""Which lane holds which element of a tile, and in which register."""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from fused_softmax.blocks.lanes import WARP, Lanes, Scope
from fused_softmax.blocks.scalars import minimum
from fused_softmax.runtime.language.tracing import Expr
from fused_softmax.runtime.targets import VECTOR_BYTES

MMA_ROWS = 16  # of a warp's accumulator, in one tensor-core instruction
_MMA_ROW_JUMP = 8  # between the two rows that a lane holds of those 16
_MMA_RUN = 2  # the adjacent columns that a lane holds
_MMA_LANES_PER_ROW = 4


@dataclass(frozen=True)
class FragmentLayout:
    """A thread-value layout: which lane holds each element of a tile, and in which register.

    Every element has exactly one owner. Make a layout with one of the four class methods, and print it to
    see each element's lane. docs/layouts.md draws them. Indices may be integers or TIR expressions.

    Args:
        rows, cols: The tile's shape.
        lanes: How many threads hold the tile.
        rows_per_lane: How many rows a lane holds a part of. These are its *slots*.
        row_jump: The distance between a lane's rows.
        run: How many adjacent columns a lane holds. The lanes of a row take turns, one run at a time.

    Attributes:
        rows, cols, lanes: As given.

    Raises:
        ValueError: The tile does not divide among the lanes. The message says which size to change.

    Members:
        contiguous, split_rows, coalesced, tensor_core, position, owner, row_lanes, scope, to_tilelang

    Example:
        >>> from fused_softmax.blocks import FragmentLayout
        >>> layout = FragmentLayout.contiguous(2, 8, lanes=8)
        >>> print(layout)
        0 0 1 1 2 2 3 3
        4 4 5 5 6 6 7 7
        >>> layout.owner(row=1, column=3), layout.position(lane=5, register=1)
        ((5, 1), (1, 3))
        >>> layout.row_lanes(1), layout.scope
        (Lanes(extent=4, offset=4, stride=1), <Scope.WARP: 1>)
        >>> type(layout.to_tilelang()).__name__
        'Fragment'
    """

    rows: int
    cols: int
    lanes: int
    rows_per_lane: int
    row_jump: int
    run: int

    @classmethod
    def contiguous(cls, rows: int, cols: int, lanes: int = WARP) -> "FragmentLayout":
        """Returns a `rows` x `cols` layout on `lanes` threads, each with one unbroken run of one row."""
        run = _whole_share(rows, cols, lanes, rows_per_lane=1)
        return cls(rows, cols, lanes, rows_per_lane=1, row_jump=1, run=run)

    @classmethod
    def split_rows(cls, rows: int, cols: int, lanes: int = WARP) -> "FragmentLayout":
        """Returns a `rows` x `cols` layout on `lanes` threads, each with two rows, half a tile apart.

        Example:
            >>> from fused_softmax.blocks import FragmentLayout
            >>> print(FragmentLayout.split_rows(4, 4, lanes=4))
            0 0 1 1
            2 2 3 3
            0 0 1 1
            2 2 3 3
        """
        run = _whole_share(rows, cols, lanes, rows_per_lane=2)
        return cls(rows, cols, lanes, rows_per_lane=2, row_jump=max(rows // 2, 1), run=run)

    @classmethod
    def coalesced(
        cls, rows: int, cols: int, lanes: int = WARP, *, dtype: str = "float32"
    ) -> "FragmentLayout":
        """Returns a `rows` x `cols` layout on `lanes` threads whose loads and stores coalesce.

        Each lane has a part of one row, and neighbouring lanes hold neighbouring 16-byte vectors of `dtype`.

        Example:
            >>> from fused_softmax.blocks import FragmentLayout
            >>> print(FragmentLayout.coalesced(1, 16, lanes=2, dtype="float32"))
            0 0 0 0 1 1 1 1 0 0 0 0 1 1 1 1
        """
        return cls(rows, cols, lanes, rows_per_lane=1, row_jump=1, run=VECTOR_BYTES // T.dtype(dtype).bytes)

    @classmethod
    def tensor_core(cls, rows: int, cols: int, lanes: int = WARP) -> "FragmentLayout":
        """Returns the layout of a `rows` x `cols` accumulator of `mma.sync` or `wgmma`, on `lanes` threads.

        Each warp has whole rows, a multiple of 16, as under TileLang's `GemmWarpPolicy.FullRow`.

        Example:
            >>> from fused_softmax.blocks import FragmentLayout
            >>> layout = FragmentLayout.tensor_core(16, 16)
            >>> [layout.position(0, register) for register in range(8)]
            [(0, 0), (0, 1), (8, 0), (8, 1), (0, 8), (0, 9), (8, 8), (8, 9)]
        """
        if lanes < WARP or lanes % WARP or rows % (lanes // WARP * MMA_ROWS):
            raise ValueError(
                f"rows={rows}, lanes={lanes}: tensor cores need whole warps with 16, 32, ... rows each"
            )
        rows_per_warp = rows // (lanes // WARP)
        return cls(rows, cols, lanes, rows_per_warp // _MMA_ROW_JUMP, _MMA_ROW_JUMP, _MMA_RUN)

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
        return (
            self.row_jump == _MMA_ROW_JUMP
            and self.run == _MMA_RUN
            and self.lanes_per_row == _MMA_LANES_PER_ROW
            and self.rows_per_lane % 2 == 0
        )

    @property
    def scope(self) -> Scope:
        """The widest `Scope` that a row's lanes span, which decides how a row reduction exchanges values."""
        return max(self.row_lanes(row).scope for row in range(self.rows))

    def row_lanes(self, row: int) -> Lanes:
        """Returns the `Lanes` that share `row`."""
        return Lanes(self.lanes_per_row, self.owner(row, 0)[0])

    # Registers follow the tensor cores' order: along a run, then over a pair of slots, then to the
    # lane's next run along the row, then to the next pair.

    def slot(self, register: Expr) -> Expr:
        """Returns which of its lane's rows a register belongs to."""
        return (
            register // (self._pair * self.cols // self.lanes_per_row) * self._pair
            + register // self.run % self._pair
        )

    def row(self, lane: Expr, slot: Expr) -> Expr:
        """Returns the row that `lane` holds in `slot`."""
        group = lane // self.lanes_per_row
        return (group // self.row_jump * self.rows_per_lane + slot) * self.row_jump + group % self.row_jump

    def position(self, lane: Expr, register: Expr) -> tuple[Expr, Expr]:
        """Returns the (row, column) of the element that `lane` holds in `register`."""
        nth_run = register // (self._pair * self.run) % (self.cols // self._sweep)
        column = nth_run * self._sweep + lane % self.lanes_per_row * self.run + register % self.run
        return self.row(lane, self.slot(register)), column

    def owner(self, row: Expr, column: Expr) -> tuple[Expr, Expr]:
        """Returns the (lane, register) that holds the element at `row` and `column`."""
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
        """Returns the same layout as a `T.Fragment`, for `T.annotate_layout`.

        Under automatic warp specialisation on sm_90a, TileLang silently drops `T.copy`, `T.fill` and
        `T.Parallel` statements on a buffer whose layout is annotated.
        """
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
        """The columns that a row's lanes cover with one run each."""
        return self.lanes_per_row * self.run

    @property
    def _pair(self) -> int:
        """How many slots alternate in a lane's registers: 2, or 1 if it has a single row."""
        return min(self.rows_per_lane, 2)


def _whole_share(rows: int, cols: int, lanes: int, rows_per_lane: int) -> int:
    """A lane's columns. At least 1, so that a tile that does not divide is refused with the reason."""
    return max(rows * cols // max(lanes * rows_per_lane, 1), 1)
