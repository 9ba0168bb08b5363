"""flash-attn's function for serving: it appends to a KV cache, and attends to it."""

from typing import Any

import torch
from torch import Tensor

from attention import ops
from attention.api import checks, serving
from attention.api.arguments import (
    Options,
    Window,
    autocast,
    checked_lengths,
    checked_problem,
    named_sink,
    taking_mods,
)
from attention.api.step import decode_step
from attention.descriptors import Dimension
from attention.mods.tracing import Mod
from attention.options import COS, ROTARY_SEQLENS, SIN, Lengths
from attention.problem import FLOAT8, arguments_of, batch_size, key_capacity
from fused_softmax.checks import as_flag, check_tensor
from fused_softmax.runtime.pytorch.op import OpCall


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window | None = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    attention_chunk: int = 0,
    learnable_sink: Tensor | None = None,
    attn_mask: Tensor | None = None,
    return_lse: bool = False,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    page_table: Tensor | None = None,
    out: Tensor | None = None,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    score_mod: Mod | None = None,
    mask_mod: Mod | None = None,
    sinks: Tensor | None = None,
    scheduler_metadata: None = None,
    ver: int | None = None,
) -> Any:
    """Appends k and v to a KV cache, in place, and computes attention over the cache.

    It has flash-attn 2's arguments and flash-attn 3's keywords, and no gradient. Unused parts of the cache
    may hold anything, NaN included. docs/serving.md covers shared pages, 8-bit caches and latent attention.

    Args:
        q: Queries, (batch, queries, heads, dim). With `cu_seqlens_q` they are (total, heads, dim).
        k_cache: (slots, capacity, kv_heads, dim), or (pages, page_size, kv_heads, dim) with `block_table`.
            It has q's dtype, `torch.float8_e4m3fn` or `torch.float8_e5m2`.
        v_cache: Shaped like `k_cache` but for the last dimension, `v_dim`. The two caches may be strided
            views of one pool.
        k, v: The new tokens, (batch, new, kv_heads, dim or v_dim), which are written after each sequence's
            `cache_seqlens` tokens. With `cu_seqlens_k_new` they are (total_new, kv_heads, dim or v_dim).
        rotary_cos, rotary_sin: (positions, pairs). They rotate the first `2 * pairs` elements of q and of the
            new k, from position `cache_seqlens` on. Without `causal` or a window, every query is rotated to
            position `cache_seqlens`.
        cache_seqlens: The tokens in the cache before this call: an integer, or int32 (batch,). None means
            that the cache is full. The call does not update it.
        cache_batch_idx: int32 (batch,): each sequence's row of the cache, or of `block_table`.
        cache_leftpad: int32 (batch,): how many tokens to skip at the start of each sequence. `cache_seqlens`
            includes them.
        block_table, page_table: Two names for int32 (batch, pages): the pages that hold each sequence, in
            order. Pages may have any size.
        softmax_scale, causal, window_size, attention_chunk, softcap, alibi_slopes: As in `flash_attn_func`.
        learnable_sink, score_mod, mask_mod: As in `flash_attn_func`.
        rotary_interleaved: If True, the rotation pairs neighbouring elements. Otherwise it pairs element `i`
            with element `i + pairs`.
        num_splits: The number of KV splits, up to 256. With 0 it is chosen from the batch and the machine.
            Fix it to make the last bits independent of that choice.
        return_softmax_lse, return_lse: Either one also returns the log-sum-exp: float32, (batch, heads,
            queries), or (heads, total) with `cu_seqlens_q`.
        attn_mask: As in `flash_attn_func`, with a column for each position of the cache, left padding
            included.
        cu_seqlens_q: int32 (batch + 1,): the boundaries of packed queries.
        cu_seqlens_k_new: int32 (batch + 1,): the boundaries of packed new tokens.
        max_seqlen_q: With `cu_seqlens_q`, an upper bound on a sequence's queries.
        rotary_seqlens: int32 (batch,): the position from which to rotate, in place of `cache_seqlens`.
        out: A tensor that receives the result, and is returned.
        qv: Shaped like q but for the last dimension, `v_dim`. The scores become `q . k + qv . v`, as in
            flash-attn 3. `v_cache` and `k_cache` must be `pool[..., :v_dim]` and `pool[..., v_dim:]`.
        q_descale, k_descale, v_descale: float32 factors on q and on the stored keys and values, which
            broadcast to (batch, kv_heads).
        sinks: SGLang's name for `learnable_sink`.
        scheduler_metadata: Must be None. It is a table for flash-attn 3's own kernels.
        ver: None, 2, 3 or 4. It chooses among flash-attn's kernels, and changes nothing here.

    Returns:
        `out`, shaped like q but for the last dimension, `v_dim`; or `(out, lse)` with `return_lse`.

    Raises:
        TypeError: An argument has the wrong type or dtype, or is given under both of its names.
        ValueError: Shapes or devices disagree, an option is out of range, or an append's two caches overlap.
            On the CPU, also if a length, a slot or a page is invalid, or an append would pass the capacity or
            overwrite a token; nothing is written then. On a GPU, where looking would cost a sync, a sequence
            with an invalid index gets NaN.

    Example:
        >>> import torch
        >>> from attention import flash_attn_with_kvcache
        >>> k_cache, v_cache = torch.zeros(2, 1, 128, 4, 64)
        >>> q, k, v = torch.randn(3, 1, 1, 4, 64)  # one new token, after 10 cached ones
        >>> flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=10).shape
        torch.Size([1, 1, 4, 64])
        >>> torch.equal(k_cache[:, 10:11], k)
        True
    """
    serving.check_hints(scheduler_metadata, ver)
    window_size = serving.as_window(window_size)
    needs_lse = return_softmax_lse or return_lse
    if (
        not needs_lse
        and None is k is v is rotary_cos is rotary_sin is rotary_seqlens is out is qv
        and None is cache_batch_idx is cache_leftpad is block_table is page_table is cu_seqlens_q
        and None is alibi_slopes is learnable_sink is sinks is score_mod is mask_mod
        and None is q_descale is k_descale is v_descale
        and type(num_splits) is int
    ):
        numbers = num_splits, softmax_scale, causal, window_size, attention_chunk, softcap
        result = decode_step(_step_op, numbers, q, k_cache, v_cache, attn_mask, cache_seqlens)
        if result is not None:
            return result
    q = serving.widened(q, out)
    is_packed = cu_seqlens_q is not None
    if qv is not None:
        if rotary_cos is not None or any(x is not None for x in (q_descale, k_descale, v_descale)):
            raise ValueError("qv goes with neither rotary_cos nor a descale: join it to q, and the caches")
        q, k_cache, k, v = _latent(q, qv, k_cache, v_cache, k, v)
    if is_packed:
        q = serving.with_slot("q", q)
    if k is None or v is None:
        cu_seqlens_k_new = None  # SGLang passes it even when it appends nothing
    elif cu_seqlens_k_new is not None:
        k, v = serving.with_slot("k", k), serving.with_slot("v", v)
    block_table = serving.one_of("block_table", block_table, "page_table", page_table)
    excess_length = None  # a length that fits stays out of the plan's key
    if cache_seqlens is not None and not isinstance(cache_seqlens, Tensor):
        check_tensor("q", q)
        length = checks.check_count("cache_seqlens", cache_seqlens)
        cache_seqlens = q.new_full((checks.count_sequences(q, cu_seqlens_q),), length, dtype=torch.int32)
        if not _has_room(k_cache, block_table, length, k if cu_seqlens_k_new is None else None):
            excess_length = length
    tensors = {
        "q": q,
        "k": k_cache,
        "v": v_cache,
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_k_new": cu_seqlens_k_new,
        "cache_seqlens": cache_seqlens,
        "cache_batch_idx": cache_batch_idx,
        "cache_leftpad": cache_leftpad,
        "block_table": block_table,
        "attn_mask": attn_mask,
        "alibi_slopes": alibi_slopes,
        "q_descale": q_descale,
        "k_descale": k_descale,
        "v_descale": v_descale,
        "new_k": k,
        "new_v": v,
        "cos": rotary_cos,
        "sin": rotary_sin,
        "rotary_seqlens": rotary_seqlens,
    }
    if learnable_sink is not None or sinks is not None:
        tensors |= named_sink(
            serving.one_of("learnable_sink", learnable_sink, "sinks", sinks), is_packed=is_packed
        )
    options = Options(
        softmax_scale, causal, window_size, attention_chunk, softcap, score_mod=score_mod, mask_mod=mask_mod
    )
    scalars = options, excess_length, max_seqlen_q, rotary_interleaved, num_splits
    results = serving.attend_into(out, _cached_op, tensors, scalars, is_packed=is_packed)
    return results if needs_lse else results[0]


