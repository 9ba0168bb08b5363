"""Tiled attention for CUDA and the CPU, behind the interfaces of flash-attn, PyTorch and transformers."""

from attention.distributed.ring import ring_attention
from attention.flash import flash_attn_func, flash_attn_varlen_func
from attention.flex import flex_attention
from attention.kvcache import flash_attn_with_kvcache
from attention.layer import MultiheadAttention
from attention.merging import merge_attention_states
from attention.sdpa import scaled_dot_product_attention
from attention.stacked import (
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from attention.transformers.forward import register_transformers

__all__ = [
    "MultiheadAttention",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "flex_attention",
    "merge_attention_states",
    "register_transformers",
    "ring_attention",
    "scaled_dot_product_attention",
]
