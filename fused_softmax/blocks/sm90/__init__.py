"""Blocks for warp-specialised kernels on sm_90a: warp roles, TMA pipelines, wgmma and a tile scheduler.

docs/blocks.md is a tutorial. A class's docstring lists its public members, and the others are internal.
"""

from fused_softmax.blocks.sm90.fragments import Accumulator, HalfFragment
from fused_softmax.blocks.sm90.pipelines import TilePipeline
from fused_softmax.blocks.sm90.roles import PingPong, WarpRoles
from fused_softmax.blocks.sm90.scheduler import TileScheduler
from fused_softmax.blocks.sm90.swizzle import SwizzledTile
from fused_softmax.blocks.sm90.wgmma import start_gemm, wait_gemm

__all__ = [
    "Accumulator",
    "HalfFragment",
    "PingPong",
    "SwizzledTile",
    "TilePipeline",
    "TileScheduler",
    "WarpRoles",
    "start_gemm",
    "wait_gemm",
]
