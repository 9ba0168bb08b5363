"""The tangent of attention's backward by mma.sync. A block keeps Q, Q', dO and dQ' of one tile of queries.

It loops over the keys, and adds each step's dK' and dV' to float32 sums. With the keys outside, as in the
backward, a block would hold four tiles of them beside two accumulators.
"""

from dataclasses import fields, replace
from typing import Any

import tilelang.language as T

from attention.kernels.common.gradients import Worker
from attention.kernels.common.learning import AtomicGradients, add_atomically
from attention.kernels.common.query_tiles import QueryTile
from attention.kernels.common.tangents import DualTile, DualTotals, backpropagate_dual
from attention.kernels.gpu.key_steps import KeySteps
from attention.kernels.gpu.mask_entries import KEY_AXIS, reading_along
from attention.kernels.gpu.signature import signature
from attention.kernels.gpu.specs import tile_width
from attention.kernels.gpu.stores import store_rows
from attention.kernels.sm80.dual_tiles import allocate_dual, multiply_dual, start_dual_load
from attention.kernels.sm80.key_sums import KeySums, key_sums_parameters
from attention.kernels.sm80.operands import OWN_MEMORY, accumulator, allocate, gemm_for, share
from attention.kernels.sm80.specs import MmaHvp
from fused_softmax.blocks import wait_loads
from fused_softmax.blocks.lanes import opaque_thread
from fused_softmax.formulas.dual import Dual
from fused_softmax.runtime.language.kernel import gpu_program
from fused_softmax.runtime.language.tracing import Buffer, Expr, PrimFunc, rolled, when


def hvp(spec: MmaHvp) -> PrimFunc:
    @gpu_program(signature(spec).hvp(key_sums_parameters(spec)), OWN_MEMORY)
    def hvp(args: Any) -> None:
        with T.Kernel(Worker.count(args), threads=spec.threads) as block:
            worker = Worker.numbered(block, args, spec.variant)
            with worker.each_run(spec.queries) as tile:
                _Hvp(spec, tile, worker.split).run()

    return hvp


class _Hvp:
    def __init__(self, spec: MmaHvp, tile: QueryTile, split: Expr) -> None:
        self.spec = spec
        self.tile = replace(tile, scoring=reading_along(KEY_AXIS, tile.scoring))
        self.args = tile.scoring.args
        self.steps = KeySteps(tile, spec.keys)
        self.sums = KeySums(spec, self.steps, split)
        self.gemm = gemm_for(spec)
        shapes = spec.tiles
        self.q, self.k, self.v, self.ds = map(allocate_dual, (shapes.q, shapes.k, shapes.v, shapes.ds))
        self.dout = allocate(shapes.dout)
        self.p_tangent = allocate(shapes.p_tangent)
        self.totals = [self._share_per_query(getattr(self.args, field.name)) for field in fields(DualTotals)]

    def run(self) -> None:
        args = self.args
        rows = self.tile.rows
        with when(self.steps.count > 0):
            start_dual_load(self.q, rows, args.q, args.q_tangent)
            self.dout.start_load(rows.of(args.dout))
            self._load_keys(0)

        dq = accumulator(self.spec, self.spec.queries, tile_width(self.spec.dim))
        dq.zero()
        with rolled(self.steps.count) as step:
            wait_loads()
            self.sums.find_targets(step)
            self._find_score_tangents(step)
            T.evaluate(T.sync_threads())
            self.gemm(dq, self.ds.tangent, self.k.value)
            self.gemm(dq, self.ds.value, self.k.tangent)
            T.evaluate(T.sync_threads())
            with when(step + 1 < self.steps.count):
                self._load_keys(step + 1)
            self.sums.add(args.dv_sums, step, [(self.p_tangent, self.dout)])
            self.sums.add(
                args.dk_sums, step, [(self.ds.tangent, self.q.value), (self.ds.value, self.q.tangent)]
            )
        store_rows(dq, args.dq, rows)
        # The block's next tile overwrites Q. In a deterministic pass, its additions must also come later.
        T.evaluate(T.sync_threads())

    def _load_keys(self, step: Expr) -> None:
        rows = self.steps.rows(step)
        start_dual_load(self.k, rows, self.args.k, self.args.k_tangent)
        start_dual_load(self.v, rows, self.args.v, self.args.v_tangent)

    def _share_per_query(self, tensor: Buffer) -> Buffer:
        """Returns the tile's entries of a tensor like the LSE in shared memory, with zeros past the last."""
        values = T.alloc_shared((self.spec.queries,), "float32")
        row = opaque_thread()
        with when(row < self.spec.queries):
            entry = T.if_then_else(row < self.tile.count, tensor[self.tile.lse_index(row)], 0.0)
            T.buffer_store(values, entry, [row])
        return values

    def _find_score_tangents(self, step: Expr) -> None:
        """Computes a step's P', dS and dS', and stores them to shared memory."""
        spec, tile = self.spec, self.tile
        parts = [accumulator(spec, spec.queries, spec.keys) for _ in range(4)]
        s, dp = DualTile(*parts[:2]), DualTile(*parts[2:])
        multiply_dual(self.gemm, s, self.q, self.k, transpose_b=True, clear=True)
        for result, values in zip(dp, self.v, strict=True):
            self.gemm(result, self.dout, values, transpose_b=True, clear=True)
        keys = self.steps.span(step)
        tile.mask(s.value, keys, step)

        captured = AtomicGradients(self.args, spec.variant)
        with T.unroll(s.value.layout.registers) as register:
            row, column = s.value.position(register)
            product, dweight = (Dual(*(each[register] for each in pair)) for pair in (s, dp))
            totals = DualTotals(*(each[row] for each in self.totals))
            at = tile.score_index(row, keys.start + column)
            s.tangent[register], dp.value[register], dp.tangent[register] = backpropagate_dual(
                tile.scoring, at, product, dweight, totals, add_atomically, captured
            )
        captured.flush()
        share(s.tangent, self.p_tangent)
        share(dp.value, self.ds.value)
        share(dp.tangent, self.ds.tangent)
