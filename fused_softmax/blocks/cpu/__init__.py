"""Tiles and matrix products for CPU programs, over the SIMD primitives in include/."""
