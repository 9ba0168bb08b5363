"""A warp-specialised attention forward for Hopper, from the public blocks: TMA, wgmma and ping-pong.

Tensors are (batch, heads, length, dim) in 16 bits, where dim is a multiple of 32 up to 128.
It runs on an H100 or H200, and otherwise in the emulator.
"""

import contextlib
import functools
from typing import Any

import tilelang.language as T
import torch
from torch import Tensor

import fused_softmax
from fused_softmax.blocks import Band, Bounds, OnlineSoftmax, Span, Tile, kernel, rolled, settled
from fused_softmax.blocks.sm90 import (
    Accumulator,
    HalfFragment,
    PingPong,
    TilePipeline,
    WarpRoles,
    start_gemm,
    wait_gemm,
)

TILE = 128  # queries and keys; each of two consumer warpgroups has 64 queries
batch, heads, queries, keys = T.dynamic("batch, heads, queries, keys")


@functools.cache
def forward_kernel(dim: int, dtype: str, causal: bool) -> Any:
    Queries: Any = T.Tensor((batch, heads, queries, dim), dtype)
    Keys: Any = T.Tensor((batch, heads, keys, dim), dtype)
    mask = Bounds(cols=keys) & Band(right=0 if causal else None, offset=keys - queries)

    @T.macro
    def produce(pipeline: TilePipeline, tensor: Any, first: Any, steps: Any) -> None:
        for step in rolled(steps):
            pipeline.load(step, Tile(tensor, (*first[:2], first[2] + step * TILE, 0)))

    @T.macro
    def consume(roles: WarpRoles, pipelines: Any, out: Tile, top: Any, steps: Any) -> None:
        q, k, v = pipelines
        s, o = Accumulator(roles, TILE, TILE), Accumulator(roles, TILE, dim)
        softmax = OnlineSoftmax(s, dim**-0.5)
        o.zero()
        q.wait(0)
        with PingPong(roles) as ping_pong:
            for step in rolled(steps):
                left = step * TILE
                with ping_pong.turn():  # the other warpgroup's softmax runs under this product
                    start_gemm(s, q[0], k.arrived(step), transpose_b=True, clear=True)
                wait_gemm(s)
                k.release(step)
                if not mask.keeps_all(Span(top, top + TILE), Span(left, left + TILE)):
                    s.scale_and_mask(mask=mask, origin=(top, left))
                softmax.update(s)
                softmax.rescale(o)
                start_gemm(o, HalfFragment(s, dtype), v.arrived(step))
                wait_gemm(o)
                v.release(step)
        o.scale_rows(softmax.finish().normaliser)
        HalfFragment(o, dtype).store(out)

    @kernel
    def forward(q: Queries, k: Keys, v: Keys, out: Queries) -> None:
        with T.Kernel(T.ceildiv(queries, TILE), heads, batch, threads=3 * 128) as (block, h, b):
            roles, top = WarpRoles(consumers=2), block * TILE
            pipelines = [TilePipeline(roles, TILE, dim, dtype, stages=count) for count in (1, 2, 2)]
            steps = settled(mask.narrow(Span(top, top + TILE), Span(0, keys)).tiles(TILE).stop)
            roles.run(
                lambda: consume(roles, pipelines, Tile(out, (b, h, top, 0)), top, steps),
                lambda: produce(pipelines[0], q, (b, h, top), 1),
                lambda: produce(pipelines[1], k, (b, h, 0), steps),
                lambda: produce(pipelines[2], v, (b, h, 0), steps),
            )

    return forward


def hopper_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    forward = forward_kernel(q.shape[-1], str(q.dtype).removeprefix("torch."), causal)
    out = q.new_empty(q.shape)
    fused_softmax.launch(forward, q.contiguous(), k.contiguous(), v.contiguous(), out)
    return out


def main() -> None:
    on_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    q, k, v = torch.randn(3, 1, 2, 300, 64, device="cuda" if on_hopper else "cpu").half()
    with contextlib.nullcontext() if on_hopper else fused_softmax.emulate("sm_90a"):
        out = hopper_attention(q, k, v, causal=True)
    exact = torch.nn.functional.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), is_causal=True
    )
    torch.testing.assert_close(out, exact.half(), rtol=2e-3, atol=2e-3)
    print(f"It matches PyTorch, {'on the GPU' if on_hopper else 'in the emulator'}.")


if __name__ == "__main__":
    main()
