"""Tiled attention with flash-attn's interface, for CUDA and the CPU."""

from attention.flash import flash_attn_func

__all__ = ["flash_attn_func"]
