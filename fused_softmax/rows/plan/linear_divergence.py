"""The plan of the KL divergence between two linear layers' logits, on the blocks of logit_blocks.py.

Either side may be given as logits instead. A block's totals come from the very logits that its gradient does,
so the backward pass needs none of the forward's, and may choose its own blocks.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fused_softmax.rows.operations.descriptors import Settings, X
from fused_softmax.rows.operations.losses import (
    DIVERGENCE_INDEX,
    KL_DIVERGENCE,
    TEACHER,
    TOTALS,
    Learned,
    LossReduction,
    Side,
)
from fused_softmax.rows.operations.reductions import MEAN, SUM
from fused_softmax.rows.operations.softmax import FACTOR
from fused_softmax.rows.plan.logit_blocks import (
    CLASS_DIM,
    ComputedRows,
    Gradients,
    Layer,
    LogitBlocks,
    Rows,
    as_results,
    block_height,
    rows_of,
)
from fused_softmax.rows.plan.planner import run_rows
from fused_softmax.rows.plan.problem import RowCall
from fused_softmax.runtime.spec import Tensors


class DivergenceCall(NamedTuple):
    """All of a linear divergence's call but its tensors."""

    compute: Mapping[Side, torch.dtype]  # of each side's logits
    gradients: Mapping[Side, tuple[Learned, ...]]  # those to make
    dtype: torch.dtype  # the result's
    settings: Settings
    reduction: LossReduction


class _GivenBlocks:
    """The `LogitBlocks` of a side that is given as logits."""

    def __init__(self, logits: Tensor, rows: ComputedRows, wanted: Collection[Learned]) -> None:
        self._logits = logits
        self._total = rows.total
        self._gradient = rows.new_gradient(logits) if wanted else None

    def logits(self, rows: Rows) -> Tensor:
        return rows_of(self._logits, rows)

    def add_gradient(self, rows: Rows, grad: Tensor) -> None:
        assert self._gradient is not None
        self._gradient.view(self._total, grad.shape[CLASS_DIM])[rows] = grad

    def finish(self) -> Gradients:
        return {} if self._gradient is None else {Learned.INPUT: self._gradient}


_Blocks = Mapping[Side, LogitBlocks | _GivenBlocks]


@dataclass(frozen=True)
class LinearDivergencePlan:
    """Its methods are the plans of the three ops. Their gradients are the model's, and then the teacher's."""

    call: DivergenceCall
    checks_values: bool

    def loss(self, tensors: Tensors) -> Tensor:
        return self.loss_and_gradients(tensors)[0]

    def loss_and_gradients(self, tensors: Tensors) -> tuple[Tensor, ...]:
        """Returns the loss, and the gradients for an incoming one of 1."""
        x = tensors[X.name]
        rows = ComputedRows(x.shape[:-1].numel(), None, self.checks_values)
        factor = self._row_factors(x.new_ones((), dtype=self.call.dtype), x)
        divergences, *gradients = self._run(tensors, rows, factor)
        if self.call.reduction is LossReduction.NONE:
            return divergences.view(x.shape[:-1]), *gradients
        operation = MEAN if self.call.reduction is LossReduction.MEAN else SUM
        return run_rows(RowCall(operation, dim=0, dtype=self.call.dtype), {X.name: divergences}), *gradients

    def gradients(self, tensors: Tensors) -> tuple[Tensor, ...]:
        """Returns the gradients for the loss's incoming one, the tensor `factor`."""
        factor = self._row_factors(tensors[FACTOR.name].detach(), tensors[X.name])
        return self._run(tensors, ComputedRows(len(factor), factor == 0, self.checks_values), factor)[1:]

    def _row_factors(self, grad: Tensor, x: Tensor) -> Tensor:
        """Returns the gradient of each row's divergence, from that of the loss."""
        count = x.shape[:-1].numel()
        if self.call.reduction is LossReduction.MEAN:
            grad = grad / count
        return grad.expand(x.shape[:-1]).reshape(count)

    def _run(self, tensors: Tensors, rows: ComputedRows, factor: Tensor) -> tuple[Tensor, ...]:
        """Returns the divergence of each computed row, and then the gradients."""
        blocks, height = self._blocks(tensors, rows)
        divergences = factor.new_empty(rows.total, dtype=self.call.dtype)
        for block in rows.blocks(height):
            divergences[block] = self._run_block(blocks, block, factor[block])
        gradients: tuple[Tensor, ...] = ()
        for side in Side:
            gradients += as_results(blocks[side].finish(), tensors[X.name])
        return divergences, *gradients

    def _blocks(self, tensors: Tensors, rows: ComputedRows) -> tuple[_Blocks, int]:
        """Returns each side's blocks, and the height that suits both."""
        given = {name: x.detach() for name, x in tensors.items()}
        wanted = self.call.gradients
        layers = {}
        for side in Side:
            x, weight, bias = (side.named(each.value) for each in Learned)
            if weight in given:
                layers[side] = Layer(given[x], given[weight], given.get(bias), self.call.compute[side])
        height = max(block_height(layer, rows, wanted[side]) for side, layer in layers.items())
        blocks: dict[Side, LogitBlocks | _GivenBlocks] = {}
        for side in Side:
            if side in layers:
                blocks[side] = LogitBlocks(layers[side], rows, wanted[side], height)
            else:
                blocks[side] = _GivenBlocks(given[side.named(X.name)], rows, wanted[side])
        return blocks, height

    def _run_block(self, blocks: _Blocks, rows: Rows, factor: Tensor) -> Tensor:
        """Returns a block's divergences, and hands each side that learns the gradient of its logits."""
        logits = {side: blocks[side].logits(rows) for side in Side}
        operands = {X.name: logits[Side.MODEL], TEACHER.name: logits[Side.TEACHER]}
        totals = run_rows(
            RowCall(KL_DIVERGENCE, CLASS_DIM, self.call.dtype, self.call.settings), dict(operands)
        )
        operands |= {FACTOR.name: factor, TOTALS.name: totals}
        learners = [side for side in Side if self.call.gradients[side]]
        for side in learners:
            backward = RowCall(side.backward, CLASS_DIM, logits[side].dtype, self.call.settings)
            out = logits[side] if side is learners[-1] else None  # each gradient reads both sides' logits
            blocks[side].add_gradient(rows, run_rows(backward, dict(operands), out))
        return totals[DIVERGENCE_INDEX]
