"""Row values know their rows: a fragment refuses those of other rows, and they refuse a row as an index."""

import functools
from dataclasses import dataclass

import tilelang.language as T
from tvm import tirx

from fused_softmax.blocks.layout import FragmentLayout
from fused_softmax.runtime.language.tracing import Buffer, Expr, depends_on_thread, notes


def is_integer(dtype: str) -> bool:
    return dtype.startswith(("int", "uint"))


def exact_dtype(dtype: str) -> str:
    """The dtype of row values that hold every element of `dtype` without rounding."""
    if dtype in ("float64", "uint64"):
        return dtype
    return "int64" if is_integer(dtype) else "float32"


class _RowValues(tirx.Buffer):
    """A thread's value for each of its slots. A read by row or column would land outside the buffer."""

    __slots__ = ()

    def __getitem__(self, slot: Expr) -> Expr:
        slots = int(self.shape[0])
        if depends_on_thread(slot) or (isinstance(slot, int) and slot >= slots):
            raise ValueError(
                f"row values are indexed by slot, of which a thread has {slots}, and not by row or column: "
                "use combine_rows(values, function) or apply_with_rows(function, values), or loop over "
                "each_slot()"
            )
        return super().__getitem__(slot)


@dataclass(frozen=True)
class Distribution:
    """How a tile is spread over threads: in `parts` down and across, each with the same `layout`."""

    layout: FragmentLayout
    parts: tuple[int, int]

    def __str__(self) -> str:
        layout = self.layout
        down, across = self.parts
        strips = f", in {across} strips of columns" if across > 1 else ""
        return (
            f"{layout.rows * down}x{layout.cols * across} on {layout.lanes * down * across} lanes "
            f"(rows_per_lane={layout.rows_per_lane}, run={layout.run}{strips})"
        )

    def claim(self, values: Buffer) -> Buffer:
        """Marks a new buffer as row values of this distribution's rows, and returns it."""
        values.__class__ = _RowValues  # TileLang makes the buffer, so it cannot be constructed as one
        notes()[values] = self
        return values

    def require_own(self, values: Buffer, name: str) -> None:
        """Refuses row values of other rows. Of a buffer that no fragment made, it checks only the size."""
        if len(getattr(values, "shape", ())) != 1:
            raise TypeError(
                f"{name} must be row values, as row_values and row_max give, not {type(values).__name__}"
            )
        maker = notes().get(values, self)
        threads = T.get_thread_extent()
        if _rows_by_thread(maker, threads) != _rows_by_thread(self, threads):
            raise ValueError(
                f"{name} are row values of {maker}, whose threads hold other rows than those of {self}: "
                "give both fragments the same rows, or pass the values through memory"
            )
        if values.shape[0] < self.layout.rows_per_lane:
            raise ValueError(f"{name} has fewer values than a thread has rows: make it with row_values")


@functools.cache
def _rows_by_thread(distribution: Distribution, threads: int) -> list[int]:
    """The row of each slot of each thread."""
    layout = distribution.layout
    down = distribution.parts[0]
    return [
        thread // layout.lanes % down * layout.rows + layout.row(thread % layout.lanes, slot)
        for thread in range(threads)
        for slot in range(layout.rows_per_lane)
    ]
