"""Finishes a packed result, after the kernels that compute it.

Every block scans the boundaries, and the blocks then take the tokens in turn.

The tokens before the first sequence and after the last are in no kernel's tile, and become 0. If the
boundaries fall somewhere, sequences overlap and no token has a certain owner, so all of them become NaN.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tilelang.language as T

from attention.kernels.common.bad_indices import boundaries_fall
from attention.kernels.common.sequences import clamp_index
from attention.kernels.common.signature import integers
from attention.kernels.gpu.signature import ON_GPU
from attention.kernels.gpu.specs import CudaFinishPacked
from fused_softmax.blocks import Span
from fused_softmax.blocks.lanes import WARP, lane
from fused_softmax.blocks.scalars import any_of, maximum, tiles_in
from fused_softmax.runtime.language.kernel import gpu_program
from fused_softmax.runtime.language.tracing import Buffer, Expr, PrimFunc, settled, when

WARPS = 8
THREADS = WARPS * WARP
_NAN_WORD = -1  # with every bit set, a float of any width is NaN


def finish_packed(spec: CudaFinishPacked) -> PrimFunc:
    """`words` is the result, as (tokens, 64-bit words), and `boundaries` are those of its tokens."""
    scanned = ["boundaries", "other_boundaries"] if spec.is_gradient else ["boundaries"]
    parameters = ON_GPU.rows("words", rank=2, dtype="int64") | ON_GPU.strided(*scanned, rank=1, dtype="int32")
    if not spec.is_gradient:
        parameters |= ON_GPU.rows("lse", rank=3, dtype="float32")

    @gpu_program(parameters | integers("blocks"))
    def finish_packed(args: Any) -> None:
        tokens, width = T.meta_var(args.words.shape)
        with T.Kernel(args.blocks, threads=THREADS) as block:
            if _any_fall([getattr(args, name) for name in scanned]):
                with _each_element(args, block, Span(0, tokens), width) as (token, word):
                    args.words[token, word] = _NAN_WORD
                if not spec.is_gradient:
                    with _each_element(args, block, Span(0, tokens), args.lse.shape[1]) as (token, head):
                        args.lse[0, head, token] = math.nan
            else:
                start = clamp_index(args.boundaries[0], tokens)
                stop = clamp_index(args.boundaries[args.boundaries.shape[0] - 1], tokens)
                for padding in [Span(0, start), Span(stop, tokens)]:
                    with _each_element(args, block, padding, width) as (token, word):
                        args.words[token, word] = 0

    return finish_packed


def _any_fall(tensors: list[Buffer]) -> Expr:
    """Whether any of these boundaries fall. Each warp of the block scans a share of them."""
    warp = T.get_thread_binding() // WARP
    falls = settled(any_of(*(boundaries_fall(tensor, warp, WARPS) for tensor in tensors)))
    found = T.alloc_shared((WARPS,), "int32")
    with when(lane() == 0):
        T.buffer_store(found, T.Cast("int32", falls), [warp])
    T.evaluate(T.sync_threads())
    return settled(any_of(*(found[number] for number in range(WARPS)))) != 0


@contextmanager
def _each_element(args: Any, block: Expr, tokens: Span, width: Expr) -> Iterator[tuple[Expr, Expr]]:
    """A loop over this thread's (token, column) pairs. The blocks take the tokens in turn."""
    steps = tiles_in(maximum(tokens.stop - tokens.start - block, 0), args.blocks)
    with T.serial(steps) as step, T.serial(tiles_in(width, THREADS)) as chunk:
        column = chunk * THREADS + T.get_thread_binding()
        with when(column < width):
            yield tokens.start + step * args.blocks + block, column
