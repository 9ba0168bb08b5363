"""flash-attn 2's functions for training: attention over a dense batch, and over packed sequences."""

from typing import Any

import torch
from torch import Tensor

from attention import ops
from attention.api import checks, serving
from attention.api.arguments import (
    NEVER_DECODE,
    Options,
    Window,
    autocast,
    checked_lengths,
    checked_problem,
    dense_problem,
    named_sink,
    op_for,
    run,
    taking_mods,
)
from attention.api.step import decode_step
from attention.calls import DECODE_MANY_KEYS, Record
from attention.mods.tracing import Mod
from attention.plan.growth import KEY_GROWTH
from attention.problem import Problem, arguments_of, has_backward, key_capacity, longest_possible
from fused_softmax.checks import check_tensor
from fused_softmax.runtime.pytorch.dispatch import call
from fused_softmax.runtime.pytorch.op import OpCall


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    attention_chunk: int = 0,
    learnable_sink: Tensor | None = None,
    attn_mask: Tensor | None = None,
    score_mod: Mod | None = None,
    mask_mod: Mod | None = None,
    return_lse: bool = False,
    return_max_score: bool = False,
) -> Any:
    """Computes `softmax(q @ k.T * softmax_scale) @ v` for each head, without storing the scores.

    The options combine freely. Scores are scaled, then capped, then changed by `score_mod`, then biased, then
    masked. A query that sees no key has output 0, log-sum-exp (LSE) `-inf` and no gradient. Gradients flow
    from `out` and `lse` to q, k, v, `learnable_sink`, `alibi_slopes`, an additive `attn_mask` and the tensors
    that `score_mod` captures. So do forward mode and second derivatives: see docs/derivatives.md.

    Args:
        q: Queries, (batch, queries, heads, dim), in float16, bfloat16 or float32, with any strides. `dim` is
            1 to 576.
        k: Keys, (batch, keys, kv_heads, dim), in q's dtype. `heads` must be a multiple of `kv_heads`, and
            query head `h` reads KV head `h // (heads // kv_heads)`.
        v: Values, (batch, keys, kv_heads, v_dim), in q's dtype. `v_dim` is 1 to 512.
        dropout_p: The probability of dropping an attention weight, to a resolution of 2^-24.
        softmax_scale: The factor on the scores. None means `dim ** -0.5`.
        causal: Hides the keys after each query's diagonal. The diagonal is aligned bottom-right, so the last
            query sees every key.
        window_size: `(left, right)`: how many keys a query sees before and after its diagonal, both
            inclusive. -1 or None is no limit.
        softcap: If positive, a score becomes `softcap * tanh(score / softcap)`.
        alibi_slopes: (heads,) or (batch, heads). Each score loses its head's slope times the key's distance
            from the diagonal. The slopes get no gradient.
        deterministic: Makes a GPU's backward pass bitwise repeatable, as `torch.use_deterministic_algorithms`
            does. It costs up to 16 float32 copies of dQ.
        return_attn_probs: Also returns the LSE and the probabilities, which are (batch, heads, queries,
            keys), normalised, and negative where dropped. As in flash-attn, they are empty unless
            `dropout_p > 0`.
        attention_chunk: If positive, the keys are cut into chunks of this many, from the first key on, and a
            query sees only the chunk that its diagonal is in. That is flash-attn 3's option for Llama 4.
        learnable_sink: An attention sink: the score of one more key, whose value is 0. It is (heads,), or
            for a sink per query has the shape of the LSE.
        attn_mask: Boolean, where True keeps a score, or floating-point, to be added to the scores. It must
            broadcast to (batch, heads, queries, keys), and is never expanded in memory.
        score_mod: A function `(score, b, h, q_idx, kv_idx) -> score`, which is compiled into the kernel. See
            docs/variants.md.
        mask_mod: A function `(b, h, q_idx, kv_idx) -> True to keep`, which is compiled into the kernel.
        return_lse: Also returns the LSE of each query's scores: float32, (batch, heads, queries).
        return_max_score: Also returns each query's max score over the keys that it sees, shaped like the LSE
            and detached. A sink does not count, and with no key it is `-inf`. See docs/weights.md.

    Returns:
        `out`, which is (batch, queries, heads, v_dim) in q's dtype; `(out, lse)` with `return_lse`; or
        `(out, lse, probabilities)` with `return_attn_probs`. `return_max_score` adds a last result to either
        of the first two.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: Shapes or devices disagree, or an option is out of range.

    Example:
        >>> import torch
        >>> from attention import flash_attn_func
        >>> q, k, v = torch.randn(3, 2, 100, 4, 64)
        >>> out, lse = flash_attn_func(q, k, v, causal=True, return_lse=True)
        >>> out.shape, lse.shape
        (torch.Size([2, 100, 4, 64]), torch.Size([2, 4, 100]))
        >>> torch.allclose(out[:, 0], v[:, 0])  # the first query sees only the first key
        True
    """
    has_plain_scores = None is alibi_slopes is learnable_sink is score_mod is mask_mod
    if has_plain_scores and not (return_lse or return_max_score or return_attn_probs):
        numbers = softmax_scale, causal, window_size, attention_chunk, softcap, dropout_p, deterministic
        out = decode_step(_step_op, numbers, q, k, v, attn_mask)
        if out is not None:
            return out
    tensors: Any = {"q": q, "k": k, "v": v, "attn_mask": attn_mask, "alibi_slopes": alibi_slopes}
    if learnable_sink is not None:
        tensors |= named_sink(learnable_sink)
    options = Options(
        softmax_scale,
        causal,
        window_size,
        attention_chunk,
        softcap,
        dropout_p,
        deterministic,
        score_mod,
        mask_mod,
    )
    if return_max_score:
        _check_with_max_score(return_attn_probs)
        out, lse, _, _, max_score = call(_dense_max_score_op, tensors, options)
        return (out, lse, max_score) if return_lse else (out, max_score)
    if return_attn_probs:
        return with_probabilities(dense_problem(options, **tensors))
    results = call(_dense_op, tensors, options, growth=KEY_GROWTH)
    return results[:2] if return_lse else results[0]


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window | None = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    attention_chunk: int = 0,
    learnable_sink: Tensor | None = None,
    attn_mask: Tensor | None = None,
    score_mod: Mod | None = None,
    mask_mod: Mod | None = None,
    return_lse: bool = False,
    return_max_score: bool = False,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    out: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    s_aux: Tensor | None = None,
    scheduler_metadata: None = None,
    fa_version: int | None = None,
) -> Any:
    """Computes `flash_attn_func` for sequences of different lengths, packed end to end.

    Tokens outside every sequence get output 0 and gradient 0. With `block_table`, an 8-bit cache or a
    descale, the call is for inference: it has no gradient and no dropout. See docs/serving.md.

    Args:
        q: Queries, (total_q, heads, dim).
        k: Keys, (total_k, kv_heads, dim). With `block_table` they are (pages, page_size, kv_heads, dim), and
            with `seqused_k` alone (batch, capacity, kv_heads, dim).
        v: Values, shaped like k but for the last dimension, `v_dim`.
        cu_seqlens_q: int32 (batch + 1,). Sequence `i` has the queries from `cu_seqlens_q[i]` up to
            `cu_seqlens_q[i + 1]`.
        cu_seqlens_k: The same for the keys. It may be left out if `seqused_k` is given.
        max_seqlen_q, max_seqlen_k: Upper bounds on a sequence's queries and keys. On a GPU they are only
            scheduling hints, unless they size `attn_mask` or the probabilities.
        dropout_p, softmax_scale, causal, window_size, softcap: As in `flash_attn_func`, for each sequence.
        attention_chunk: As in `flash_attn_func`. Each sequence's chunks start at its own first key.
        alibi_slopes, deterministic, learnable_sink, score_mod, mask_mod: As in `flash_attn_func`.
        return_attn_probs: As in `flash_attn_func`. It goes with neither `out` nor `num_splits`.
        block_table: int32 (batch, pages): the pages of k and v that hold each sequence, in order.
        attn_mask: As in `flash_attn_func`. It must broadcast to (batch, heads, max_seqlen_q, max_seqlen_k).
        return_lse, return_softmax_lse: Either one also returns the log-sum-exp: float32, (heads, total_q).
        return_max_score: As in `flash_attn_func`: (heads, total_q). It is for training, so it goes with no
            `block_table`, 8-bit cache, descale, `out` or `num_splits`.
        seqused_q, seqused_k: int32 (batch,): how many of each sequence's queries, and keys, are used.
        out, num_splits, q_descale, k_descale, v_descale: As in `flash_attn_with_kvcache`.
        s_aux: vLLM's name for `learnable_sink`.
        scheduler_metadata: Must be None. It is a table for flash-attn 3's own kernels.
        fa_version: None, 2, 3 or 4. It chooses among flash-attn's kernels, and changes nothing here.

    Returns:
        `out`, which is (total_q, heads, v_dim); `(out, lse)` with `return_lse`; or
        `(out, lse, probabilities)` with `return_attn_probs`. `return_max_score` adds a last result to either
        of the first two.

    Raises:
        TypeError: An argument has the wrong type or dtype, or is given under both of its names.
        ValueError: Shapes or devices disagree, or an option is out of range. On the CPU, also if a boundary,
            a length or a page is invalid, or a `max_seqlen` is too small. On a GPU, where looking would cost
            a sync, a sequence with an invalid index gets NaN.

    Example:
        >>> import torch
        >>> from attention import flash_attn_func, flash_attn_varlen_func
        >>> q, k, v = torch.randn(3, 100, 4, 64)
        >>> cu_seqlens = torch.tensor([0, 30, 100], dtype=torch.int32)  # sequences of 30 and 70 tokens
        >>> out = flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, 70, 70, causal=True)
        >>> alone = flash_attn_func(q[None, 30:], k[None, 30:], v[None, 30:], causal=True)
        >>> torch.allclose(out[30:], alone[0], atol=1e-5)
        True
    """
    serving.check_hints(scheduler_metadata, fa_version)
    q = serving.with_slot("q", serving.widened(q, out))
    if block_table is None and cu_seqlens_k is not None:
        k, v = serving.with_slot("k", k), serving.with_slot("v", v)
    tensors: dict[str, Any] = {
        "q": q,
        "k": k,
        "v": v,
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_k": cu_seqlens_k,
        "block_table": block_table,
        "seqused_q": seqused_q,
        "seqused_k": seqused_k,
        "attn_mask": attn_mask,
        "alibi_slopes": alibi_slopes,
        "q_descale": q_descale,
        "k_descale": k_descale,
        "v_descale": v_descale,
        **named_sink(serving.one_of("learnable_sink", learnable_sink, "s_aux", s_aux), is_packed=True),
    }
    options = Options(
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=serving.as_window(window_size),
        attention_chunk=attention_chunk,
        softcap=softcap,
        dropout_p=dropout_p,
        deterministic=deterministic,
        score_mod=score_mod,
        mask_mod=mask_mod,
    )
    if return_max_score:
        _check_with_max_score(return_attn_probs, out, num_splits)
        in_one_slot = call(_packed_max_score_op, tensors, options, max_seqlen_q, max_seqlen_k)
        result, lse, _, _, max_score = (x.squeeze(0) for x in in_one_slot)
        return (result, lse, max_score) if return_lse or return_softmax_lse else (result, max_score)
    if return_attn_probs:
        problem = packed_problem(options, max_seqlen_q, max_seqlen_k, bounds_are_sizes=True, **tensors)
        if out is not None or num_splits not in (0, 1):
            raise ValueError("return_attn_probs goes with neither out nor num_splits: use return_softmax_lse")
        result, lse, probabilities = with_probabilities(problem)
        return result.squeeze(0), lse.squeeze(0), probabilities
    scalars = options, max_seqlen_q, max_seqlen_k, num_splits
    results = serving.attend_into(out, _packed_op, tensors, scalars, is_packed=True)
    return results if return_lse or return_softmax_lse else results[0]


