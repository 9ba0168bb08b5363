"""A persistent attention forward for Hopper, from the public blocks: TMA, wgmma and ping-pong.

Tensors are (batch, heads, length, dim) in 16 bits, where dim is a multiple of 32 up to 128.
It runs on an H100 or H200, and otherwise in the emulator.
"""

import functools
from typing import Any

import tilelang.language as T
import torch
from torch import Tensor

import fused_softmax
from fused_softmax.blocks import Band, Bounds, ConditionalSoftmax, Span, Tile, kernel, rolled, settled
from fused_softmax.blocks.sm90 import (
    Accumulator,
    HalfFragment,
    PingPong,
    TilePipeline,
    TileScheduler,
    WarpRoles,
    start_gemm,
    wait_gemm,
)

TILE = 128  # queries and keys; each of two consumer warpgroups has 64 queries
EMULATED_BLOCKS = 2  # few, so that each takes several tiles
batch, heads, queries, keys = T.dynamic("batch, heads, queries, keys")


@functools.cache
def forward_kernel(dim: int, dtype: str, causal: bool) -> Any:
    Queries: Any = T.Tensor((batch, heads, queries, dim), dtype)
    Keys: Any = T.Tensor((batch, heads, keys, dim), dtype)
    Counter: Any = T.Tensor((1,), "int32")
    mask = Bounds(cols=keys) & Band(right=0 if causal else None, offset=keys - queries)

    def steps_of(top: Any) -> Any:
        return settled(mask.narrow(Span(top, top + TILE), Span(0, keys)).tiles(TILE).stop)

    @T.macro
    def load_queries(scheduler: TileScheduler, pipeline: TilePipeline, q: Any) -> None:
        task = T.alloc_var("int32", init=0)  # a pipeline's steps go on from one task to the next
        with scheduler.each_task() as (block, h, b):
            pipeline.load(task, Tile(q, (b, h, block * TILE, 0)))
            task += 1

    @T.macro
    def load_keys(scheduler: TileScheduler, pipeline: TilePipeline, tensor: Any) -> None:
        n = T.alloc_var("int32", init=0)
        with scheduler.each_task(holds_task=True) as (block, h, b):
            for step in rolled(steps_of(block * TILE)):
                pipeline.load(n, Tile(tensor, (b, h, step * TILE, 0)))
                n += 1

    @T.macro
    def consume(roles: WarpRoles, scheduler: TileScheduler, pipelines: Any, out: Any) -> None:
        q, k, v = pipelines
        task = T.alloc_var("int32", init=0)
        n = T.alloc_var("int32", init=0)
        with PingPong(roles) as ping_pong, scheduler.each_task() as (block, h, b):
            top = block * TILE
            s, o = Accumulator(roles, TILE, TILE), Accumulator(roles, TILE, dim)
            softmax = ConditionalSoftmax(s, dim**-0.5)
            o.zero()
            q.wait(task)
            for step in rolled(steps_of(top)):
                left = step * TILE
                with ping_pong.turn():  # the other warpgroup's softmax runs under this product
                    start_gemm(s, q[task], k.arrived(n), transpose_b=True, clear=True)
                wait_gemm(s)
                k.release(n)
                if not mask.keeps_all(Span(top, top + TILE), Span(left, left + TILE)):
                    s.scale_and_mask(mask=mask, origin=(top, left))
                softmax.update(s)
                softmax.rescale(o)
                start_gemm(o, HalfFragment(s, dtype), v.arrived(n))
                wait_gemm(o)
                v.release(n)
                n += 1
            q.release(task)  # the next tile's queries load under this one's epilogue
            task += 1
            o.scale_rows(softmax.finish().normaliser)
            HalfFragment(o, dtype).store(Tile(out, (b, h, top, 0)))

    @kernel
    def forward(q: Queries, k: Keys, v: Keys, out: Queries, counter: Counter, blocks: T.int32) -> None:
        with T.Kernel(blocks, threads=3 * 128):
            roles = WarpRoles(consumers=2)
            scheduler = TileScheduler(roles, producers=3)
            pipelines = [TilePipeline(roles, TILE, dim, dtype, stages=count) for count in (1, 2, 2)]
            roles.run(
                lambda: consume(roles, scheduler, pipelines, out),
                lambda: load_queries(scheduler, pipelines[0], q),
                lambda: load_keys(scheduler, pipelines[1], k),
                lambda: load_keys(scheduler, pipelines[2], v),
                lambda: scheduler.run((T.ceildiv(queries, TILE), heads, batch), counter),
            )

    return forward


def hopper_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    forward = forward_kernel(q.shape[-1], str(q.dtype).removeprefix("torch."), causal)
    out, counter = q.new_empty(q.shape), q.new_zeros(1, dtype=torch.int32)
    blocks = EMULATED_BLOCKS
    if q.is_cuda:
        blocks = torch.cuda.get_device_properties(q.device).multi_processor_count
    fused_softmax.launch(forward, q.contiguous(), k.contiguous(), v.contiguous(), out, counter, blocks)
    return out


def main() -> None:
    on_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    q, k, v = torch.randn(3, 1, 2, 300, 64, device="cuda" if on_hopper else "cpu").half()
    out = hopper_attention(q, k, v, causal=True)
    exact = torch.nn.functional.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), is_causal=True
    )
    torch.testing.assert_close(out, exact.half(), rtol=2e-3, atol=2e-3)
    print(f"It matches PyTorch, {'on the GPU' if on_hopper else 'in the emulator'}.")


if __name__ == "__main__":
    main()
