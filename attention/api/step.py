"""The shortcut for a decode step on the CPU: one query per sequence, with at most a mask and lengths."""

from array import array
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, get_num_threads

from attention.plan.growth import cache_summary, layouts_of, mask_summary
from attention.plan.step import step_shortcut
from fused_softmax.runtime.pytorch import dispatch
from fused_softmax.runtime.pytorch.op import OpCall
from fused_softmax.runtime.pytorch.shortcuts import Shortcut, is_plain_on_cpu, new_shortcut
from fused_softmax.runtime.spec import Tensors
from fused_softmax.runtime.targets import cpu_stand_in
from fused_softmax.torch_internals import is_autocasting, is_forward_ad, is_observed

# Takes the options in order, and the tensors by name. It returns None for a call that can have no shortcut.
Validate = Callable[..., OpCall | None]


def decode_step(
    validate: Validate,
    options: tuple[Any, ...],
    q: Any,
    k: Any,
    v: Any,
    attn_mask: Any,
    cache_seqlens: Any = None,
    heads_first: bool = False,
) -> Tensor | None:
    """Returns a call's out, or None if the call must go the general way. Nothing has been validated yet.

    With `heads_first`, q, k, v and out are (batch, heads, seq, dim). The key leaves out the tensors'
    alignment, which changes no plan on the CPU.
    """
    if is_observed() or cpu_stand_in.get() is not None:
        return None
    try:
        if not is_plain_on_cpu(q) or is_autocasting() or is_forward_ad():
            return None
        q_shape = q.shape
        if q_shape[2 if heads_first else 1] != 1 or not (is_plain_on_cpu(k) and is_plain_on_cpu(v)):
            return None
        layouts = layouts_of(k, v, heads_first)
        keys = layouts[1]
        addresses: tuple[int, ...] = q.data_ptr(), k.data_ptr(), v.data_ptr()
        key: tuple[Hashable, ...] = (
            validate, options, get_num_threads(),
            q.dtype, k.dtype, v.dtype, q_shape, q.stride(), cache_summary(layouts),
        )  # fmt: skip

        if attn_mask is not None:
            if not is_plain_on_cpu(attn_mask):
                return None
            key += attn_mask.dtype, mask_summary(attn_mask, keys)
            layouts += (*attn_mask.shape, *attn_mask.stride())
            addresses += (attn_mask.data_ptr(),)

        if type(cache_seqlens) is int:
            if not 0 <= cache_seqlens <= keys:
                return None
            cache_seqlens = array("i", [cache_seqlens]) * q_shape[0]  # quicker to make than a tensor
            key += (array,)
            addresses += (cache_seqlens.buffer_info()[0],)
        elif cache_seqlens is not None:
            if not is_plain_on_cpu(cache_seqlens):
                return None
            lengths = cache_seqlens.tolist()
            for length in lengths:
                if not 0 <= length <= keys:
                    return None
            key += cache_seqlens.dtype, len(lengths), cache_seqlens.stride()
            addresses += (cache_seqlens.data_ptr(),)

        shortcut: Any = dispatch.plans.get(key)
    except (RuntimeError, TypeError, ValueError, IndexError, OverflowError):
        return None  # validation will say what is wrong

    if shortcut is None:
        tensors = _named(q, k, v, attn_mask, cache_seqlens)
        shortcut = new_shortcut(key, options, partial(_planned, validate, options, tensors, heads_first))
    return shortcut(q, addresses, layouts)


def _named(q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None, cache_seqlens: Any) -> Tensors:
    """Returns the call's tensors in the order of their addresses."""
    if isinstance(cache_seqlens, array):
        cache_seqlens = q.new_tensor(cache_seqlens, dtype=torch.int32)
    tensors = {"q": q, "k": k, "v": v, "attn_mask": attn_mask, "cache_seqlens": cache_seqlens}
    return {name: x for name, x in tensors.items() if x is not None}


def _planned(
    validate: Validate, options: tuple[Any, ...], tensors: Tensors, heads_first: bool
) -> Shortcut | None:
    if heads_first:
        if tensors["q"].dim() != 4:
            return None
        tensors = tensors | {name: tensors[name].transpose(1, 2) for name in ("q", "k", "v")}
    op_call = validate(*options, **tensors)
    if op_call is None:
        return None
    op, arguments = op_call
    return step_shortcut(op.plan_for_repeats(tensors, arguments), tensors, heads_first=heads_first)
