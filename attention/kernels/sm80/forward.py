"""Attention forward by mma.sync. A block has one tile of queries, and loops over the keys that it sees."""

from collections.abc import Callable
from typing import Any

import tilelang.language as T

from attention.kernels.common.bad_indices import poison_if_bad
from attention.kernels.common.query_tiles import QueryTile, forward_tasks, forward_tile
from attention.kernels.common.signature import forward_parameters
from attention.kernels.sm80.streams import KeyStream, gemm_for, head_tile, key_stream
from attention.kernels.specs import CudaForward, CudaSpec, tile_width
from fused_softmax.blocks import Fragment, FragmentLayout, MmaFragment, OnlineSoftmax, SharedTile
from fused_softmax.runtime.kernel import gpu_program
from fused_softmax.runtime.tracing import Expr, PrimFunc, when

# Some tiles are live for only part of a step, and TileLang would reuse their memory with no barrier.
OWN_MEMORY = {"tl.disable_shared_memory_reuse": True}


def attend(spec: CudaSpec, tile: QueryTile, stream: KeyStream) -> tuple[MmaFragment, OnlineSoftmax]:
    scores = (_WideScores if spec.is_wide else _Scores)(spec)
    s, out = scores.s, MmaFragment(spec.queries, tile_width(spec.value_dim))
    out.zero()
    state = OnlineSoftmax(s, tile.scoring.softmax_scale)

    def step(number: Expr, keys: SharedTile, arrived_values: Callable[[], SharedTile]) -> None:
        scores.multiply(stream.q, keys)
        tile.score(s, stream.span(number), number)
        values = arrived_values()
        state.update(s)
        state.rescale(out)
        tile.apply_dropout(s, stream.span(number))
        gemm_for(spec)(out, scores.as_operand(), values)

    stream.run(step)
    poison_if_bad(tile, state, out)
    return out, state


class _Scores:
    """S and P, which stay in the registers of the warp that has their rows."""

    def __init__(self, spec: CudaSpec) -> None:
        self.spec, self.s = spec, MmaFragment(spec.queries, spec.keys)

    def multiply(self, q: SharedTile, k: SharedTile) -> None:
        gemm_for(self.spec)(self.s, q, k, transpose_b=True, clear=True)

    def as_operand(self) -> MmaFragment:
        self.s.copy_to(p := MmaFragment(*self.s.shape, self.spec.variant.dtype))
        return p


class _WideScores:
    """Warps that share rows of O each compute a strip of S. They exchange it, and all repeat the softmax."""

    def __init__(self, spec: CudaSpec) -> None:
        self.spec, self._strips = spec, MmaFragment(spec.queries, spec.keys)
        self.s = Fragment(FragmentLayout.tensor_core(spec.queries, spec.keys, self._strips.layout.lanes))
        self._shared_s, self._p = (SharedTile(*self.s.shape, x) for x in ("float32", spec.variant.dtype))

    def multiply(self, q: SharedTile, k: SharedTile) -> None:
        gemm_for(self.spec)(self._strips, q, k, transpose_b=True, clear=True)
        self._strips.store(self._shared_s)
        T.evaluate(T.sync_threads())
        self.s.load(self._shared_s)

    def as_operand(self) -> SharedTile:
        with when(T.get_thread_binding() < self.s.layout.lanes):
            self.s.store(self._p)
        T.evaluate(T.sync_threads())
        return self._p


def forward(spec: CudaForward) -> PrimFunc:
    @gpu_program(forward_parameters(spec), OWN_MEMORY)
    def forward(args: Any) -> None:
        with T.Kernel(forward_tasks(args, spec.variant, spec.queries), threads=spec.threads) as block:
            tile = forward_tile(block, args, spec.variant, spec.queries)
            stream = key_stream(spec, tile)
            out, state = attend(spec, tile, stream)
            totals = tile.finish(state, out)

            # The epilogue goes through shared memory, for 16-byte stores.
            fits_q = tile_width(spec.value_dim) <= tile_width(spec.dim)
            staged = stream.q if fits_q else head_tile(spec, spec.queries, spec.value_dim)
            T.sync_threads()
            out.store(staged)
            T.sync_threads()
            staged.store(tile.rows.of(args.out))
            tile.store_lse(out, state, totals)

    return forward
