"""flash-attn 2's private forward and backward passes, which ring and Ulysses attention call themselves.

The signatures are those of flash-attn 2.7 and later. `rng_state` holds our dropout's seed.
"""

import torch
from torch import Tensor

from attention.api.arguments import NEVER_DECODE, Options, dense_problem, run
from attention.api.flash import with_probabilities
from attention.api.serving import check_num_splits
from attention.options import MAX_LENGTH
from attention.problem import Problem
from attention.shim.backward import Packing, backward_into
from attention.shim.version2 import version_2_lse, version_2_probabilities

__all__ = [
    "USE_TRITON_ROCM",
    "_flash_attn_backward",
    "_flash_attn_forward",
    "_flash_attn_varlen_backward",
    "_flash_attn_varlen_forward",
    "_get_block_size_n",
    "_wrapped_flash_attn_backward",
    "_wrapped_flash_attn_forward",
    "_wrapped_flash_attn_varlen_backward",
    "_wrapped_flash_attn_varlen_forward",
]

USE_TRITON_ROCM = False

ForwardResults = tuple[Tensor, Tensor, Tensor, Tensor]  # out, the LSE, S_dmask and rng_state


def _get_block_size_n(device: torch.device, head_dim: int, is_dropout: bool, is_causal: bool) -> int:
    """Returns how many keys of `S_dmask` are relative to one max score. Here a whole row is."""
    return MAX_LENGTH


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> ForwardResults:
    """Computes `flash_attn_func`, and returns `(out, lse, S_dmask, rng_state)`."""
    window = window_size_left, window_size_right
    options = Options(softmax_scale, causal, window, softcap=softcap, dropout_p=dropout_p)
    return _forward(dense_problem(options, q, k, v, alibi_slopes=alibi_slopes), return_softmax)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
    num_splits: int = 0,
) -> ForwardResults:
    """Computes `flash_attn_varlen_func`, and returns `(out, lse, S_dmask, rng_state)`.

    Tokens outside every sequence get 0, with or without `zero_tensors`.
    """
    if leftpad_k is not None:
        raise ValueError(
            "leftpad_k does not go with packed keys: use flash_attn_with_kvcache's cache_leftpad"
        )
    window = window_size_left, window_size_right
    options = Options(softmax_scale, causal, window, softcap=softcap, dropout_p=dropout_p)
    packing = Packing(
        cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_k=seqused_k, block_table=block_table
    )
    problem = packing.problem(options, q, k, v, alibi_slopes, bounds_are_sizes=return_softmax)
    splits = check_num_splits(num_splits or 0)  # callers that fill in every parameter pass None
    out, lse, probabilities, rng_state = _forward(problem, return_softmax, splits or NEVER_DECODE)
    return out[0], lse[0], probabilities, rng_state


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Writes `flash_attn_func`'s gradients into dq, dk and dv, and returns `rowsum(dout * out)`."""
    window = window_size_left, window_size_right
    options = Options(
        softmax_scale, causal, window, softcap=softcap, dropout_p=dropout_p, deterministic=deterministic
    )
    problem = dense_problem(options, q, k, v, alibi_slopes=alibi_slopes)
    return backward_into((dq, dk, dv), _with_seed(problem, rng_state), dout, out, softmax_lse)


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    """Writes `flash_attn_varlen_func`'s gradients into dq, dk and dv, and returns `rowsum(dout * out)`."""
    window = window_size_left, window_size_right
    options = Options(
        softmax_scale, causal, window, softcap=softcap, dropout_p=dropout_p, deterministic=deterministic
    )
    packing = Packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    problem = packing.problem(options, q, k, v, alibi_slopes)
    return backward_into((dq, dk, dv), _with_seed(problem, rng_state), dout, out, softmax_lse)


# flash-attn's names for the same four as custom ops. Ours call custom ops.
_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward


def _forward(problem: Problem, return_softmax: bool, num_splits: int | None = NEVER_DECODE) -> ForwardResults:
    if return_softmax:
        out, lse, probabilities = with_probabilities(problem)
    else:
        out, lse, *_ = run(problem, num_splits)
        probabilities = out.new_empty(0)
    seed = problem.dropout.seed
    rng_state = out.new_zeros(2, dtype=torch.int64) if seed is None else seed.long()
    return out, version_2_lse(lse), version_2_probabilities(probabilities), rng_state


def _with_seed(problem: Problem, rng_state: Tensor | None) -> Problem:
    """Returns the problem with the forward pass's dropout."""
    if problem.dropout.seed is None:
        return problem
    if rng_state is None:
        raise ValueError("with dropout_p, pass the rng_state that the forward pass returned")
    return problem._replace(dropout=problem.dropout._replace(seed=rng_state.to(problem.dropout.seed)))
