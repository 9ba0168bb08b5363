"""Attention and its tangent by mma.sync. A block has one tile of queries, as in the forward.

Every tile has a twin that holds its tangent. V and V' load during the three products of S and S', and the
next K and K' during the softmax and the three products of O and O'.
"""

from dataclasses import replace
from typing import Any

import tilelang.language as T

from attention.kernels.common.bad_indices import poison_if_bad
from attention.kernels.common.query_tiles import QueryTile, forward_tasks, forward_tile
from attention.kernels.common.sequences import RowSet
from attention.kernels.common.tangents import DualSoftmax, DualTile
from attention.kernels.gpu.key_steps import KeySteps
from attention.kernels.gpu.mask_entries import KEY_AXIS, reading_along
from attention.kernels.gpu.signature import signature
from attention.kernels.gpu.specs import tile_width
from attention.kernels.gpu.stores import store_rows
from attention.kernels.sm80.dual_tiles import allocate_dual, multiply_dual, start_dual_load
from attention.kernels.sm80.operands import OWN_MEMORY, as_operand, gemm_for
from attention.kernels.sm80.specs import MmaJvp
from fused_softmax.blocks import Fragment, FragmentLayout, MmaFragment, wait_loads
from fused_softmax.runtime.language.kernel import gpu_program
from fused_softmax.runtime.language.tracing import PrimFunc, rolled, when


def jvp(spec: MmaJvp) -> PrimFunc:
    @gpu_program(signature(spec).jvp(), OWN_MEMORY)
    def jvp(args: Any) -> None:
        with T.Kernel(forward_tasks(args, spec.variant, spec.queries), threads=spec.threads) as block:
            _attend(spec, forward_tile(block, args, spec.variant, spec.queries))

    return jvp


def _attend(spec: MmaJvp, tile: QueryTile) -> None:
    tile = replace(tile, scoring=reading_along(KEY_AXIS, tile.scoring))
    args = tile.scoring.args
    steps = KeySteps(tile, spec.keys)
    q, k, v = map(allocate_dual, (spec.tiles.q, spec.tiles.k, spec.tiles.v))
    scores = _Scores(spec)
    out = DualTile(*(MmaFragment(spec.queries, tile_width(spec.value_dim)) for _ in range(2)))
    state = DualSoftmax(scores.rows.value, tile.scoring.softmax_scale)
    out.value.zero()
    out.tangent.zero()

    def load_keys(rows: RowSet) -> None:
        start_dual_load(k, rows, args.k, args.k_tangent)

    with when(steps.count > 0):
        start_dual_load(q, tile.rows, args.q, args.q_tangent)
        load_keys(steps.rows(0))
    with rolled(steps.count) as step:
        wait_loads()
        start_dual_load(v, steps.rows(step), args.v, args.v_tangent)
        scores.multiply(q, k)
        wait_loads()
        with when(step + 1 < steps.count):
            load_keys(steps.rows(step + 1))
        state.step(tile, scores.rows, steps.span(step), step)
        state.rescale(out.value)
        state.rescale(out.tangent)
        weights = DualTile(*(as_operand(each, spec.variant.dtype) for each in scores.rows))
        multiply_dual(gemm_for(spec), out, weights, v)

    poison_if_bad(tile, state)
    tile.store_lse(out.value, state, state.finish_dual(tile, out))
    store_rows(out.value, args.out, tile.rows)
    store_rows(out.tangent, args.out_tangent, tile.rows)


class _Scores:
    """S and S' in whole `rows`. Warps that share rows of O each compute a strip, and exchange it."""

    def __init__(self, spec: MmaJvp) -> None:
        self._spec = spec
        self._strips = DualTile(*(MmaFragment(spec.queries, spec.keys) for _ in range(2)))
        self._exchanged = None if spec.tiles.s is None else allocate_dual(spec.tiles.s)
        self.rows = self._strips
        if self._exchanged is not None:
            layout = FragmentLayout.tensor_core(spec.queries, spec.keys, self._strips.value.layout.lanes)
            self.rows = DualTile(Fragment(layout), Fragment(layout))

    def multiply(self, q: DualTile, k: DualTile) -> None:
        multiply_dual(gemm_for(self._spec), self._strips, q, k, transpose_b=True, clear=True)
        if self._exchanged is None:
            return
        for strip, shared in zip(self._strips, self._exchanged, strict=True):
            strip.store(shared)
        T.evaluate(T.sync_threads())
        for rows, shared in zip(self.rows, self._exchanged, strict=True):
            rows.load(shared)
