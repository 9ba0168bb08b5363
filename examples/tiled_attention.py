"""FlashAttention-2 from the public blocks, forward and backward, as a differentiable PyTorch operation.

Tensors are (batch, heads, length, dim) in 16 bits, where dim is a multiple of 32 up to 128.
It runs on any GPU from sm_80 on, and otherwise in the emulator.
"""

import functools
from typing import Any

import tilelang.language as T
import torch
from torch import Tensor

import fused_softmax
from fused_softmax.blocks import (
    Band,
    Bounds,
    MmaFragment,
    OnlineSoftmax,
    SharedTile,
    Span,
    Tile,
    gemm,
    kernel,
    wait_loads,
)

TILE, THREADS = 64, 128  # queries and keys; a warp for each 16 rows
batch, heads, queries, keys = T.dynamic("batch, heads, queries, keys")


@functools.cache
def kernels(dim: int, dtype: str, causal: bool) -> tuple[Any, Any, Any]:
    Queries: Any = T.Tensor((batch, heads, queries, dim), dtype)
    Keys: Any = T.Tensor((batch, heads, keys, dim), dtype)
    Sums: Any = T.Tensor((batch, heads, queries, dim), "float32")
    Rows: Any = T.Tensor((batch, heads, queries), "float32")
    band, scale = Band(right=0 if causal else None, offset=keys - queries), dim**-0.5
    mask = Bounds(queries, keys) & band

    @kernel
    def forward(q: Queries, k: Keys, v: Keys, out: Queries, lse: Rows) -> None:
        with T.Kernel(T.ceildiv(queries, TILE), heads, batch, threads=THREADS) as (block, h, b):
            top = block * TILE
            q_tile, k_tile, v_tile = [SharedTile(TILE, dim, dtype) for _ in range(3)]
            s, p, o = MmaFragment(TILE, TILE), MmaFragment(TILE, TILE, dtype), MmaFragment(TILE, dim)
            softmax = OnlineSoftmax(s, scale)
            o.zero()
            q_tile.start_load(Tile(q, (b, h, top, 0)))
            k_tile.start_load(Tile(k, (b, h, 0, 0)))
            for step in T.serial(mask.narrow(Span(top, top + TILE), Span(0, keys)).tiles(TILE).stop):
                left = step * TILE
                wait_loads()
                v_tile.start_load(Tile(v, (b, h, left, 0)))  # during Q K^T
                gemm(s, q_tile, k_tile, transpose_b=True, clear=True)
                wait_loads()
                k_tile.start_load(Tile(k, (b, h, left + TILE, 0)))  # during the softmax and P V
                if not mask.keeps_all(Span(top, top + TILE), Span(left, left + TILE)):
                    s.scale_and_mask(mask=mask, origin=(top, left))
                softmax.update(s)
                softmax.rescale(o)
                s.copy_to(p)
                gemm(o, p, v_tile)
            wait_loads()
            totals = softmax.finish()
            o.scale_rows(totals.normaliser)
            o.store(Tile(out, (b, h, top, 0), vector=2))
            o.store_row_values(totals.lse, lse, (b, h, top))

    @kernel
    def preprocess(out: Queries, dout: Queries, dlse: Rows, delta: Rows) -> None:
        with T.Kernel(T.ceildiv(queries, TILE), heads, batch, threads=THREADS) as (block, h, b):
            first = (b, h, block * TILE)
            o, do = MmaFragment(TILE, dim), MmaFragment(TILE, dim)
            o.load(Tile(out, (*first, 0), vector=2))
            do.load(Tile(dout, (*first, 0), vector=2))
            o.multiply(do)
            sums, extra = o.row_sum(), o.load_row_values(dlse, first)
            for slot in o.each_slot():
                sums[slot] -= extra[slot]
            o.store_row_values(sums, delta, first)

    @kernel
    def backward(
        q: Queries, k: Keys, v: Keys, dout: Queries, lse: Rows, delta: Rows, dq: Sums, dk: Keys, dv: Keys
    ) -> None:
        with T.Kernel(T.ceildiv(keys, TILE), heads, batch, threads=THREADS) as (block, h, b):
            left = block * TILE
            q_tile, k_tile, v_tile, do_tile = [SharedTile(TILE, dim, dtype) for _ in range(4)]
            p_tile, ds_tile = SharedTile(TILE, TILE, dtype), SharedTile(TILE, TILE, dtype)
            p, ds = MmaFragment(TILE, TILE), MmaFragment(TILE, TILE)
            dq_part, dk_sum, dv_sum = [MmaFragment(TILE, dim) for _ in range(3)]
            dk_sum.zero()
            dv_sum.zero()
            k_tile.start_load(Tile(k, (b, h, left, 0)))
            v_tile.start_load(Tile(v, (b, h, left, 0)))
            steps = band.transposed().narrow(Span(left, left + TILE), Span(0, queries)).tiles(TILE)
            for step in T.serial(steps.start, steps.stop):
                top = step * TILE
                q_tile.start_load(Tile(q, (b, h, top, 0)))
                do_tile.start_load(Tile(dout, (b, h, top, 0)))
                wait_loads()
                gemm(p, q_tile, k_tile, transpose_b=True, clear=True)  # S
                # The mask comes last: an empty row's LSE is -inf, and subtracting it gives +inf.
                p.combine_rows(p.load_row_values(lse, (b, h, top)), lambda s, lse: s * scale - lse)
                p.scale_and_mask(mask=mask, origin=(top, left))
                p.exp_diff(p.row_values(0.0))
                gemm(ds, do_tile, v_tile, transpose_b=True, clear=True)  # dP
                ds.shift_rows(ds.load_row_values(delta, (b, h, top)))
                ds.combine(p, lambda dp, p: dp * p * scale)
                p.store(p_tile)
                ds.store(ds_tile)
                T.sync_threads()
                gemm(dv_sum, p_tile, do_tile, transpose_a=True)
                gemm(dk_sum, ds_tile, q_tile, transpose_a=True)
                gemm(dq_part, ds_tile, k_tile, clear=True)
                dq_part.atomic_add(Tile(dq, (b, h, top, 0), vector=2))
                T.sync_threads()  # before the next loads overwrite the tiles
            dk_sum.store(Tile(dk, (b, h, left, 0), vector=2))
            dv_sum.store(Tile(dv, (b, h, left, 0), vector=2))

    return forward, preprocess, backward