def _packed_op(
    options: Options,
    max_seqlen_q: Any,
    max_seqlen_k: Any,
    num_splits: int,
    out: Tensor | None,
    **tensors: Any,
) -> OpCall:
    problem = packed_problem(options, max_seqlen_q, max_seqlen_k, bounds_are_sizes=False, **tensors)
    serving.check_out(out, problem)
    num_splits = serving.check_num_splits(num_splits)
    # A batch like one in training is decoded only if it asks for splits, so that it gets training's bits.
    is_like_training = problem.lengths.seqused_k is None and has_backward(problem)
    return op_for(problem, NEVER_DECODE if is_like_training and num_splits <= 1 else num_splits)


def packed_problem(
    options: Options,
    max_seqlen_q: Any,
    max_seqlen_k: Any,
    *,
    bounds_are_sizes: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    **given: Tensor | None,
) -> Problem:
    """Validates a packed call. With `bounds_are_sizes`, the max lengths also size the probabilities."""
    q, k, v = autocast(q), autocast(k), autocast(v)
    checks.check_heads("q", q, q)
    check_tensor("cu_seqlens_q", given["cu_seqlens_q"])
    lengths = checked_lengths(q, given)
    if lengths.cu_seqlens_k is None and lengths.seqused_k is None:
        raise ValueError("pass cu_seqlens_k or seqused_k, to say how many keys each sequence has")

    checks.check_cache(k, v, q, lengths)

    table = lengths.block_table
    mask = given.get("attn_mask")
    lengths = lengths._replace(
        max_seqlen_q=_max_length("max_seqlen_q", max_seqlen_q, q.shape[1], mask, -2, bounds_are_sizes),
        max_seqlen_k=_max_length(
            "max_seqlen_k", max_seqlen_k, key_capacity(k, table), mask, -1, bounds_are_sizes
        ),
    )
    problem = checked_problem(q, k, v, lengths, options, given)
    if problem.dropout.seed is not None and not has_backward(problem):
        raise ValueError("dropout_p must be 0 with block_table, a cache or a descale, as in inference")
    return problem


