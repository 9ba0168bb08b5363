"""What the public functions share: from their arguments to a `Problem`, and from that to an op."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attention import autograd, ops, transforms  # noqa: F401 (they register the ops' rules)
from attention.api import checks
from attention.api.checks import DTYPES, check_broadcast, check_companion, check_real, check_window
from attention.mods.tracing import Mod, trace
from attention.problem import (
    UNBOUNDED,
    Dropout,
    Lengths,
    Mask,
    Problem,
    Score,
    arguments_of,
    batch_size,
    is_for_inference,
)
from fused_softmax.checks import as_flag
from fused_softmax.runtime.pytorch.op import Op, OpCall

Window = Sequence[int | None]


class Options(NamedTuple):
    """The arguments that are not tensors, as the caller gave them."""

    softmax_scale: float | None = None
    causal: bool = False
    window_size: Window = (-1, -1)
    softcap: float = 0.0
    dropout_p: float = 0.0
    deterministic: bool = False
    score_mod: Mod | None = None
    mask_mod: Mod | None = None
    band: tuple[int, int] | None = None  # a `Mask`'s left and right, in place of causal and window_size
    top_left: bool = False  # see `Mask`
    names: tuple[str, str, str] = ("q", "k", "v")  # for errors


def op_for(problem: Problem, num_splits: int | None = 0) -> OpCall:
    """Without gradients, a few queries are decoded in `num_splits`: 0 for any number, None for never."""
    arguments = arguments_of(problem)
    if is_for_inference(problem):
        return taking_mods(ops.inference, problem), {**arguments, "num_splits": num_splits or 0}
    if num_splits is None:
        return taking_mods(ops.attention, problem), arguments
    return taking_mods(ops.attend, problem), {**arguments, "num_splits": num_splits}


def taking_mods(op: Op, problem: Problem) -> Any:
    """Under Dynamo a problem's mods are still functions, and are traced along with the op."""
    if isinstance(problem.score.score_mod, str) and isinstance(problem.mask.mask_mod, str):
        return op
    from attention.mods.dynamo import call_with_mods  # it imports PyTorch's compiler, which is slow

    return partial(call_with_mods, op.name)


def attend(problem: Problem, num_splits: int | None = 0) -> tuple[Tensor, ...]:
    op, arguments = op_for(problem, num_splits)
    return op(**arguments)


def dense_op(options: Options, **tensors: Any) -> OpCall:
    return op_for(dense_problem(options, **tensors))


def dense_problem(
    options: Options, q: Tensor, k: Tensor, v: Tensor, cache_seqlens: Tensor | None = None, **tensors: Any
) -> Problem:
    """For (batch, seq, heads, dim) tensors."""
    q, k, v, names = autocast(q), autocast(k), autocast(v), options.names
    checks.check_heads(names[0], q, q)
    checks.check_keys(names[1:], k, v, q)
    checks.check_batch(names[1], k.shape[0], q.shape[0])
    lengths = Lengths(q.shape[1], k.shape[1], cache_seqlens=cache_seqlens)
    return with_options(q, k, v, lengths, options, **tensors)


def with_options(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Lengths,
    options: Options,
    attn_mask: Tensor | None = None,
    sink: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    key_mask: Tensor | None = None,
) -> Problem:
    """Checks all but q, k, v, `lengths` and `key_mask`."""
    score_mod, mask_mod, captured = _traced(options.score_mod, options.mask_mod, q.device)
    batch, heads, slopes, mask = batch_size(q, lengths), q.shape[2], alibi_slopes, attn_mask
    if slopes is not None:
        check_companion("alibi_slopes", slopes, q, DTYPES)
        if slopes.requires_grad and torch.is_grad_enabled():
            raise ValueError(autograd.SLOPES_HAVE_NO_GRADIENT)
        slopes = check_broadcast("alibi_slopes", slopes.float(), (batch, heads), "batch, heads")
    if sink is not None:
        check_companion("learnable_sink", sink, q, DTYPES)
        if sink.shape != (heads,):
            raise ValueError(f"learnable_sink must be (heads,) = ({heads},), not {tuple(sink.shape)}")
        sink = sink.float()
    if mask is not None:
        check_companion("attn_mask", mask, q, (torch.bool, *DTYPES))
        scores = (batch, heads, lengths.max_seqlen_q, lengths.max_seqlen_k)
        mask = check_broadcast("attn_mask", mask, scores, "batch, heads, queries, keys")
        if mask.numel() == 0:  # kernels need an element to clamp to
            mask = mask.new_zeros((1, 1, 1, 1))
    left, right = options.band or check_window(options.window_size, options.causal)
    scale = q.shape[3] ** -0.5 if options.softmax_scale is None else options.softmax_scale
    scale, softcap = check_real("softmax_scale", scale), check_real("softcap", options.softcap, least=0)
    dropout = Dropout()
    if (p := check_real("dropout_p", options.dropout_p, 0, 1)) > 0:
        # PyTorch draws the seed on the device, so checkpointing restores it and a CUDA graph advances it.
        dropout = Dropout(p, torch.randint(-(2**31), 2**31 - 1, (2,), dtype=torch.int32, device=q.device))
    score = Score(scale, softcap, sink, slopes, score_mod, captured)
    masking = Mask(left, right, options.top_left, mask, key_mask, mask_mod)
    deterministic = as_flag("deterministic", options.deterministic)
    return Problem(q, k, v, _without_traced_sizes(lengths), masking, score, dropout, deterministic)


def _without_traced_sizes(lengths: Lengths) -> Lengths:
    """Under `torch.jit.trace` a size is a tensor, whose value the op would keep. The planner reads it."""
    if isinstance(lengths.max_seqlen_q, Tensor):
        lengths = lengths._replace(max_seqlen_q=UNBOUNDED)
    if isinstance(lengths.max_seqlen_k, Tensor):
        lengths = lengths._replace(max_seqlen_k=UNBOUNDED)
    return lengths


def _traced(score_mod: Any, mask_mod: Any, device: torch.device) -> tuple[str, str, list[Tensor]]:
    """The two mods' programs, and the tensors that they capture."""
    if torch.compiler.is_dynamo_compiling():
        return "" if score_mod is None else score_mod, "" if mask_mod is None else mask_mod, []
    captured: list[Tensor] = []
    score = "" if score_mod is None else trace("score_mod", score_mod, device, captured)
    mask = "" if mask_mod is None else trace("mask_mod", mask_mod, device, captured)
    return score, mask, [torch.atleast_1d(x) for x in captured]


def autocast(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Under autocast, converts to `dtype` or else to autocast's own, as PyTorch's attention does."""
    device = tensor.device.type if isinstance(tensor, Tensor) and tensor.dtype in DTYPES else None
    if device not in ("cpu", "cuda") or not torch.is_autocast_enabled(device):
        return tensor
    return tensor.to(dtype or torch.get_autocast_dtype(device))
