"""How the CPU programs walk over keys."""

from typing import Any

import tilelang.language as T

from attention.operands.sequences import RowSet
from attention.operands.visits import Visits
from fused_softmax.blocks import Span
from fused_softmax.blocks.scalars import maximum, minimum, tiles_in
from fused_softmax.cpu.panels import TensorRows, rows_of
from fused_softmax.runtime.tracing import Buffer, Expr, settled


def steps_over(keys: Span, size: int, visits: Visits | None = None) -> Any:
    return T.serial(_steps(keys, size, visits))


def keys_of_step(keys: Span, step: Expr, size: int, visits: Visits | None = None) -> Span:
    """Unlike a GPU's tiles, these start at the first visible key and end with the last."""
    start = settled(visits.tile(step) * size if visits else keys.start + step * size)
    return Span(start, settled(minimum(start + size, keys.stop)))


def keys_after(keys: Span, step: Expr, size: int, visits: Visits | None = None) -> Span:
    """Those of the next step, or after the last its own."""
    return keys_of_step(keys, settled(minimum(step + 1, _steps(keys, size, visits) - 1)), size, visits)


def gather(tensor: Buffer, rows: RowSet, capacity: int) -> TensorRows:
    return rows_of(tensor, rows.index, rows.count, capacity)


def _steps(keys: Span, size: int, visits: Visits | None) -> Expr:
    return visits.count if visits else tiles_in(maximum(keys.stop - keys.start, 0), size)
