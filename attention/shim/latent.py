"""flash-attn 3's `qv`, with which the scores are `q . k + qv . v`.

Our kernels compute that as one product, of `[qv, q]` with `[v, k]`. So they read v and k in place only if
those are the two parts of one pool. Otherwise this file joins them in a copy.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from attention.api.kvcache import are_one_pool, check_qv, flash_attn_with_kvcache
from attention.shim.appending import after_appending

_DESCALES = ("q_descale", "k_descale", "v_descale")


def joined(q: Tensor, qv: Tensor, k: Tensor, v: Tensor, options: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """Returns the queries and the keys whose product is the scores. `options` has the call's descales."""
    _check(q, qv, k, v, options)
    return torch.cat([qv, q], -1), torch.cat([v, k], -1)


def attend_to_caches(q: Tensor, qv: Tensor, k_cache: Tensor, v_cache: Tensor, **arguments: Any) -> Any:
    """Computes `flash_attn_with_kvcache` with `qv`, for any two caches, and with a rotary embedding too."""
    _check(q, qv, k_cache, v_cache, arguments)
    remaining = after_appending(q, k_cache, v_cache, **arguments)
    if not are_one_pool(k_cache, v_cache):
        k_cache, v_cache, page_table = _copied_to_a_pool(k_cache, v_cache, remaining["page_table"])
        remaining.update(k_cache=k_cache, v_cache=v_cache, page_table=page_table)
    return flash_attn_with_kvcache(qv=qv, **remaining)


def _check(q: Tensor, qv: Tensor, k: Tensor, v: Tensor, options: Mapping[str, Any]) -> None:
    check_qv(q, qv, k, v)
    if any(options[name] is not None for name in _DESCALES):
        raise ValueError("qv goes with no descale, as in flash-attn 3: scale q, qv, k and v before the call")
    if k.shape[:-1] != v.shape[:-1] or k.shape[-1] != q.shape[-1]:
        raise ValueError(
            f"k must have q's head dimension, and v k's other dimensions: k is {tuple(k.shape)} and "
            f"v {tuple(v.shape)}"
        )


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
