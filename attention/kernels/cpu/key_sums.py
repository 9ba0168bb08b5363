"""The sums of dK and dV, to which the CPU's backward and HVP add for one chunk of the keys per launch."""

from dataclasses import dataclass

import tilelang.language as T

from attention.kernels.common.query_tiles import QueryTile
from attention.kernels.common.sequences import RowSet
from attention.kernels.cpu.specs import CpuSpec
from attention.kernels.cpu.steps import KeySteps, gather
from fused_softmax.blocks import Span
from fused_softmax.blocks.cpu.panels import Panel, multiply
from fused_softmax.blocks.cpu.tiles import call
from fused_softmax.blocks.scalars import maximum, minimum
from fused_softmax.runtime.language.tracing import Buffer, Expr, settled


def keys_in_chunk(tile: QueryTile) -> Span:
    """Returns the keys of this launch's chunk that the tile sees."""
    args = tile.scoring.args
    return Span(
        settled(maximum(tile.keys.start, args.first_key)), settled(minimum(tile.keys.stop, args.stop_key))
    )


def chunk_steps(run: QueryTile) -> KeySteps:
    """Returns the steps over those keys."""
    args = run.scoring.args
    anchor = settled(maximum(run.scoring.seen_keys().start, args.first_key))
    return KeySteps(keys_in_chunk(run), anchor, args.keys_per_step, run)


@dataclass(frozen=True)
class KeySums:
    """One step's `rows` in a worker's copy of the sums of dK or dV, which start at `first_key`."""

    spec: CpuSpec
    rows: RowSet
    copy: Expr
    first_key: Expr

    def add_product(self, sums: Buffer, a: Panel, b: Panel) -> None:
        """Adds `a b`. Gathered keys lie at no common pitch, so their product is added row by row."""
        count = self.rows.count
        width = sums.shape[4]
        if not self.spec.variant.is_sparse:
            first = T.address_of(sums[(*self._index(0), 0)])
            multiply(a, b, Panel(first, sums.strides[2], count, width), accumulate=True)
            return
        product = T.alloc_local((self.spec.panel_words,), "float32")
        targets = gather(sums, RowSet(self._index, count), self.spec.keys)
        multiply(a, b, Panel(T.address_of(product[0]), width, count, width), prefetch=targets)
        with T.serial(count) as i:
            call(
                "row_add_scaled",
                T.address_of(sums[(*self._index(i), 0)]),
                T.address_of(product[i * width]),
                width,
                1.0,
            )

    def _index(self, i: Expr) -> tuple[Expr, ...]:
        slot, row, head = self.rows.index(i)
        return self.copy, slot, row - self.first_key, head


def add_to_element(tensor: Buffer, index: tuple[Expr, ...], value: Expr) -> None:
    T.buffer_store(tensor, tensor[index] + value, list(index))
