"""A look inside attention: its weights, and their statistics in linear memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from attention import weight_ops
from attention.api import checks, serving
from attention.api.arguments import Options, Window, dense_problem, named_sink, run, taking_mods
from attention.api.chosen_queries import Positions, Queries, with_chosen_queries
from attention.api.flash import packed_problem
from attention.mods.tracing import Mod
from attention.options import DTYPES
from attention.problem import Problem, arguments_of, with_bias
from fused_softmax.runtime.pytorch.dispatch import call
from fused_softmax.runtime.pytorch.op import Op, OpCall


class AttentionStatistics(NamedTuple):
    """What `attention_statistics` returns. All four are float32.

    For packed sequences they have no batch dimension, and `total_q` or `total_k` tokens.

    Args:
        max_score: (batch, heads, queries): the max of the scores that go into the softmax, without the sink.
            It is `-inf` for a query that sees no key.
        lse: (batch, heads, queries): the log-sum-exp of the scores and the sink, as `flash_attn_func` has it.
        entropy: (batch, heads, queries): `-sum(p * log(p))` over the keys' weights, in nats. A sink takes
            weight from the keys, but adds no term. It is 0 for a query that sees no key.
        key_mass: (batch, heads, keys): each key's weights, summed over the queries.

    Attributes:
        max_score, lse, entropy, key_mass: As given.

    Example:
        >>> import torch
        >>> from attention import attention_statistics
        >>> max_score, lse, entropy, key_mass = attention_statistics(*torch.randn(2, 1, 100, 4, 64))
        >>> bool((max_score <= lse).all())
        True
    """

    max_score: Tensor
    lse: Tensor
    entropy: Tensor
    key_mass: Tensor


def attention_weights(
    q: Tensor,
    k: Tensor,
    *,
    queries: Queries | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    attention_chunk: int = 0,
    learnable_sink: Tensor | None = None,
    attn_mask: Tensor | None = None,
    score_mod: Mod | None = None,
    mask_mod: Mod | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
) -> Tensor:
    """Returns the weights by which `flash_attn_func` multiplies v: the softmax of the scores.

    The result is the only tensor of its size, and the backward pass does not keep it. A query that sees no
    key gets zeros. With a sink, a row sums to less than 1. Gradients flow to the same inputs as in
    `flash_attn_func`, and that of a weight of 0 is ignored, even if it is NaN. There is no second derivative
    and no forward mode. See docs/weights.md.

    Args:
        q: Queries, (batch, queries, heads, dim), or packed (total_q, heads, dim).
        k: Keys, (batch, keys, kv_heads, dim), or packed (total_k, kv_heads, dim).
        queries: Computes only these rows: a slice, a list of positions, or a vector of int32 or int64
            positions. A negative one counts from the end. Masks, ALiBi, mods and dropout see each query at
            its position in the whole of q. It does not go with packed sequences.
        dropout_p: As in `flash_attn_func`. From the same state of the random generator, both drop the same
            weights. Those are 0, and the others are scaled up.
        softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic: As in `flash_attn_func`.
        attention_chunk, learnable_sink, attn_mask, score_mod, mask_mod: As in `flash_attn_func`.
        cu_seqlens_q, cu_seqlens_k: For packed sequences, as in `flash_attn_varlen_func`.
        max_seqlen_q, max_seqlen_k: For packed sequences, the result's last two sizes. Each sequence's weights
            start at row 0 and column 0, and zeros follow them.

    Returns:
        (batch, heads, queries, keys) in q's dtype, with a row for each of any chosen `queries`.

    Raises:
        TypeError, ValueError: As in `flash_attn_func` and `flash_attn_varlen_func`.
        IndexError: On the CPU, `queries` has a position outside q. On a GPU that row gets NaN.

    Example:
        >>> import torch
        >>> from attention import attention_weights
        >>> q, k = torch.randn(2, 1, 100, 4, 64)
        >>> weights = attention_weights(q, k, causal=True)
        >>> weights.shape
        torch.Size([1, 4, 100, 100])
        >>> some = attention_weights(q, k, causal=True, queries=[7, -1])
        >>> torch.allclose(some, weights[:, :, [7, 99]], atol=1e-6)
        True
    """
    if cu_seqlens_q is not None and (max_seqlen_q is None or max_seqlen_k is None):
        raise ValueError(
            "max_seqlen_q and max_seqlen_k are the sizes of packed sequences' weights: pass both"
        )
    options = Options(
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        attention_chunk=attention_chunk,
        softcap=softcap,
        dropout_p=dropout_p,
        deterministic=deterministic,
        score_mod=score_mod,
        mask_mod=mask_mod,
    )
    tensors = _tensors(q, k, cu_seqlens_q, cu_seqlens_k, learnable_sink)
    tensors |= dict(attn_mask=attn_mask, alibi_slopes=alibi_slopes)
    return _run(weight_ops.weights, tensors, options, queries, (max_seqlen_q, max_seqlen_k))[0]


def attention_statistics(
    q: Tensor,
    k: Tensor,
    *,
    queries: Queries | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    attention_chunk: int = 0,
    learnable_sink: Tensor | None = None,
    attn_mask: Tensor | None = None,
    score_mod: Mod | None = None,
    mask_mod: Mod | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
) -> AttentionStatistics:
    """Returns each query's max score, LSE and entropy, and each key's total weight, in linear memory.

    They describe `attention_weights` without dropout, and are bitwise repeatable. They have no derivative:
    a backward pass that reaches them is an error. See docs/weights.md.

    Args:
        q, k, queries: As in `attention_weights`. With `queries`, a key's mass is the sum over those alone.
        softmax_scale, causal, window_size, softcap, alibi_slopes: As in `flash_attn_func`.
        deterministic: Either value gives repeatable results.
        attention_chunk, learnable_sink, attn_mask, score_mod, mask_mod: As in `flash_attn_func`.
        cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k: For packed sequences, as in
            `flash_attn_varlen_func`. A token outside every sequence gets `-inf`, `-inf`, 0 and 0.

    Returns:
        An `AttentionStatistics`.

    Raises:
        TypeError, ValueError, IndexError: As in `attention_weights`.

    Example:
        >>> import torch
        >>> from attention import attention_statistics
        >>> q, k = torch.randn(2, 1, 100, 4, 64)
        >>> statistics = attention_statistics(q, k, causal=True)
        >>> statistics.entropy[0, :, 0]  # the first query sees one key
        tensor([0., 0., 0., 0.])
        >>> statistics.key_mass.sum(-1).round()  # each query has a weight of 1 to give
        tensor([[100., 100., 100., 100.]])
    """
    options = Options(
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        attention_chunk=attention_chunk,
        softcap=softcap,
        deterministic=deterministic,
        score_mod=score_mod,
        mask_mod=mask_mod,
    )
    tensors = _tensors(q, k, cu_seqlens_q, cu_seqlens_k, learnable_sink)
    tensors |= dict(attn_mask=attn_mask, alibi_slopes=alibi_slopes)
    results = _run(weight_ops.statistics, tensors, options, queries, (max_seqlen_q, max_seqlen_k))
    return AttentionStatistics(*(results if cu_seqlens_q is None else [x.squeeze(0) for x in results]))


def attend_with_weights(problem: Problem) -> tuple[Tensor, Tensor]:
    """Returns a problem's output and its weights. They share the seed, so dropout drops the same in both."""
    out = run(problem)[0]
    attn_mask, key_mask = problem.mask.attn_mask, problem.mask.key_mask
    if key_mask is not None and key_mask.is_floating_point():  # only attn_mask can get a gradient
        attn_mask = key_mask if attn_mask is None else with_bias(attn_mask, key_mask)
        problem = problem._replace(mask=problem.mask._replace(attn_mask=attn_mask, key_mask=None))
    op, arguments = _op_call(weight_ops.weights, problem)
    return out, op(**arguments)[0]