def kernels_for(q: Tensor, causal: bool) -> tuple[Any, Any, Any]:
    return kernels(int(q.shape[-1]), str(q.dtype).removeprefix("torch."), causal)


def forward(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> tuple[Tensor, Tensor]:
    out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:-1], dtype=torch.float32)
    fused_softmax.launch(kernels_for(q, causal)[0], q.contiguous(), k.contiguous(), v.contiguous(), out, lse)
    return out, lse


def backward(
    dout: Tensor, dlse: Tensor, q: Tensor, k: Tensor, v: Tensor, causal: bool, out: Tensor, lse: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    _, preprocess, main_loop = kernels_for(q, causal)
    q, k, v, dout, dlse = (x.contiguous() for x in (q, k, v, dout, dlse))
    delta, dk, dv = (x.new_empty(x.shape) for x in (lse, k, v))
    dq = q.new_zeros(q.shape, dtype=torch.float32)
    fused_softmax.launch(preprocess, out, dout, dlse, delta)
    fused_softmax.launch(main_loop, q, k, v, dout, lse, delta, dq, dk, dv)
    return dq.to(q.dtype), dk, dv


tiled_attention = fused_softmax.custom_op("examples::tiled_attention", forward, backward)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    qkv = [torch.randn(1, 2, 150, 64, device=device).half().requires_grad_() for _ in range(3)]
    out, _ = tiled_attention(*qkv, causal=True)
    dout = torch.randn_like(out)
    grads = torch.autograd.grad(out, qkv, dout)
    q, k, v = (x.double() for x in qkv)
    exact = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    expected = (exact.half(), *torch.autograd.grad(exact, qkv, dout))
    torch.testing.assert_close((out, *grads), expected, rtol=2e-3, atol=2e-3)
    print("The output and the gradients match PyTorch.")


if __name__ == "__main__":
    main()
