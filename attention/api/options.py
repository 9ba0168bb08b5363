"""The options that the front doors share, and how they become part of a problem."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attention.api.checks import DTYPES, check_broadcast, check_companion, check_real, check_window
from attention.mods.tracing import Mod, trace
from attention.problem import Problem, batch_size

Window = Sequence[int | None]


class Options(NamedTuple):
    softmax_scale: float | None = None
    causal: bool = False
    window_size: Window = (-1, -1)
    softcap: float = 0.0
    alibi_slopes: Tensor | None = None
    learnable_sink: Tensor | None = None
    attn_mask: Tensor | None = None
    score_mod: Mod | None = None
    mask_mod: Mod | None = None


def with_options(problem: Problem, options: Options) -> Problem:
    q, scale = problem.q, options.softmax_scale
    batch, heads = batch_size(problem), q.shape[2]
    slopes, sink, mask = options.alibi_slopes, options.learnable_sink, options.attn_mask
    if slopes is not None:
        check_companion("alibi_slopes", slopes, q, DTYPES)
        if slopes.requires_grad and torch.is_grad_enabled():
            raise ValueError("alibi_slopes gets no gradient: detach it, or learn the bias through attn_mask")
        slopes = check_broadcast("alibi_slopes", slopes.float(), (batch, heads), "batch, heads")
    if sink is not None:
        check_companion("learnable_sink", sink, q, DTYPES)
        if sink.shape != (heads,):
            raise ValueError(f"learnable_sink must be (heads,) = ({heads},), not {tuple(sink.shape)}")
        sink = sink.float()
    if mask is not None:
        check_companion("attn_mask", mask, q, (torch.bool, *DTYPES))
        scores = (batch, heads, problem.max_seqlen_q, problem.max_seqlen_k)
        mask = check_broadcast("attn_mask", mask, scores, "batch, heads, queries, keys")
        if mask.numel() == 0:  # kernels need an element to clamp to
            mask = mask.new_zeros((1, 1, 1, 1))
    left, right = check_window(options.window_size, options.causal)
    if options.score_mod is not None or options.mask_mod is not None:
        problem = problem._replace(**_traced(options.score_mod, options.mask_mod, q.device))
    return problem._replace(
        attn_mask=mask,
        sink=sink,
        alibi_slopes=slopes,
        scale=q.shape[3] ** -0.5 if scale is None else check_real("softmax_scale", scale),
        softcap=check_real("softcap", options.softcap, least=0),
        left=left,
        right=right,
    )


def with_bias(mask: Tensor, bias: Tensor) -> Tensor:
    """One additive mask in place of both."""
    return mask + bias if mask.is_floating_point() else torch.where(mask, bias, -torch.inf)


def _traced(score_mod: Mod | None, mask_mod: Mod | None, device: torch.device) -> dict[str, Any]:
    if torch.compiler.is_compiling():  # as a decorator, this would import the compiler with this module
        return torch.compiler.disable(_traced)(score_mod, mask_mod, device)
    captured: list[Tensor] = []
    mods = {"score_mod": score_mod, "mask_mod": mask_mod}
    programs = {name: trace(name, mod, device, captured) for name, mod in mods.items() if mod is not None}
    return {**programs, "captured": captured}


def autocast(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Under autocast, converts to `dtype` or else to autocast's own, as PyTorch's attention does."""
    if (
        not isinstance(tensor, Tensor)
        or tensor.dtype not in DTYPES
        or tensor.device.type not in ("cpu", "cuda")
    ):
        return tensor
    device = tensor.device.type
    return (
        tensor.to(dtype or torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else tensor
    )
