"""A backward pass from nothing but the output and the LSE, as flash-attn's private functions offer it."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from attention import ops
from attention.api import checks, serving
from attention.api.arguments import Options
from attention.api.flash import packed_problem
from attention.problem import Problem, arguments_of, shift_scale


class Packing(NamedTuple):
    """Where a packed batch's sequences are."""

    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    max_seqlen_q: int | None
    max_seqlen_k: int | None
    seqused_q: Tensor | None = None
    seqused_k: Tensor | None = None
    block_table: Tensor | None = None

    def problem(
        self,
        options: Options,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        alibi_slopes: Tensor | None = None,
        *,
        bounds_are_sizes: bool = False,
    ) -> Problem:
        """Validates a call on packed tensors, as `flash_attn_varlen_func` does."""
        if self.block_table is None:
            k, v = serving.with_slot("k", k), serving.with_slot("v", v)
        return packed_problem(
            options,
            **self._asdict(),
            bounds_are_sizes=bounds_are_sizes,
            q=serving.with_slot("q", q),
            k=k,
            v=v,
            alibi_slopes=alibi_slopes,
            attn_mask=None,
        )


def backward_into(
    destinations: tuple[Tensor | None, ...], problem: Problem, dout: Tensor, out: Tensor, lse: Tensor
) -> Tensor:
    """Writes dq, dk and dv into those `destinations` that are given. Returns `rowsum(dout * out)`.

    `out` and `lse` may be over more keys than the problem has, as in ring attention.
    """
    with torch.set_grad_enabled(_is_creating_graph()):
        return _backward_into(destinations, problem, dout, out, lse)


def _is_creating_graph() -> bool:
    """Whether a backward pass is running under `create_graph`.

    Autograd must then see the writes, so that a derivative of these gradients raises, and is not taken for 0.
    Otherwise it must not: callers pass destinations from `unbind` or `chunk`, which it would refuse.
    """
    return torch.is_grad_enabled() and not torch.compiler.is_compiling() and ModuleTracker().is_bw


def _backward_into(
    destinations: tuple[Tensor | None, ...], problem: Problem, dout: Tensor, out: Tensor, lse: Tensor
) -> Tensor:
    q = problem.q
    is_packed = problem.lengths.cu_seqlens_q is not None
    slots, queries, heads, _ = q.shape
    out_shape = (slots, queries, heads, problem.v.shape[3])
    dout = _checked("dout", dout, q, q.dtype, out_shape, is_packed)
    out = _checked("out", out, q, q.dtype, out_shape, is_packed)
    lse = _checked("softmax_lse", lse, q, torch.float32, (slots, heads, queries), is_packed).contiguous()

    # With the LSE in place of a row's max, its exponentials sum to 1. Either infinity marks an empty row.
    is_empty = lse.isinf()
    shift = (lse / shift_scale(problem)).masked_fill(is_empty, 0)
    results = ops.Results(out, lse, shift, normaliser=(~is_empty).float())
    arguments = ops.backward_arguments(arguments_of(problem), results, dout, has_all_keys=False)
    computed = ops.Gradients(*ops.attention_backward(**arguments))

    gradients = {"dq": computed.dq, "dk": computed.dk, "dv": computed.dv}
    for (name, gradient), destination in zip(gradients.items(), destinations, strict=True):
        if destination is not None:
            _checked(name, destination, q, q.dtype, gradient.shape, is_packed).copy_(gradient)
    delta = (dout.float() * out).sum(-1).mT
    return delta[0] if is_packed else delta


def _checked(
    name: str, tensor: Tensor, q: Tensor, dtype: torch.dtype, shape: tuple[int, ...], is_packed: bool
) -> Tensor:
    """Checks a tensor, and returns it with `shape`. A packed one comes without the first dimension."""
    checks.check_companion(name, tensor, q, (dtype,))
    expected = tuple(shape[1:] if is_packed else shape)
    if tensor.shape != expected:
        raise ValueError(f"{name} must be {expected}, not {tuple(tensor.shape)}")
    return tensor[None] if is_packed else tensor
