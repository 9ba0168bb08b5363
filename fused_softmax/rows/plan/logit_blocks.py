"""Makes the logits `x @ weight.T + bias` a block of rows at a time, and the layer's gradients from theirs.

linear.py and linear_divergence.py run their losses' kernels on the blocks. The products are PyTorch's, and
their `out` keeps autocast away.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fused_softmax.rows.operations.descriptors import X
from fused_softmax.rows.operations.losses import Learned, totals_dtype
from fused_softmax.rows.operations.reductions import SUM
from fused_softmax.rows.plan.planner import run_rows
from fused_softmax.rows.plan.problem import RowCall
from fused_softmax.rows.plan.tiling import tiles_in
from fused_softmax.rows.plan.weight_gradient import BLOCKS_PER_RUN, WeightGradient, sums_in_runs
from fused_softmax.runtime.launching.pages import allocator

CLASS_DIM = 1  # of a block of logits

_BLOCK_LOGITS = 2**26  # 512 rows of 128k classes: with fewer, a product would wait for the weight
_BLOCK_ROWS = 8192  # the max, unless the weight's gradient asks for more
_ROW_MULTIPLE = 16  # the height of a tensor core's tile, and of AMX's

Rows = slice | Tensor  # adjacent rows, or their indices
Gradients = dict[Learned, Tensor]


class Layer(NamedTuple):
    """A linear layer and its input."""

    x: Tensor  # (..., features)
    weight: Tensor
    bias: Tensor | None
    compute: torch.dtype  # the logits'


class ComputedRows:
    """Which of `total` rows get logits. Those that `dropped` marks must add nothing to any gradient.

    With `reads_values` they are left out. A GPU would need a sync for that, so it computes them, from zeros.
    """

    def __init__(self, total: int, dropped: Tensor | None, reads_values: bool) -> None:
        self.total = total
        self._kept: Tensor | None = None  # the rows to compute, if not all
        self._blanked = None if reads_values else dropped
        if reads_values and dropped is not None and dropped.any():
            self._kept = dropped.logical_not().nonzero()[:, 0]
        self.count = total if self._kept is None else len(self._kept)

    def blocks(self, height: int) -> Iterator[Rows]:
        for first in range(0, self.count, height):
            rows = slice(first, min(first + height, self.count))
            yield rows if self._kept is None else self._kept[rows]

    def blank(self, block: Tensor, rows: Rows) -> Tensor:
        """Zeroes the dropped rows. Their logits' gradient is 0, but in a product, 0 * NaN would be NaN."""
        return block if self._blanked is None else block.masked_fill(self._blanked[rows, None], 0)

    def new_gradient(self, x: Tensor) -> Tensor:
        """Returns a contiguous tensor like `x`, whose rows are 0 if no block will write them."""
        gradient = allocator(x.shape, x.dtype)(x)
        return gradient if self._kept is None else gradient.zero_()


def rows_of(x: Tensor, rows: Rows) -> Tensor:
    """Returns a copy of some rows of `x`. To flatten a view such as `logits[:, :-1]` would copy them all."""
    x = x[None]  # so that even a single row has an index
    rest = torch.arange(x.shape[:-1].numel(), device=x.device)[rows]
    indices: list[Tensor] = []
    for size in reversed(x.shape[:-1]):
        indices.insert(0, rest % size)
        rest = rest // size
    return x[tuple(indices)].contiguous()


def usual_height(width: int) -> int:
    """Returns the rows of a block that has `width` values in each."""
    fitting = _BLOCK_LOGITS // max(width, 1) // _ROW_MULTIPLE * _ROW_MULTIPLE
    return min(max(fitting, _ROW_MULTIPLE), _BLOCK_ROWS)


def block_height(layer: Layer, rows: ComputedRows, wanted: Collection[Learned]) -> int:
    """Returns how many rows of logits to make at a time.

    For a 16-bit weight's gradient, it is whichever takes less memory: blocks so tall that all are one run, or
    shorter ones and the carried sum, which is as large as `features` rows of logits.
    """
    classes, features = layer.weight.shape
    usual = usual_height(classes)
    if Learned.WEIGHT not in wanted or not sums_in_runs(layer.compute):
        return usual
    in_one_run = max(usual, _share(rows.count, BLOCKS_PER_RUN))
    # A carry moves the weight's size four times. With fewer rows, it would show beside a run's products.
    with_carries = max(usual, _share(features, 2))
    return in_one_run if in_one_run <= with_carries + features else with_carries


def _share(rows: int, blocks: int) -> int:
    """Returns the height at which that many blocks cover the rows."""
    return tiles_in(rows, blocks * _ROW_MULTIPLE) * _ROW_MULTIPLE


class LogitBlocks:
    """One pass over a layer's logits, in blocks of up to `height` rows, which sums the `wanted` gradients."""

    def __init__(self, layer: Layer, rows: ComputedRows, wanted: Collection[Learned], height: int) -> None:
        self._layer = layer
        self._rows = rows
        self._x = layer.x.reshape(rows.total, layer.x.shape[-1])
        self._weight = layer.weight.to(layer.compute)
        self._bias = None if layer.bias is None else layer.bias.to(layer.compute)
        self._buffer = allocator((min(height, rows.count), len(layer.weight)), layer.compute)(layer.x)

        self._of_input = rows.new_gradient(layer.x) if Learned.INPUT in wanted else None
        self._of_weight = WeightGradient(layer.weight, layer.compute) if Learned.WEIGHT in wanted else None
        self._of_bias = None
        if Learned.BIAS in wanted:
            self._of_bias = layer.x.new_zeros(len(layer.weight), dtype=totals_dtype(layer.compute))

    def logits(self, rows: Rows) -> Tensor:
        """Returns the next block, in the place of the last. The caller may overwrite it."""
        self._hidden = self._rows.blank(self._x[rows].to(self._layer.compute), rows)
        out = self._buffer[: len(self._hidden)]
        if self._bias is None:
            return torch.mm(self._hidden, self._weight.T, out=out)
        return torch.addmm(self._bias, self._hidden, self._weight.T, out=out)

    def add_gradient(self, rows: Rows, grad: Tensor) -> None:
        """Takes in the gradient of the block that `logits` last returned."""
        if self._of_input is not None:
            block = torch.mm(grad, self._weight, out=grad.new_empty(self._hidden.shape))
            self._of_input.view(self._x.shape)[rows] = self._rows.blank(block, rows).to(self._x.dtype)
        if self._of_weight is not None:
            self._of_weight.add(grad, self._hidden)
        if self._of_bias is not None:
            self._of_bias += run_rows(RowCall(SUM, dim=0, dtype=self._of_bias.dtype), {X.name: grad})

    def finish(self) -> Gradients:
        """Ends the pass, and returns the wanted gradients."""
        del self._buffer, self._weight  # under autocast, the weight's gradient is about to be widened
        gradients = {}
        if self._of_input is not None:
            gradients[Learned.INPUT] = self._of_input
        if self._of_weight is not None:
            gradients[Learned.WEIGHT] = self._of_weight.finish()
        if self._of_bias is not None and self._layer.bias is not None:
            gradients[Learned.BIAS] = self._of_bias.to(self._layer.bias.dtype)
        return gradients


def as_results(gradients: Mapping[Learned, Tensor], like: Tensor) -> tuple[Tensor, ...]:
    """Returns an op's result for each of `Learned`: its gradient, or an empty tensor."""
    return tuple(gradients[each] if each in gradients else like.new_empty(0) for each in Learned)