def _has_room(k_cache: Any, block_table: Any, length: int, new_k: Any) -> bool:
    """Whether a cache holds `length` tokens and the new ones. No tensor has been validated yet."""
    try:
        return length + (0 if new_k is None else new_k.shape[1]) <= key_capacity(k_cache, block_table)
    except (AttributeError, IndexError, RuntimeError):  # validation will say what is wrong
        return False


def _latent(
    q: Tensor, qv: Tensor, k_cache: Tensor, v_cache: Tensor, k: Any, v: Any
) -> tuple[Tensor, Tensor, Any, Any]:
    """Returns q, the cache, k and v for q . k + qv . v as one product, whose keys start with the values."""
    check_qv(q, qv, k_cache, v_cache)
    if not are_one_pool(k_cache, v_cache):
        raise ValueError(
            "with qv, v_cache and k_cache must be pool[..., :dim] and pool[..., dim:] of one tensor"
        )
    pool = v_cache.as_strided((*v_cache.shape[:-1], v_cache.shape[-1] + k_cache.shape[-1]), v_cache.stride())
    if k is not None and v is not None:
        k = torch.cat([v, k], -1)
        v = k[..., : v.shape[-1]]  # the append then knows that they agree, without comparing them
    return torch.cat([qv, q], -1), pool, k, v


