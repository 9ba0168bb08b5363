"""The shortcut for a decode step on the CPU: one query per sequence, and no optional tensor but lengths."""

from array import array
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, get_num_threads

from attention.plan.growth import cache_summary, layouts_of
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
    cache_seqlens: Any = None,
    heads_first: bool = False,
) -> Tensor | None:
    """Returns a call's out, or None if the call must go the general way. Nothing has been validated yet.

    With `heads_first`, the tensors and out are (batch, heads, seq, dim).
    """
    if is_observed():
        return None
    try:
        if not is_plain_on_cpu(q) or is_autocasting() or is_forward_ad():
            return None
        q_shape = q.shape
        if q_shape[2 if heads_first else 1] != 1 or not (is_plain_on_cpu(k) and is_plain_on_cpu(v)):
            return None
        layouts = layouts_of(k, v, heads_first)
        addresses: tuple[int, ...] = q.data_ptr(), k.data_ptr(), v.data_ptr()

        lengths_type: Any = None
        if cache_seqlens is not None:
            if type(cache_seqlens) is int:
                lengths = [cache_seqlens]
                lengths_type = int
                filled = array("i", lengths) * q_shape[0]
                addresses += (filled.buffer_info()[0],)
            elif is_plain_on_cpu(cache_seqlens) and cache_seqlens.dtype is torch.int32:
                lengths = cache_seqlens.tolist()
                lengths_type = len(lengths), cache_seqlens.stride()
                addresses += (cache_seqlens.data_ptr(),)
            else:
                return None
            for length in lengths:
                if not 0 <= length <= layouts[1]:  # k's tokens
                    return None

        key = (
            validate, options, cpu_stand_in.get(), get_num_threads(),
            q.dtype, k.dtype, v.dtype, q_shape, q.stride(), cache_summary(layouts), lengths_type,
        )  # fmt: skip
        shortcut: Shortcut | None = dispatch.plans.get(key)
    except (
        RuntimeError,
        TypeError,
        ValueError,
        IndexError,
        OverflowError,
    ):  # validation will say what is wrong
        return None

    if shortcut is None:
        tensors = {"q": q, "k": k, "v": v}
        if cache_seqlens is not None:
            is_integer = lengths_type is int
            tensors["cache_seqlens"] = (
                q.new_tensor(filled, dtype=torch.int32) if is_integer else cache_seqlens
            )
        shortcut = new_shortcut(key, options, partial(_planned, validate, options, tensors, heads_first))
    return shortcut(q, addresses, layouts)


def _planned(
    validate: Validate, options: tuple[Any, ...], tensors: Tensors, heads_first: bool
) -> Shortcut | None:
    if heads_first:
        if tensors["q"].dim() != 4:
            return None
        tensors = {name: x.transpose(1, 2) for name, x in tensors.items()}
    op_call = validate(*options, **tensors)
    if op_call is None:
        return None
    op, arguments = op_call
    return step_shortcut(op.plan_for_repeats(tensors, arguments), tensors, heads_first=heads_first)
