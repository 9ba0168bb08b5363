"""What the public functions share: from their arguments to a `Problem`, and from that to an op."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Importing all but `ops` registers the ops' rules.
from attention import autograd, flops, higher_order, ops, transforms, weight_autograd  # noqa: F401
from attention.api import checks
from attention.descriptors import Dimension, Number
from attention.mods.tracing import Mod, trace
from attention.options import DTYPES, SINK, TOKEN_SINK, UNBOUNDED, Lengths
from attention.problem import (
    OPTIONAL_TENSORS,
    OPTIONS,
    Problem,
    arguments_of,
    batch_size,
    has_backward,
    problem_of,
)
from fused_softmax.checks import as_flag
from fused_softmax.runtime.pytorch.op import Op, OpCall

Window = Sequence[int | None]
Given = Mapping[str, Tensor | None]  # a call's optional tensors, by their descriptors' names


class Options(NamedTuple):
    """The arguments that are not tensors, as the caller gave them.

    The hot paths fill the first fields by position, which takes half as long as by keyword. Keep their order.
    """

    softmax_scale: float | None = None
    causal: bool = False
    window_size: Window = (-1, -1)
    attention_chunk: int = 0
    softcap: float = 0.0
    dropout_p: float = 0.0
    deterministic: bool = False
    score_mod: Mod | None = None
    mask_mod: Mod | None = None
    band: tuple[int, int] | None = None  # a `Mask`'s left and right, in place of causal and window_size
    top_left: bool = False  # see `Mask`
    block_size: int = 1
    names: tuple[str, str, str] = ("q", "k", "v")  # for errors


NEVER_DECODE = None  # as `num_splits`, it keeps a problem that has a backward kernel from the decode kernel

_PUBLIC_NUMBERS = [each for each in OPTIONS if isinstance(each, Number) and each.argument in Options._fields]
_TENSORS = {each.name: each for each in OPTIONAL_TENSORS}


def named_sink(sink: Tensor | None, *, is_packed: bool = False) -> dict[str, Any]:
    """Returns `learnable_sink` under its descriptor's name. It has a value per head, or the LSE's shape."""
    if not isinstance(sink, Tensor) or sink.dim() == 1:
        return {SINK.name: sink}
    per_query = ("heads", "total_q") if is_packed else ("batch", "heads", "queries")
    if sink.dim() != len(per_query):
        raise ValueError(
            f"learnable_sink must be (heads,) or ({', '.join(per_query)}), not {tuple(sink.shape)}"
        )
    return {TOKEN_SINK.name: sink[None] if is_packed else sink}


def dense_op(options: Options, **tensors: Any) -> OpCall:
    """Validates a call on (batch, seq, heads, dim) tensors, and returns its op with that op's arguments."""
    return op_for(dense_problem(options, **tensors))


def dense_problem(options: Options, q: Tensor, k: Tensor, v: Tensor, **given: Tensor | None) -> Problem:
    """Validates a call on (batch, seq, heads, dim) tensors."""
    q, k, v = autocast(q), autocast(k), autocast(v)
    checks.check_heads(options.names[0], q, q)
    checks.check_keys(options.names[1:], k, v, q)
    checks.check_batch(options.names[1], k.shape[0], q.shape[0])
    lengths = checked_lengths(q, given)._replace(max_seqlen_q=q.shape[1], max_seqlen_k=k.shape[1])
    return checked_problem(q, k, v, lengths, options, given)


def checked_lengths(q: Tensor, given: Given) -> Lengths:
    """Validates the tensors that say where each sequence's rows are. The caller adds the max lengths."""
    batch = checks.count_sequences(q, given.get("cu_seqlens_q"))
    indices: dict[str, Any] = {}
    for name, tensor in given.items():
        if tensor is not None and name in Lengths._fields:
            indices[name] = checks.check_optional(_TENSORS[name], tensor, q, {Dimension.BATCH: batch})
    return Lengths(**indices)


def checked_problem(
    q: Tensor, k: Tensor, v: Tensor, lengths: Lengths, options: Options, given: Given
) -> Problem:
    """Validates the options and the other optional tensors. q, k, v and `lengths` are valid already."""
    arguments = {
        "q": q,
        "k": k,
        "v": v,
        **_without_traced_sizes(lengths)._asdict(),
        **_traced_mods(options, q.device),
        **_checked_tensors(q, k, lengths, given),
        **_checked_options(q, options),
    }
    return problem_of(arguments)


