"""flash-attn 3's `qv`, with which the scores are `q . k + qv . v`.

Our kernels compute that as one product, of `[qv, q]` with `[v, k]`. So they read v and k in place only if
those are the two parts of one pool. Otherwise this file joins them in a copy.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from attention.api import checks
from attention.api.arguments import Window
from attention.api.kvcache import are_one_pool, check_qv, flash_attn_with_kvcache
from attention.api.serving import as_window
from attention.options import UNBOUNDED
from attention.shim.rotary import apply_rotary, per_token

_DESCALES = ("q_descale", "k_descale", "v_descale")


def joined(q: Tensor, qv: Tensor, k: Tensor, v: Tensor, options: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """Returns the queries and the keys whose product is the scores. `options` has the call's descales."""
    _check(q, qv, k, v, options)
    return torch.cat([qv, q], -1), torch.cat([v, k], -1)


def attend_to_caches(
    q: Tensor,
    qv: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    cu_seqlens_k_new: Tensor | None,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    rotary_seqlens: Tensor | None,
    rotary_interleaved: bool,
    cache_seqlens: Any,
    page_table: Tensor | None,
    **options: Any,
) -> Any:
    """Computes `flash_attn_with_kvcache` with `qv`, for any two caches, and with a rotary embedding too."""
    _check(q, qv, k_cache, v_cache, options)
    cu_seqlens_q = options["cu_seqlens_q"]
    if k is not None or v is not None or rotary_cos is not None or rotary_sin is not None:
        no_queries = q.new_empty(checks.count_sequences(q, cu_seqlens_q), 0, *q.shape[-2:])
        flash_attn_with_kvcache(  # it only appends, and refuses an append that lacks an argument
            no_queries,
            k_cache,
            v_cache,
            k,
            v,
            rotary_cos,
            rotary_sin,
            cache_seqlens,
            options["cache_batch_idx"],
            page_table=page_table,
            cu_seqlens_k_new=cu_seqlens_k_new,
            rotary_seqlens=rotary_seqlens,
            rotary_interleaved=rotary_interleaved,
        )
    if rotary_cos is not None and rotary_sin is not None:
        starts = cache_seqlens if rotary_seqlens is None else rotary_seqlens
        advances = _is_banded(options["window_size"], options["causal"], options["attention_chunk"])
        q = _rotated(q, rotary_cos, rotary_sin, starts, cu_seqlens_q, rotary_interleaved, advances)
    if k is not None:
        cache_seqlens = cache_seqlens + (k.shape[1] if cu_seqlens_k_new is None else cu_seqlens_k_new.diff())
    if not are_one_pool(k_cache, v_cache):
        k_cache, v_cache, page_table = _copied_to_a_pool(k_cache, v_cache, page_table)
    return flash_attn_with_kvcache(
        q, k_cache, v_cache, qv=qv, cache_seqlens=cache_seqlens, page_table=page_table, **options
    )


def _check(q: Tensor, qv: Tensor, k: Tensor, v: Tensor, options: Mapping[str, Any]) -> None:
    check_qv(q, qv, k, v)
    if any(options[name] is not None for name in _DESCALES):
        raise ValueError("qv goes with no descale, as in flash-attn 3: scale q, qv, k and v before the call")
    if k.shape[:-1] != v.shape[:-1] or k.shape[-1] != q.shape[-1]:
        raise ValueError(
            f"k must have q's head dimension, and v k's other dimensions: k is {tuple(k.shape)} and "
            f"v {tuple(v.shape)}"
        )


def _is_banded(window_size: Window, causal: bool, attention_chunk: int) -> bool:
    sides = checks.check_window(as_window(window_size), causal)
    return sides != (UNBOUNDED, UNBOUNDED) or attention_chunk > 0


def _rotated(
    q: Tensor,
    cos: Tensor,
    sin: Tensor,
    starts: int | Tensor,
    cu_seqlens_q: Tensor | None,
    interleaved: bool,
    advances: bool,
) -> Tensor:
    """Rotates q as an append does. Unless the position `advances`, all of a sequence's queries share one."""
    if advances:
        return apply_rotary(q, cos, sin, starts, cu_seqlens_q, interleaved=interleaved)
    if cu_seqlens_q is None:
        as_one_token = q.flatten(1, 2)[:, None]
    else:
        as_one_token = q[:, None]
        if isinstance(starts, Tensor):
            starts = per_token(starts, cu_seqlens_q, len(q))
    return apply_rotary(as_one_token, cos, sin, starts, interleaved=interleaved).reshape(q.shape)


def _copied_to_a_pool(
    k_cache: Tensor, v_cache: Tensor, page_table: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the caches as the parts of a new pool, and its page table. It copies as few pages as it can."""
    pages = len(k_cache)
    if page_table is not None and page_table.numel() < pages:
        used = page_table.flatten().clamp(0, pages - 1)
        k_cache, v_cache = k_cache[used], v_cache[used]
        places = torch.arange(len(used), dtype=page_table.dtype, device=page_table.device)
        is_page = (page_table >= 0) & (page_table < pages)  # any other entry must stay a bad one
        page_table = torch.where(is_page, places.view(page_table.shape), -1)
    pool = torch.cat([v_cache, k_cache], -1)
    value_dim = v_cache.shape[-1]
    return pool[..., value_dim:], pool[..., :value_dim], page_table
