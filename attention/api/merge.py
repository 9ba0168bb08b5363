"""Combines attention over separate sets of keys."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attention import autograd, flops, ops, transforms  # noqa: F401 (they register the ops' rules)
from attention.options import DTYPES
from attention.problem import MAX_VALUE_DIM
from fused_softmax.checks import check_device, check_dtype, check_tensor


def merge_attention_states(
    outs: Tensor | Sequence[Tensor], lses: Tensor | Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Merges attention results of the same queries over disjoint sets of keys into the result over all keys.

    It is differentiable. A part whose log-sum-exp (LSE) is `-inf` is ignored, whatever its output holds.

    Args:
        outs: The parts' outputs, each (batch, queries, heads, dim) or (total, heads, dim): a list, or one
            tensor stacked along a new first dimension.
        lses: Their float32 LSEs, each (batch, heads, queries) or (heads, total), listed or stacked likewise.

    Returns:
        `(out, lse)`, with the shapes and dtypes of one part.

    Raises:
        TypeError: An argument is neither a tensor nor a list of tensors, or has the wrong dtype.
        ValueError: Shapes or devices disagree, or `dim` is over 512.

    Example:
        >>> import torch
        >>> from attention import flash_attn_func, merge_attention_states
        >>> q, k, v = torch.randn(3, 1, 100, 4, 64)
        >>> out_a, lse_a = flash_attn_func(q, k[:, :60], v[:, :60], return_lse=True)
        >>> out_b, lse_b = flash_attn_func(q, k[:, 60:], v[:, 60:], return_lse=True)
        >>> out, lse = merge_attention_states([out_a, out_b], [lse_a, lse_b])
        >>> torch.allclose(out, flash_attn_func(q, k, v), atol=1e-5)
        True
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
