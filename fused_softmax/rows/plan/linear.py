"""The losses of `x @ linear_weight.T + linear_bias`, whose logits exist only a block at a time.

A block of whole rows gives those rows' losses and their gradient. The weight's gradient is a sum over all
rows, and a float32 sum for a half-precision weight would be twice its size. So that takes a second pass, a
few classes at a time. The products are PyTorch's, and their `out` keeps autocast away.
"""

from collections.abc import Collection, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fused_softmax.rows.plan.losses import kernel_of, merged, plan_reduction, refuse_bad_targets, totals_dtype
from fused_softmax.rows.plan.planner import run_rows
from fused_softmax.rows.specs import ROW_TOTALS
from fused_softmax.runtime.launching.pages import allocator
from fused_softmax.runtime.pytorch.dispatch import Plan
from fused_softmax.runtime.spec import Tensors
from fused_softmax.runtime.targets import Target
from fused_softmax.torch_internals import process_group_named

LEARNED = ("x", "linear_weight", "linear_bias")

_BLOCK_LOGITS = 2**26  # 512 rows of 128k classes: with fewer, a product would wait for the weight
_BLOCK_ROWS, _BLOCK_CLASSES = 8192, 2048

Rows = slice | Tensor


def block_rows(classes: int) -> int:
    return min(max(_BLOCK_LOGITS // max(classes, 1) // 16 * 16, 16), _BLOCK_ROWS)


class _Blocks:
    """One call's blocks of logits, and the gradients in `wanted` that they add up to."""

    def __init__(
        self, target: Target, tensors: Tensors, compute: torch.dtype, wanted: Collection[str], **options: Any
    ) -> None:
        self.tensors = {name: x.detach() for name, x in tensors.items()}
        self.compute = compute
        self.options: dict[str, Any] = options | {"dim": 1}
        self.x = self.tensors["x"].reshape(tensors["target"].numel(), tensors["x"].shape[-1])
        self.target, self.classes = tensors["target"].flatten(), len(tensors["linear_weight"])
        self.kept = None  # the rows to compute, if not all
        self.blanked = None  # the dropped rows that are computed all the same, as zeros
        if target.checks_values:
            dropped = self._dropped_rows()
            if dropped.any():
                self.kept = dropped.logical_not().nonzero()[:, 0]
        elif wanted:  # on a GPU, the host would have to wait to count the rows
            self.blanked = self._dropped_rows()
        self.grads = {name: allocator(tensors[name].shape, tensors[name].dtype)(self.x) for name in wanted}
        if "x" in wanted and self.kept is not None:
            self.grads["x"].zero_()

    def by_rows(self, sums: Collection[str], kernel: str, totals: Tensor, factor: Tensor | None) -> None:
        """Fills `totals` unless there is a `factor`, which is their gradient. `sums` are those to make."""
        weight, everything = self.tensors["linear_weight"].to(self.compute), slice(None)
        height = block_rows(self.classes)
        buffer = self._new(min(height, len(self.x)) * self.classes)
        parameters = {name: self._zeroed(name) for name in sums if name != "x"}
        for rows in self._row_blocks(height):
            x = self._hidden_states(rows)
            logits = self._logits(x, weight, everything, buffer)
            operands = self._operands(logits, rows, everything)
            if factor is None:
                totals[:, rows] = run_rows(dict(operands), op=kernel, dtype=totals.dtype, **self.options)
            if not sums:
                continue
            own = totals.new_ones(()) if factor is None else factor[rows]
            grad = self._gradient(operands, kernel, totals[:, rows], own)
            if "x" in sums:
                dx = self.grads["x"].view(self.x.shape)
                dx[rows] = self._blank(torch.mm(grad, weight, out=x.new_empty(x.shape)), rows).to(dx.dtype)
            self._add(parameters, grad, x)
        for name, total in parameters.items():
            self.grads[name] = total.to(self.grads[name].dtype)

    def by_classes(self, sums: Collection[str], kernel: str, totals: Tensor, factor: Tensor) -> None:
        buffer = self._new(min(_BLOCK_ROWS, len(self.x)) * _BLOCK_CLASSES)
        whole = self.tensors.get("classes")
        whole = torch.arange(2, device=self.x.device) * self.classes if whole is None else whole
        for first in range(0, self.classes, _BLOCK_CLASSES):
            classes, shifted = slice(first, first + _BLOCK_CLASSES), whole.clone()
            shifted[0] += first
            weight = self.tensors["linear_weight"][classes].to(self.compute)
            parts = {name: totals.new_zeros(self.grads[name][classes].shape) for name in sums}
            for rows in self._row_blocks(_BLOCK_ROWS):
                x = self._hidden_states(rows)
                operands = self._operands(self._logits(x, weight, classes, buffer), rows, classes)
                grad = self._gradient(operands | {"classes": shifted}, kernel, totals[:, rows], factor[rows])
                self._add(parts, grad, x)
            for name, part in parts.items():
                self.grads[name][classes] = part

    def results(self) -> list[Tensor]:
        return [self.grads[name] if name in self.grads else self.x.new_empty(0) for name in LEARNED]

    def _row_blocks(self, height: int) -> Iterator[Rows]:
        if self.kept is None:
            return (slice(first, first + height) for first in range(0, len(self.x), height))
        return iter(self.kept.split(height) if len(self.kept) else ())

    def _dropped_rows(self) -> Tensor:
        """Whether each row is ignored, or in the backward pass has no incoming gradient but 0."""
        dropped = self.target == self.options["ignore_index"]
        if "factor" in self.tensors:
            is_zero = self.tensors["factor"] == 0
            dropped |= is_zero.all(-1) if is_zero.dim() == 2 else is_zero
        return dropped

    def _hidden_states(self, rows: Rows) -> Tensor:
        return self._blank(self.x[rows].to(self.compute), rows)

    def _blank(self, block: Tensor, rows: Rows) -> Tensor:
        """Zeroes the dropped rows. Their logits' gradient is 0, but in a product, 0 * NaN would be NaN."""
        return block if self.blanked is None else block.masked_fill(self.blanked[rows, None], 0)

    def _new(self, size: int) -> Tensor:
        return allocator((size,), self.compute)(self.x)

    def _zeroed(self, name: str) -> Tensor:
        """One product sums in float32 by itself."""
        is_one_product = name == "linear_weight" and len(self.x) <= block_rows(self.classes)
        return self.grads[name].zero_().to(self.compute if is_one_product else totals_dtype(self.compute))

    def _logits(self, x: Tensor, weight: Tensor, classes: slice, buffer: Tensor) -> Tensor:
        out = buffer[: len(x) * len(weight)].view(len(x), len(weight))
        if "linear_bias" in self.tensors:
            return torch.addmm(self.tensors["linear_bias"][classes].to(self.compute), x, weight.T, out=out)
        return torch.mm(x, weight.T, out=out)

    def _operands(self, logits: Tensor, rows: Rows, classes: slice) -> Tensors:
        operands = {"x": logits, "target": self.target[rows]}
        if "weight" in self.tensors:
            operands["weight"] = self.tensors["weight"][classes]
        return operands | {name: x for name, x in self.tensors.items() if name == "classes"}

    def _gradient(self, operands: Tensors, kernel: str, totals: Tensor, factor: Tensor) -> Tensor:
        """It overwrites the logits."""
        options = {name: value for name, value in self.options.items() if name != "z_loss"}
        operands = operands | {"factor": factor, "totals": totals}
        return run_rows(operands, operands["x"], op=f"{kernel}_backward", dtype=self.compute, **options)

    def _add(self, sums: Tensors, grad: Tensor, x: Tensor) -> None:
        if (bias := sums.get("linear_bias")) is not None:
            bias += run_rows({"x": grad}, op="sum", dim=0, dtype=bias.dtype)
        if (weight := sums.get("linear_weight")) is not None and weight.dtype == grad.dtype:
            weight.addmm_(grad.T, x)
        elif weight is not None:
            weight += torch.mm(grad.T, x, out=x.new_empty(weight.shape))


def plan_linear_loss(
    target: Target,
    tensors: Tensors,
    dtype: torch.dtype,
    compute: torch.dtype,
    reduction: str,
    group: str,
    early: str = "",
    **options: Any,
) -> Plan:
    """The plan returns what `plan_cross_entropy`'s does, and then the gradients of the sum of the losses.

    Only those named in `early` are made. They come from the same logits as the loss, which saves a product.
    """
    wide, kernel, shape = totals_dtype(dtype, compute), kernel_of(reduction, group), tensors["target"].shape
    reduced = plan_reduction(target, shape.numel(), wide, dtype, reduction)

    def run(tensors: Tensors) -> tuple[Tensor, ...]:
        if target.checks_values:
            classes = int(tensors["classes"][1]) if group else len(tensors["linear_weight"])
            refuse_bad_targets(tensors["target"], classes, options["ignore_index"])
        blocks = _Blocks(target, tensors, compute, early.split(), **options)
        totals = blocks.x.new_zeros((len(ROW_TOTALS[kernel]), shape.numel()), dtype=wide)
        blocks.by_rows(early.split(), kernel, totals, None)
        totals = totals.view(len(totals), *shape)
        return *reduced(merged(totals, tensors, group, options) if group else totals), *blocks.results()

    return run


def plan_linear_gradients(
    target: Target, _: Tensors, compute: torch.dtype, reduction: str, group: str, wanted: str, **options: Any
) -> Plan:
    """The plan returns the gradients of `LEARNED`. Those not named in `wanted` are empty."""
    names, kernel = wanted.split(), kernel_of(reduction)
    late = [name for name in names if name != "x" and compute.itemsize == 2]
    by_rows = [name for name in names if name not in late]

    def run(tensors: Tensors) -> tuple[Tensor, ...]:
        rows = tensors["target"]
        pair = (2,) if reduction == "entropy" else ()
        totals = tensors["totals"].reshape(len(tensors["totals"]), rows.numel())
        factor = tensors["factor"].detach().expand(rows.shape + pair).reshape(rows.numel(), *pair)
        blocks = _Blocks(target, tensors | {"factor": factor}, compute, names, **options)
        if by_rows:
            blocks.by_rows(by_rows, kernel, totals, factor)
        if late:
            blocks.by_classes(late, kernel, totals, factor)
        if group and "x" in names:
            dist.all_reduce(blocks.grads["x"], group=process_group_named(group))
        return tuple(blocks.results())

    return run
