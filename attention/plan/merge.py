"""The plan of `merge_attention_states`."""

import math

import torch
from torch import Tensor

from attention.plan.common import ELEMENTS_PER_TASK, Planner
from fused_softmax.runtime.launching.pages import allocator, meta
from fused_softmax.runtime.pytorch.dispatch import Plan
from fused_softmax.runtime.spec import Tensors, dtype_name
from fused_softmax.runtime.targets import Target


def merge(kind: type[Planner], target: Target, outs: Tensor, lses: Tensor) -> Plan:
    """`outs` is (parts, batch, queries, heads, dim), and `lses` (parts, batch, heads, queries)."""
    new_out, new_lse = allocator(outs.shape[1:], outs.dtype), allocator(lses.shape[1:], torch.float32)
    copies, spec = outs.stride(-1) != 1, kind.merge_kernel(dtype_name(outs.dtype), dtype_name(outs.dtype))
    views = {"outs": meta(outs.shape, outs.dtype) if copies else outs, "lses": lses[None]}
    tasks, (_, batch, queries, _, _) = math.ceil(outs.numel() / ELEMENTS_PER_TASK), outs.shape
    launch = kind.bind(target, spec, tasks, **views, batch=batch, query_workers=queries) if tasks else None

    def run(tensors: Tensors) -> tuple[Tensor, Tensor]:
        outs, lses = tensors["outs"].contiguous() if copies else tensors["outs"], tensors["lses"]
        out, lse = new_out(lses), new_lse(lses)
        if launch:
            launch({"outs": outs, "lses": lses, "out": out, "lse": lse})
        return out, lse

    return run
