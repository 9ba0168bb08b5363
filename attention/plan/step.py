"""Reduces the plan of a decode step to a shortcut, where that plan is one launch on the CPU."""

import torch
from torch import Tensor

from attention.plan.decode import DecodePlan
from attention.plan.forward import ForwardPlan
from attention.plan.indices import CheckedPlan
from fused_softmax.runtime.launching.binding import Binding
from fused_softmax.runtime.launching.pages import allocator, meta
from fused_softmax.runtime.pytorch.dispatch import GrowingPlan, Plan
from fused_softmax.runtime.pytorch.shortcuts import Shortcut
from fused_softmax.runtime.spec import Tensors

_MAX_ROWS = 2**12  # of the LSE, which a shortcut keeps. Beside the work for more, Python costs nothing


def step_shortcut(plan: Plan | None, inputs: Tensors, *, heads_first: bool) -> Shortcut | None:
    """Returns a shortcut that gives only out, for one query per sequence. Its caller checks `cache_seqlens`.

    `inputs` are the call's tensors, in the kernel's order. The shortcut takes q, their addresses, and the
    shapes and strides of those that grow. With `heads_first`, out is (batch, heads, 1, dim).
    """
    binding = _only_launch(plan)
    q = inputs["q"]
    batch, _, heads, _ = q.shape
    if binding is None or batch * heads > _MAX_ROWS:
        return None
    dim = inputs["v"].shape[3]
    # Nobody reads the LSE, so all calls write the same one. Without splits, nothing is written to the parts.
    lse = torch.empty((batch, heads, 1), dtype=torch.float32, device="cpu")
    results = {"out": meta((batch, 1, heads, dim), q.dtype), "outs": lse, "lse": lse, "lses": lse}
    launch = binding.by_address(inputs | results)
    if launch is None:
        return None
    new_out = allocator((batch, heads, 1, dim) if heads_first else (batch, 1, heads, dim), q.dtype, like=q)

    def shortcut(like: Tensor, addresses: tuple[int, ...], layouts: tuple[int, ...]) -> Tensor:
        out = new_out(like)
        unread = lse.data_ptr()
        launch((*addresses, out.data_ptr(), unread, unread, unread), layouts)
        return out

    return shortcut


def _only_launch(plan: Plan | None) -> Binding | None:
    """Returns the decode kernel's launch, if the plan grows and does nothing else to the tensors."""
    if not isinstance(plan, GrowingPlan):
        return None
    forward = plan.plan.plan if isinstance(plan.plan, CheckedPlan) else plan.plan
    if not isinstance(forward, ForwardPlan) or len(forward.kernels) != 1:
        return None
    (decode,) = forward.kernels
    if not isinstance(decode, DecodePlan) or decode.merge is not None or decode.inputs.copied:
        return None
    return decode.launch if isinstance(decode.launch, Binding) else None