def check_qv(q: Tensor, qv: Tensor, k_cache: Tensor, v_cache: Tensor) -> None:
    for name, x in dict(q=q, qv=qv, k_cache=k_cache, v_cache=v_cache).items():
        check_tensor(name, x)
    if (qv.dtype, qv.device, qv.shape) != (q.dtype, q.device, (*q.shape[:-1], *v_cache.shape[-1:])):
        raise ValueError(
            f"qv must be like q, with the values' head dimension, but is {qv.dtype} {tuple(qv.shape)}"
        )


def are_one_pool(k: Tensor, v: Tensor) -> bool:
    """Whether each row of k directly follows the same row of v in memory."""
    if k.dtype != v.dtype or k.shape[:-1] != v.shape[:-1] or k.stride() != v.stride():
        return False
    if k.untyped_storage().data_ptr() != v.untyped_storage().data_ptr():
        return False
    return k.storage_offset() == v.storage_offset() + v.shape[-1] * v.stride(-1)


def _step_op(num_splits: int, *numbers: Any, **tensors: Any) -> OpCall:
    return _cached_op(Options(*numbers), None, None, True, num_splits, **tensors)


def _cached_op(
    options: Options,
    length: int | None,
    max_seqlen_q: Any,
    interleaved: bool,
    num_splits: int,
    *,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    new_k: Tensor | None = None,
    new_v: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    rotary_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    **given: Tensor | None,
) -> OpCall:
    """Validates the call. k and v are the caches, and `length` an integer cache_seqlens that may not fit."""
    checks.check_heads("k_cache", k, k, takes_float8=True)
    q = autocast(q, None if k.dtype in FLOAT8 else k.dtype)
    checks.check_heads("q", q, q)
    checks.check_keys(("k_cache", "v_cache"), k, v, q, takes_float8=True)
    lengths = checked_lengths(q, given)

    appended = 0  # to each sequence, if the shapes say
    if new_k is not None or new_v is not None:
        if new_k is None or new_v is None or lengths.cache_seqlens is None:
            raise ValueError("to append, pass all of k, v and cache_seqlens")
        is_one_tensor = new_v is new_k  # which a GPU may append to one cache for both
        new_k = autocast(new_k, q.dtype)
        new_v = new_k if is_one_tensor else autocast(new_v, q.dtype)
        _check_new_tokens(new_k, new_v, q, v)
        if lengths.cu_seqlens_k_new is None:
            checks.check_batch("k", new_k.shape[0], batch_size(q, lengths))
            appended = new_k.shape[1]
    _check_room(q, k, lengths, length, appended)

    lengths = lengths._replace(
        max_seqlen_q=_max_queries(max_seqlen_q, q, lengths, given.get("attn_mask")),
        max_seqlen_k=key_capacity(k, lengths.block_table),
    )
    problem = checked_problem(q, k, v, lengths, options, given)
    serving.check_out(out, problem)
    arguments = arguments_of(problem)
    arguments["num_splits"] = serving.check_num_splits(num_splits)
    _check_rotary(cos, sin, q, new_k)
    if rotary_seqlens is not None:
        if cos is None:
            raise ValueError("rotary_seqlens has nothing to rotate: pass rotary_cos and rotary_sin, or None")
        checks.check_optional(ROTARY_SEQLENS, rotary_seqlens, q, {Dimension.BATCH: batch_size(q, lengths)})
    if new_k is None:
        return taking_mods(ops.inference, problem), arguments
    interleaved = as_flag("rotary_interleaved", interleaved)
    arguments.update(new_k=new_k, new_v=new_v, cos=cos, sin=sin, interleaved=interleaved)
    arguments["rotary_seqlens"] = rotary_seqlens
    return taking_mods(ops.inference_with_append, problem), arguments


