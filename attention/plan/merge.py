"""The plan of `merge_attention_states`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from attention.kernels.specs import MergeGrid
from attention.plan.protocols import Parts, Platform
from attention.plan.results import Allocate
from fused_softmax.runtime.launching.pages import allocator, meta
from fused_softmax.runtime.spec import Launch, Tensors, dtype_name


@dataclass(frozen=True)
class MergePlan:
    """Combines partial results by their LSEs, and returns out and the LSE."""

    copies_outs: bool  # the kernel needs their last dimension contiguous
    new_out: Allocate
    new_lse: Allocate
    launch: Launch | None  # None if there is nothing to merge

    def __call__(self, tensors: Tensors) -> tuple[Tensor, Tensor]:
        outs = tensors["outs"].contiguous() if self.copies_outs else tensors["outs"]
        lses = tensors["lses"]
        out = self.new_out(lses)
        lse = self.new_lse(lses)
        if self.launch is not None:
            self.launch({"outs": outs, "lses": lses, "out": out, "lse": lse})
        return out, lse


def merge_plan(platform: Platform, outs: Tensor, lses: Tensor) -> MergePlan:
    _, batch, queries, _, _ = outs.shape
    copies_outs = outs.stride(-1) != 1
    launch = None
    if outs.numel():
        # Split-KV's parts have two planes of statistics, the max and the sum. These have one, the LSE.
        parts = Parts(outs=meta(outs.shape, outs.dtype) if copies_outs else outs, lses=lses[None])
        grid = MergeGrid(batch=batch, query_workers=queries)
        launch = platform.merge(parts, grid, out_dtype=dtype_name(outs.dtype), packed=False)
    return MergePlan(
        copies_outs=copies_outs,
        new_out=allocator(outs.shape[1:], outs.dtype),
        new_lse=allocator(lses.shape[1:], torch.float32),
        launch=launch,
    )
