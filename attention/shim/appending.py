"""`flash_attn_with_kvcache` in two steps, for flash-attn 3's calls that ours cannot take in one.

The first step appends to the caches and rotates q. The second only attends.
"""

from typing import Any

from torch import Tensor

from attention.api import checks
from attention.api.arguments import Window
from attention.api.kvcache import flash_attn_with_kvcache
from attention.api.serving import as_window, widened
from attention.options import UNBOUNDED
from attention.shim.rotary import apply_rotary, per_token


def attend_with_8_bit_rotation(q: Tensor, k: Tensor, v: Tensor, **arguments: Any) -> Any:
    """Computes `flash_attn_with_kvcache` with a rotary embedding, for new tokens of the caches' 8-bit dtype.

    They are already divided by the descales, so they are appended without those. The keys round again.
    """
    q = widened(q, None)
    return flash_attn_with_kvcache(**after_appending(q, k=k.to(q.dtype), v=v.to(q.dtype), **arguments))


def after_appending(
    q: Tensor,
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
    **options: Any,
) -> dict[str, Any]:
    """Takes the first step, with no descale, and returns the arguments of the second."""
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
            page_table=options["page_table"],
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
    return dict(q=q, k_cache=k_cache, v_cache=v_cache, cache_seqlens=cache_seqlens, **options)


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
