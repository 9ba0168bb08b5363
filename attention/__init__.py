"""Tiled attention with flash-attn's interface, for CUDA and the CPU."""

from attention.flash import flash_attn_func, flash_attn_varlen_func
from attention.kvcache import flash_attn_with_kvcache
from attention.merging import merge_attention_states
from attention.stacked import (
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "merge_attention_states",
]
