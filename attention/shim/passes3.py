"""flash-attn 3's private forward and backward passes, which Megatron and ring attention call themselves."""

from typing import Any

from torch import Tensor

from attention.api.arguments import Options, dense_problem
from attention.shim import version3
from attention.shim.backward import Packing, backward_into

__all__ = ["_flash_attn_backward", "_flash_attn_forward"]


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Calls the public function that takes the given tensors, and returns `(out, lse, empty, empty)`."""
    options: dict[str, Any] = dict(
        qv=qv,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=(window_size_left, window_size_right),
        attention_chunk=attention_chunk,
        softcap=softcap,
        num_splits=num_splits,
    )
    cache: dict[str, Any] = dict(
        k=k_new,
        v=v_new,
        cu_seqlens_k_new=cu_seqlens_k_new,
        page_table=page_table,
        cache_batch_idx=kv_batch_idx,
        cache_leftpad=leftpad_k,
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
    )
    if any(tensor is not None for tensor in cache.values()):
        if cu_seqlens_k is not None or seqused_q is not None:
            raise ValueError("a KV cache goes with neither cu_seqlens_k nor seqused_q: pass seqused_k alone")
        out, lse, *_ = version3.flash_attn_with_kvcache(
            q,
            k,
            v,
            cache_seqlens=seqused_k,
            cu_seqlens_q=cu_seqlens_q,
            max_seqlen_q=max_seqlen_q,
            rotary_seqlens=seqlens_rotary,
            rotary_interleaved=rotary_interleaved,
            return_softmax_lse=True,
            **cache,
            **options,
        )
    elif any(tensor is not None for tensor in (cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)):
        lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q, seqused_k
        out, lse = version3.flash_attn_varlen_func(q, k, v, *lengths, **options, return_attn_probs=True)
    else:
        out, lse = version3.flash_attn_func(q, k, v, **options, return_attn_probs=True)
    return version3.with_workspace(version3.written_to(out_, out), lse)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,  # flash-attn's spelling of seqused_q, which its callers use
    sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
) -> Tensor:
    """Writes the gradients into dq, dk and dv, and returns `rowsum(dout * out)`."""
    window = window_size_left, window_size_right
    options = Options(softmax_scale, is_causal, window, softcap=softcap, deterministic=deterministic)
    if cu_seqlens_q is not None and cu_seqlens_k is not None:
        packing = Packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, sequed_q, sequed_k)
        problem = packing.problem(options, q, k, v)
    elif all(tensor is None for tensor in (cu_seqlens_q, cu_seqlens_k, sequed_q, sequed_k)):
        problem = dense_problem(options, q, k, v)
    else:
        raise ValueError("lengths need both cu_seqlens_q and cu_seqlens_k here: pack q, k and v")
    return backward_into((dq, dk, dv), problem, dout, out, softmax_lse)
