"""Tiled attention for CUDA and the CPU, behind the interfaces of flash-attn, PyTorch and transformers."""

from attention.api.distributed.ring import ring_attention
from attention.api.flash import flash_attn_func, flash_attn_varlen_func
from attention.api.flex import flex_attention
from attention.api.kvcache import flash_attn_with_kvcache
from attention.api.merge import merge_attention_states
from attention.api.model_loss.handle import patch_loss
from attention.api.patch.handle import patch_pytorch
from attention.api.sdpa import scaled_dot_product_attention
from attention.api.select import select_keys
from attention.api.sparse import sparse_attention
from attention.api.stacked import (
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from attention.api.transformers.registration import register_transformers
from attention.api.weights import AttentionStatistics, attention_statistics, attention_weights
from attention.layer import MultiheadAttention
from attention.shim.handle import patch_flash_attn
from fused_softmax import __version__ as __version__

__all__ = [
    "AttentionStatistics",
    "MultiheadAttention",
    "attention_statistics",
    "attention_weights",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "flex_attention",
    "merge_attention_states",
    "patch_flash_attn",
    "patch_loss",
    "patch_pytorch",
    "register_transformers",
    "ring_attention",
    "scaled_dot_product_attention",
    "select_keys",
    "sparse_attention",
]