def _max_length(name: str, given: Any, total: Any, mask: Tensor | None, axis: int, is_a_size: bool) -> Any:
    """Kernels take max_seqlen as a hint. So any bound serves if it is missing, or is a tracer's tensor."""
    bound = checks.check_max_seqlen(name, given, is_a_size)
    if bound is not None:
        return bound
    if is_a_size and given is not None:
        total = given.item()
    return longest_possible(total, mask, axis)


def _dense_op(options: Options, **tensors: Any) -> OpCall:
    problem = dense_problem(options, **tensors)
    # What is decoded is never split, so that a sequence's bits do not depend on the batch.
    if problem.q.shape[1] == 1:
        return op_for(problem, num_splits=1)
    return op_for(problem, DECODE_MANY_KEYS if has_backward(problem) else 0)


def _step_op(*numbers: Any, **tensors: Tensor) -> OpCall | None:
    options = Options(*numbers)
    return None if options.dropout_p else _dense_op(options, **tensors)  # validating would draw a seed


def _check_with_max_score(return_attn_probs: bool, out: Tensor | None = None, num_splits: int = 0) -> None:
    if return_attn_probs or out is not None or num_splits not in (0, 1):
        raise ValueError(
            "return_max_score goes with no return_attn_probs, out or num_splits: use attention_statistics"
        )


