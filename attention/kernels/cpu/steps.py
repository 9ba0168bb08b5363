"""The CPU kernels' main loop over tiles of keys."""

from dataclasses import replace
from typing import Any

import tilelang.language as T

from attention.kernels.common.block_sparse import BlockList
from attention.kernels.common.sequences import RowSet
from fused_softmax.blocks import Span
from fused_softmax.blocks.cpu.panels import TensorRows, rows_of
from fused_softmax.blocks.scalars import maximum, minimum, tiles_in
from fused_softmax.runtime.tracing import Buffer, Expr, settled


def steps_over(keys: Span, size: int, block_list: BlockList | None = None) -> Any:
    return T.serial(_steps(keys, size, block_list))


def keys_of_step(keys: Span, step: Expr, size: int, block_list: BlockList | None = None) -> Span:
    """The keys of one iteration. Unlike a GPU's, these tiles start at the first visible key, unaligned."""
    start = settled(block_list.tile(step) * size if block_list else keys.start + step * size)
    return Span(start, settled(minimum(start + size, keys.stop)))


def next_keys(keys: Span, step: Expr, size: int, block_list: BlockList | None = None) -> Span:
    """The keys of the next iteration, for prefetching. The last iteration gets its own."""
    return keys_of_step(
        keys, settled(minimum(step + 1, _steps(keys, size, block_list) - 1)), size, block_list
    )


def gather(tensor: Buffer, rows: RowSet, capacity: int, float8: str = "") -> TensorRows:
    return replace(rows_of(tensor, rows.index, rows.count, capacity), float8=float8)


def _steps(keys: Span, size: int, block_list: BlockList | None) -> Expr:
    return block_list.count if block_list else tiles_in(maximum(keys.stop - keys.start, 0), size)
