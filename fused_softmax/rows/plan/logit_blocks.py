"""Computes the losses of `x @ linear_weight.T + linear_bias`, whose logits exist only a block at a time.

A block of whole rows gives those rows' losses and their gradient. The weight's gradient is a sum over all
rows, and a float32 sum for a half-precision weight would be twice its size. So that takes a second pass, a
few classes at a time. The products are PyTorch's, and their `out` keeps autocast away.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fused_softmax.rows.operations.descriptors import X
from fused_softmax.rows.operations.losses import (
    CLASSES,
    FIRST_CLASS_INDEX,
    IGNORE_INDEX,
    TARGET,
    TOTALS,
    WEIGHT,
    Z_LOSS,
    Learned,
    totals_dtype,
)
from fused_softmax.rows.operations.reductions import SUM
from fused_softmax.rows.operations.softmax import FACTOR
from fused_softmax.rows.plan.losses import LossCall
from fused_softmax.rows.plan.planner import run_rows
from fused_softmax.rows.plan.problem import RowCall
from fused_softmax.runtime.launching.pages import allocator
from fused_softmax.runtime.spec import Tensors

_BLOCK_LOGITS = 2**26  # 512 rows of 128k classes: with fewer, a product would wait for the weight
_BLOCK_ROWS = 8192  # the max
_BLOCK_CLASSES = 2048  # in the second pass
_ROW_MULTIPLE = 16  # the height of a tensor core's tile, and of AMX's
_CLASS_DIM = 1  # of a block of logits
_ALL_CLASSES = slice(None)

Rows = slice | Tensor  # adjacent rows, or their indices


class LinearCall(NamedTuple):
    """All of a linear loss's call but its tensors."""

    loss: LossCall
    compute: torch.dtype  # the logits'
    gradients: tuple[Learned, ...] = ()  # those to make


class LinearTensors(NamedTuple):
    x: Tensor
    linear_weight: Tensor
    target: Tensor
    linear_bias: Tensor | None = None
    weight: Tensor | None = None
    classes: Tensor | None = None

    @staticmethod
    def of(tensors: Tensors) -> "LinearTensors":
        """Returns an op's tensors of these names, detached."""
        return LinearTensors(
            **{name: tensors[name].detach() for name in LinearTensors._fields if name in tensors}
        )


def block_rows(classes: int) -> int:
    """Returns how many rows of logits are made at a time."""
    rows = _BLOCK_LOGITS // max(classes, 1) // _ROW_MULTIPLE * _ROW_MULTIPLE
    return min(max(rows, _ROW_MULTIPLE), _BLOCK_ROWS)