def _checked_tensors(q: Tensor, k: Tensor, lengths: Lengths, given: Given) -> dict[str, Tensor]:
    sizes = {
        Dimension.BATCH: batch_size(q, lengths),
        Dimension.SLOTS: q.shape[0],
        Dimension.TOKENS: q.shape[1],
        Dimension.HEADS: q.shape[2],
        Dimension.KV_HEADS: k.shape[2],
        Dimension.QUERIES: lengths.max_seqlen_q,
        Dimension.KEYS: lengths.max_seqlen_k,
        Dimension.ONE: 1,
    }
    return {
        name: checks.check_optional(_TENSORS[name], tensor, q, sizes)
        for name, tensor in given.items()
        if tensor is not None and name not in Lengths._fields
    }


def _checked_options(q: Tensor, options: Options) -> dict[str, Any]:
    checked: dict[str, Any] = {"top_left": options.top_left}
    checked["left"], checked["right"] = options.band or checks.check_window(
        options.window_size, options.causal
    )
    if options.softmax_scale is None:
        options = options._replace(softmax_scale=q.shape[3] ** -0.5)
    for number in _PUBLIC_NUMBERS:
        checked[number.name] = checks.check_in_range(number, getattr(options, number.argument))

    dropout_p = checks.check_real("dropout_p", options.dropout_p, 0, 1)
    if dropout_p > 0:
        checked["dropout_p"] = dropout_p
        # PyTorch draws the seed on the device, so checkpointing restores it and a CUDA graph advances it.
        checked["seed"] = torch.randint(-(2**31), 2**31 - 1, (2,), dtype=torch.int32, device=q.device)
    checked["deterministic"] = as_flag("deterministic", options.deterministic)
    return checked


def _without_traced_sizes(lengths: Lengths) -> Lengths:
    """Under `torch.jit.trace` a size is a tensor, whose value the op would keep. The planner reads it."""
    if isinstance(lengths.max_seqlen_q, Tensor):
        lengths = lengths._replace(max_seqlen_q=UNBOUNDED)
    if isinstance(lengths.max_seqlen_k, Tensor):
        lengths = lengths._replace(max_seqlen_k=UNBOUNDED)
    return lengths


def _traced_mods(options: Options, device: torch.device) -> dict[str, Any]:
    """Returns the mods' programs, and the tensors that they capture. Under Dynamo they stay functions."""
    programs: dict[str, Any] = {}
    captured: list[Tensor] = []
    for name, mod in (("score_mod", options.score_mod), ("mask_mod", options.mask_mod)):
        if mod is not None:
            programs[name] = (
                mod if torch.compiler.is_dynamo_compiling() else trace(name, mod, device, captured)
            )
    return {**programs, "captured": [torch.atleast_1d(x) for x in captured]}


def op_for(problem: Problem, num_splits: int | None = 0) -> OpCall:
    """Returns the op that serves the problem, with its arguments.

    Where no gradient is needed, a few queries go to the decode kernel in `num_splits` splits, unless that
    is `NEVER_DECODE`. 0 leaves the number to the planner.
    """
    arguments = arguments_of(problem)
    if not has_backward(problem):
        return taking_mods(ops.inference, problem), {**arguments, "num_splits": num_splits or 0}
    if num_splits is NEVER_DECODE:
        return taking_mods(ops.attention, problem), arguments
    return taking_mods(ops.attend, problem), {**arguments, "num_splits": num_splits}


def taking_mods(op: Op, problem: Problem) -> Any:
    """Returns `op`, or under Dynamo, where the mods are still functions, one that traces them first."""
    if isinstance(problem.score.score_mod, str) and isinstance(problem.mask.mask_mod, str):
        return op
    from attention.mods.dynamo import call_with_mods  # it imports PyTorch's compiler, which is slow

    return partial(call_with_mods, op.name)


def run(problem: Problem, num_splits: int | None = 0) -> tuple[Tensor, ...]:
    """Runs the op that `op_for` chooses."""
    op, arguments = op_for(problem, num_splits)
    return op(**arguments)


def autocast(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Under autocast, converts to `dtype` or else to autocast's own, as PyTorch's attention does."""
    if not isinstance(tensor, Tensor) or tensor.dtype not in DTYPES:
        return tensor  # the checks will refuse it, unless it is an 8-bit cache
    device = tensor.device.type
    if device not in ("cpu", "cuda") or not torch.is_autocast_enabled(device):
        return tensor
    return tensor.to(dtype or torch.get_autocast_dtype(device))