def _max_queries(max_seqlen_q: Any, q: Tensor, lengths: Lengths, attn_mask: Tensor | None) -> int:
    if max_seqlen_q is None or lengths.cu_seqlens_q is None:
        return q.shape[1]
    if isinstance(max_seqlen_q, Tensor) and torch.jit.is_tracing() and attn_mask is None:
        return q.shape[1]  # it is only a hint, and the trace would keep it
    return checks.check_count("max_seqlen_q", max_seqlen_q)


def _check_room(q: Tensor, k: Tensor, lengths: Lengths, length: int | None, appended: int) -> None:
    """Checks that the cache has a slot for each sequence, and room for its tokens if `length` is known."""
    table = lengths.block_table
    if table is None:
        name, slots = "k_cache", k.shape[0]
    else:
        checks.check_capacity(table, k)
        name, slots = "block_table", table.shape[0]
    batch = batch_size(q, lengths)
    needed_slots = batch if lengths.cache_batch_idx is None else min(batch, 1)
    if slots < needed_slots:
        raise ValueError(f"{name} holds {slots} sequences, but q has {batch}: enlarge it")
    capacity = key_capacity(k, table)
    if length is not None and length + appended > capacity:
        raise ValueError(f"cache_seqlens is {length} and {appended} are appended: the cache holds {capacity}")


def _check_new_tokens(k: Tensor, v: Tensor, q: Tensor, v_cache: Tensor) -> None:
    checks.check_keys(("k", "v"), k, v, q, takes_float8=True)
    if k.dtype not in (q.dtype, v_cache.dtype):
        raise TypeError(
            f"k is {k.dtype}: convert k and v to q's {q.dtype}, or to the cache's {v_cache.dtype}"
        )
    if v.shape[2:] != v_cache.shape[2:]:
        raise ValueError(
            f"v must have the cache's (heads, dim) {tuple(v_cache.shape[2:])}, not {tuple(v.shape[2:])}"
        )


def _check_rotary(cos: Tensor | None, sin: Tensor | None, q: Tensor, k: Tensor | None) -> None:
    if cos is None and sin is None:
        return
    if cos is None or sin is None or k is None:
        raise ValueError("to rotate, pass all of rotary_cos, rotary_sin, and the new k and v")
    if k.dtype in FLOAT8:
        raise TypeError(f"k is {k.dtype}, and rotating would round it again: pass k and v as {q.dtype}")
    checks.check_optional(COS, cos, q, {})
    checks.check_optional(SIN, sin, q, {})
    if cos.numel() == 0 or 2 * cos.shape[1] > q.shape[3]:
        raise ValueError(f"rotary_cos must be (positions, 1 to {q.shape[3] // 2}), not {tuple(cos.shape)}")
    if sin.shape != cos.shape:
        raise ValueError(
            f"rotary_sin must have rotary_cos's shape {tuple(cos.shape)}, not {tuple(sin.shape)}"
        )