class LogitBlocks:
    """One call's blocks of logits, and the gradients that they add up to.

    In the backward pass, `factor` is the gradient of each row's loss. `reads_values` says whether the host
    may look at a tensor's values, which on a GPU would cost a sync.
    """

    def __init__(
        self, call: LinearCall, tensors: LinearTensors, reads_values: bool, factor: Tensor | None = None
    ) -> None:
        self._loss = call.loss
        self._compute = call.compute
        self._tensors = tensors
        self._factor = factor
        self._x = tensors.x.reshape(tensors.target.numel(), tensors.x.shape[-1])
        self._target = tensors.target.flatten()
        self._class_count = len(tensors.linear_weight)
        backward = call.loss.reduction.operation.backward
        self._backward = RowCall(backward, _CLASS_DIM, call.compute, call.loss.settings.without(Z_LOSS))

        self._kept: Tensor | None = None  # the rows to compute, if not all
        self._blanked: Tensor | None = None  # the dropped rows that are computed all the same, as zeros
        if reads_values:
            dropped = self._dropped_rows()
            if dropped.any():
                self._kept = dropped.logical_not().nonzero()[:, 0]
        elif call.gradients:
            self._blanked = self._dropped_rows()

        self.grads: dict[Learned, Tensor] = {}
        for learned in call.gradients:
            like = getattr(tensors, learned.value)
            self.grads[learned] = allocator(like.shape, like.dtype)(self._x)
        if Learned.INPUT in self.grads and self._kept is not None:
            self.grads[Learned.INPUT].zero_()

    def by_rows(self, wanted: Collection[Learned], totals: Tensor) -> None:
        """Makes the `wanted` gradients from blocks of whole rows. The forward pass also fills `totals`."""
        weight = self._tensors.linear_weight.to(self._compute)
        height = block_rows(self._class_count)
        buffer = self._new_buffer(min(height, len(self._x)) * self._class_count)
        forward = RowCall(self._loss.forward, _CLASS_DIM, totals.dtype, self._loss.settings)
        parameters: list[Learned] = [learned for learned in wanted if learned is not Learned.INPUT]
        sums = {learned: self._zeroed_sum(learned) for learned in parameters}
        for rows in self._row_blocks(height):
            x = self._hidden_states(rows)
            operands = self._operands(self._logits(x, weight, _ALL_CLASSES, buffer), rows, _ALL_CLASSES)
            if self._factor is None:
                totals[:, rows] = run_rows(forward, dict(operands))  # a plan adds to its dictionary
            if not wanted:
                continue
            grad = self._gradient(operands, rows, totals)
            if Learned.INPUT in wanted:
                dx = self.grads[Learned.INPUT].view(self._x.shape)
                dx[rows] = self._blank(torch.mm(grad, weight, out=x.new_empty(x.shape)), rows).to(dx.dtype)
            _accumulate(sums, grad, x)
        for learned, total in sums.items():
            self.grads[learned] = total.to(self.grads[learned].dtype)

    def by_classes(self, wanted: Collection[Learned], totals: Tensor) -> None:
        """Makes the gradients of the weight and the bias from blocks of a few classes."""
        buffer = self._new_buffer(min(_BLOCK_ROWS, len(self._x)) * _BLOCK_CLASSES)
        own_range = self._tensors.classes
        if own_range is None:  # the first class is 0, and this process has all
            own_range = torch.arange(2, device=self._x.device) * self._class_count
        for first in range(0, self._class_count, _BLOCK_CLASSES):
            classes = slice(first, first + _BLOCK_CLASSES)
            block_range = own_range.clone()
            block_range[FIRST_CLASS_INDEX] += first
            weight = self._tensors.linear_weight[classes].to(self._compute)
            sums = {learned: totals.new_zeros(self.grads[learned][classes].shape) for learned in wanted}
            for rows in self._row_blocks(_BLOCK_ROWS):
                x = self._hidden_states(rows)
                operands = self._operands(self._logits(x, weight, classes, buffer), rows, classes)
                operands[CLASSES.name] = block_range
                _accumulate(sums, self._gradient(operands, rows, totals), x)
            for learned, total in sums.items():
                self.grads[learned][classes] = total

    def gradients(self) -> tuple[Tensor, ...]:
        """Returns a gradient for each of `Learned`. Those that the call does not want are empty."""
        return tuple(self.grads[each] if each in self.grads else self._x.new_empty(0) for each in Learned)

    def _row_blocks(self, height: int) -> Iterator[Rows]:
        if self._kept is None:
            yield from (slice(first, first + height) for first in range(0, len(self._x), height))
        elif len(self._kept) > 0:
            yield from self._kept.split(height)

    def _dropped_rows(self) -> Tensor:
        """Returns whether each row is ignored, or in the backward pass has no incoming gradient but 0."""
        dropped = self._target == self._loss.settings[IGNORE_INDEX]
        if self._factor is not None:
            is_zero = self._factor == 0
            dropped |= is_zero.all(-1) if is_zero.dim() == 2 else is_zero
        return dropped

    def _hidden_states(self, rows: Rows) -> Tensor:
        return self._blank(self._x[rows].to(self._compute), rows)

    def _blank(self, block: Tensor, rows: Rows) -> Tensor:
        """Zeroes the dropped rows. Their logits' gradient is 0, but in a product, 0 * NaN would be NaN."""
        return block if self._blanked is None else block.masked_fill(self._blanked[rows, None], 0)

    def _new_buffer(self, size: int) -> Tensor:
        return allocator((size,), self._compute)(self._x)

    def _zeroed_sum(self, learned: Learned) -> Tensor:
        """Returns where a gradient is summed: in at least float32, which one product does by itself."""
        is_one_product = learned is Learned.WEIGHT and len(self._x) <= block_rows(self._class_count)
        dtype = self._compute if is_one_product else totals_dtype(self._compute)
        return self.grads[learned].zero_().to(dtype)

    def _logits(self, x: Tensor, weight: Tensor, classes: slice, buffer: Tensor) -> Tensor:
        out = buffer[: len(x) * len(weight)].view(len(x), len(weight))
        bias = self._tensors.linear_bias
        if bias is None:
            return torch.mm(x, weight.T, out=out)
        return torch.addmm(bias[classes].to(self._compute), x, weight.T, out=out)

    def _operands(self, logits: Tensor, rows: Rows, classes: slice) -> Tensors:
        """Returns the row kernels' tensors for a block of logits."""
        operands = {X.name: logits, TARGET.name: self._target[rows]}
        if self._tensors.weight is not None:
            operands[WEIGHT.name] = self._tensors.weight[classes]
        if self._tensors.classes is not None:
            operands[CLASSES.name] = self._tensors.classes
        return operands

    def _gradient(self, operands: Tensors, rows: Rows, totals: Tensor) -> Tensor:
        """Returns the gradient of a block of logits, which it overwrites."""
        factor = totals.new_ones(()) if self._factor is None else self._factor[rows]
        saved = {FACTOR.name: factor, TOTALS.name: totals[:, rows]}
        return run_rows(self._backward, operands | saved, out=operands[X.name])


def _accumulate(sums: Mapping[Learned, Tensor], grad: Tensor, x: Tensor) -> None:
    """Adds a block's part to the gradients of the bias and the weight. `grad` is that of its logits."""
    if Learned.BIAS in sums:
        bias = sums[Learned.BIAS]
        bias += run_rows(RowCall(SUM, dim=0, dtype=bias.dtype), {X.name: grad})
    if Learned.WEIGHT in sums:
        weight = sums[Learned.WEIGHT]
        if weight.dtype == grad.dtype:
            weight.addmm_(grad.T, x)
        else:
            weight += torch.mm(grad.T, x, out=x.new_empty(weight.shape))