def _tensors(
    q: Tensor, k: Tensor, cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None, sink: Tensor | None
) -> dict[str, Any]:
    """Returns these tensors as the ops take them: packed sequences are a batch of one."""
    if cu_seqlens_q is None and cu_seqlens_k is None:
        return dict(q=q, k=k, **named_sink(sink))
    if cu_seqlens_q is None or cu_seqlens_k is None:
        raise ValueError("packed sequences need cu_seqlens_q and cu_seqlens_k: pass both")
    packed = dict(q=serving.with_slot("q", q), k=serving.with_slot("k", k))
    return dict(
        packed, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, **named_sink(sink, is_packed=True)
    )


def _run(
    op: Op, tensors: dict[str, Any], options: Options, queries: Queries | None, max_seqlens: tuple[Any, Any]
) -> Sequence[Tensor]:
    if queries is None:
        validate = _weights_call if op is weight_ops.weights else _statistics_call
        return call(validate, tensors, options, *max_seqlens)
    if "cu_seqlens_q" in tensors:
        raise ValueError("queries goes with no packed sequences: call it for one sequence, as a batch of one")
    problem, positions = with_chosen_queries(_problem(op, options, *max_seqlens, **tensors), queries)
    chosen_op, arguments = _op_call(op, problem)
    return chosen_op(**arguments | positions._asdict())


def _weights_call(*scalars: Any, **tensors: Any) -> OpCall:
    return _op_call(weight_ops.weights, _problem(weight_ops.weights, *scalars, **tensors))


def _statistics_call(*scalars: Any, **tensors: Any) -> OpCall:
    return _op_call(weight_ops.statistics, _problem(weight_ops.statistics, *scalars, **tensors))


def _problem(
    op: Op, options: Options, max_seqlen_q: Any, max_seqlen_k: Any, q: Tensor, k: Tensor, **given: Any
) -> Problem:
    """Validates a call as attention's, with one of k's columns as the values."""
    checks.check_heads("q", q, q)
    checks.check_companion("k", k, q, DTYPES)
    checks.check_rank("k", k, checks.DENSE)
    v = k.detach()[..., :1]
    if "cu_seqlens_q" in given:
        are_sizes = op is weight_ops.weights
        return packed_problem(
            options, max_seqlen_q, max_seqlen_k, bounds_are_sizes=are_sizes, q=q, k=k, v=v, **given
        )
    if max_seqlen_q is not None or max_seqlen_k is not None:
        raise ValueError("max_seqlen_q and max_seqlen_k are for packed sequences: pass cu_seqlens_q too")
    return dense_problem(options, q, k, v, **given)


def _op_call(op: Op, problem: Problem) -> OpCall:
    arguments = arguments_of(problem) | dict.fromkeys(Positions._fields)
    del arguments["v"]
    return taking_mods(op, problem), arguments
