"""The shortcut for a `softmax` or a `log_softmax` of a CPU tensor, with no option but `dim` and `scale`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, get_num_threads

from fused_softmax.rows.plan.planner import row_shortcut
from fused_softmax.runtime.pytorch import dispatch
from fused_softmax.runtime.pytorch.op import OpCall
from fused_softmax.runtime.pytorch.shortcuts import Shortcut, is_plain_on_cpu, new_shortcut
from fused_softmax.runtime.targets import cpu_stand_in
from fused_softmax.torch_internals import is_forward_ad, is_observed


def plain_softmax(validate: Callable[..., OpCall], x: Any, dim: Any, scale: Any) -> Tensor | None:
    """Returns a call's result, or None if the call must go the general way. Nothing has been validated yet.

    Neither autocast nor a tensor's alignment changes the plan of a softmax on the CPU.
    """
    if is_observed() or cpu_stand_in.get() is not None:
        return None
    try:
        if not is_plain_on_cpu(x) or is_forward_ad() or type(dim) is not int or type(scale) is not float:
            return None
        key = validate, dim, scale, get_num_threads(), x.dtype, x.shape, x.stride()
    except RuntimeError:  # it has no memory of its own
        return None
    shortcut: Any = dispatch.plans.get(key)
    if shortcut is None:
        shortcut = new_shortcut(key, (dim, scale), partial(_planned, validate, x, dim, scale))
    return shortcut(x)


def _planned(validate: Callable[..., OpCall], x: Tensor, dim: int, scale: float) -> Shortcut | None:
    op, arguments = validate(dim=dim, dtype=None, scale=scale, causal=False, x=x, mask=None, bias=None)
    return row_shortcut(op.plan_for_repeats({"x": x}, arguments), x)
