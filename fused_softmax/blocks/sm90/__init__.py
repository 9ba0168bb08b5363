"""Blocks for warp-specialised sm_90a kernels: warp roles, pipelines, TMA and wgmma."""
