"""Combines attention over separate sets of keys."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attention import autograd, ops, transforms  # noqa: F401 (they register the ops' rules)
from attention.api.checks import DTYPES
from attention.problem import MAX_VALUE_DIM
from fused_softmax.checks import check_device, check_dtype, check_tensor


def merge_attention_states(
    outs: Tensor | Sequence[Tensor], lses: Tensor | Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """From the (out, lse) of the same queries over disjoint sets of keys, the (out, lse) over all of them.

    Pass two lists, or two tensors stacked along a new first dimension, in the dense or the packed layout.
    """
    outs, lses = _stacked("outs", outs), _stacked("lses", lses)
    check_dtype("outs", outs.dtype, DTYPES)
    check_dtype("lses", lses.dtype, (torch.float32,))
    if outs.dim() not in (4, 5) or outs.shape[0] == 0 or not 1 <= outs.shape[-1] <= MAX_VALUE_DIM:
        raise ValueError(
            "outs must hold one or more (batch, seq, heads, dim) or (total, heads, dim), "
            f"with dim up to {MAX_VALUE_DIM}; stacked it is {tuple(outs.shape)}"
        )
    wanted = (*outs.shape[:-3], outs.shape[-2], outs.shape[-3])
    if lses.shape != wanted:
        raise ValueError(f"lses must stack to {wanted}, with heads before tokens, not to {tuple(lses.shape)}")
    check_device("lses", lses, outs.device)
    if outs.dim() == 5:
        return ops.merge(outs=outs, lses=lses)
    out, lse = ops.merge(outs=outs[:, None], lses=lses[:, None])
    return out.squeeze(0), lse.squeeze(0)


def _stacked(name: str, parts: Tensor | Sequence[Tensor]) -> Tensor:
    if isinstance(parts, Tensor):
        check_tensor(name, parts)
        return parts
    if not isinstance(parts, list | tuple) or not parts:
        raise TypeError(f"{name} must be a tensor, or a list of one or more")
    for part in parts:
        check_tensor(f"each of {name}", part)
        if (part.shape, part.dtype, part.device) != (parts[0].shape, parts[0].dtype, parts[0].device):
            raise ValueError(f"all of {name} must have one shape, dtype and device")
    return torch.stack(parts)