def _dense_max_score_op(options: Options, **tensors: Any) -> OpCall:
    return _max_score_op(dense_problem(options, **tensors))


def _packed_max_score_op(options: Options, max_seqlen_q: Any, max_seqlen_k: Any, **tensors: Any) -> OpCall:
    return _max_score_op(
        packed_problem(options, max_seqlen_q, max_seqlen_k, bounds_are_sizes=False, **tensors)
    )


def _max_score_op(problem: Problem) -> OpCall:
    if not has_backward(problem):
        raise ValueError(
            "return_max_score is for training: pass packed k and v with cu_seqlens_k, in q's dtype and with "
            "no descale"
        )
    return taking_mods(ops.attention_with_max_score, problem), arguments_of(problem)


def with_probabilities(problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output, the LSE, and the probabilities, which are negated where dropout dropped them.

    As in flash-attn, they are empty without dropout: its users ask for them to get the LSE.
    """
    q = problem.q
    results = ops.Results(*run(problem, num_splits=NEVER_DECODE))
    if problem.dropout.seed is None:
        return results.out, results.lse, q.new_empty(0)
    # The backward kernel recomputes each probability anyway, so it records them. Its dout does not matter.
    arguments = ops.backward_arguments(
        arguments_of(problem), results, results.out, record=Record.PROBABILITIES
    )
    with torch.no_grad():
        gradients = ops.Gradients(*taking_mods(ops.attention_backward, problem)(**arguments))
    return results.out, results.lse, gradients.recorded.to(q.dtype)
