"""Sparse attention's backward by mma.sync. A block keeps Q, dO and dQ of one query's heads.

No two queries have the same keys, so the loops are the dense backward's turned inside out: the inner one is
over the query's list, and adds each step's dK and dV to float32 sums by atomic additions. Those take longer
than the five products, which is why Hopper runs this kernel too.
"""

from typing import Any

import tilelang.language as T

from attention.kernels.common.gradients import QueryTotals, Worker, backpropagate
from attention.kernels.common.learning import AtomicGradients, add_atomically
from attention.kernels.common.query_tiles import QueryTile
from attention.kernels.gpu.key_steps import KeySteps
from attention.kernels.gpu.signature import ON_GPU, signature
from attention.kernels.gpu.specs import tile_width
from attention.kernels.gpu.stores import store_rows
from attention.kernels.gpu.workspace import out_times_dout
from attention.kernels.sm80.key_sums import KeySums, key_sums_parameters
from attention.kernels.sm80.operands import OWN_MEMORY, accumulator, allocate, gemm_for, share
from attention.kernels.sm80.specs import MmaSparseBackward
from fused_softmax.blocks import Fragment, FragmentLayout, wait_loads
from fused_softmax.blocks.scalars import tiles_in
from fused_softmax.blocks.scores import MINUS_INFINITY
from fused_softmax.runtime.language.inline_ptx import pinned
from fused_softmax.runtime.language.kernel import gpu_program
from fused_softmax.runtime.language.tracing import Expr, PrimFunc, rolled, settled, when

_DELTA_COLUMNS = 128  # of O and dO that are in registers at once


def backward(spec: MmaSparseBackward) -> PrimFunc:
    own = {
        **ON_GPU.rows("out", rank=4, dtype=spec.variant.dtype, width=spec.value_dim),
        **ON_GPU.rows("shift", "normaliser", "delta", rank=3, dtype="float32"),
        **key_sums_parameters(spec),
    }

    @gpu_program(signature(spec).backward(own), OWN_MEMORY)
    def backward(args: Any) -> None:
        with T.Kernel(Worker.count(args), threads=spec.threads) as block:
            tiles = Worker.numbered(block, args, spec.variant).sparse_tile_count(spec.queries)
            number = T.alloc_var("int32", init=tiles)
            while number > 0:
                number -= 1
                # Found anew, so that no register holds it.
                worker = Worker.numbered(pinned(block), args, spec.variant)
                tile = worker.sparse_tile(number, spec.queries)
                _SparseBackward(spec, tile, worker.split).run()

    return backward


class _SparseBackward:
    def __init__(self, spec: MmaSparseBackward, tile: QueryTile, split: Expr) -> None:
        self.spec = spec
        self.tile = tile
        self.args = tile.scoring.args
        self.steps = KeySteps(tile, spec.keys)
        self.gemm = gemm_for(spec)
        shapes = spec.tiles
        self.q = allocate(shapes.q)
        self.dout = allocate(shapes.dout)
        self.k = allocate(shapes.k)
        self.v = self.k.narrowed(spec.value_dim) if shapes.v is None else allocate(shapes.v)
        self.shared_p = allocate(shapes.p)
        self.shared_ds = allocate(shapes.ds)
        self.totals = QueryTotals(*(T.alloc_shared((spec.queries,), "float32") for _ in range(3)))
        self.sums = KeySums(spec, self.steps, split)

    def run(self) -> None:
        args = self.args
        rows = self.tile.rows
        with when(self.steps.count > 0):
            self.q.start_load(rows.of(args.q))
            self.dout.start_load(rows.of(args.dout))
            self._load_keys(0)
        self._find_totals()

        dq = accumulator(self.spec, self.spec.queries, tile_width(self.spec.dim))
        dq.zero()
        with rolled(self.steps.count) as step:
            wait_loads()
            self.sums.find_targets(step)
            self._find_p_and_ds(step)
            T.evaluate(T.sync_threads())
            self.gemm(dq, self.shared_ds, self.k)
            T.evaluate(T.sync_threads())
            with when(step + 1 < self.steps.count):
                self._load_keys(step + 1)
            self.sums.add(args.dv_sums, step, [(self.shared_p, self.dout)])
            self.sums.add(args.dk_sums, step, [(self.shared_ds, self.q)], args.scale)
        dq.scale_rows(dq.row_values(args.scale))
        store_rows(dq, args.dq, rows)
        # The block's next tile overwrites Q. In a deterministic pass, its additions must also come later.
        T.evaluate(T.sync_threads())

    def _load_keys(self, step: Expr) -> None:
        rows = self.steps.rows(step)
        self.k.start_load(rows.of(self.args.k))
        if not self.spec.variant.latent:
            self.v.start_load(rows.of(self.args.v))

    def _find_totals(self) -> None:
        """Shares each row's totals, and adds rowsum(O * dO) to `args.delta`, which holds -dLSE."""
        spec, args = self.spec, self.args
        layout = FragmentLayout.coalesced(
            spec.queries, _DELTA_COLUMNS, spec.threads, dtype=spec.variant.dtype
        )
        slot, token, first_head = self.tile.rows.index(0)
        terms = Fragment(layout)
        terms.zero()
        with rolled(tiles_in(spec.value_dim, _DELTA_COLUMNS)) as strip:
            terms.add(out_times_dout(args, layout, (slot, token, first_head, strip * _DELTA_COLUMNS), axis=2))
        dots = terms.row_sum()

        row = terms.row(0)
        with when(terms.leads_its_rows):
            for total in vars(self.totals).values():
                T.buffer_store(total, T.float32(0), [row])
            with when(row < self.tile.count):
                at = slot, first_head + row, token
                delta = settled(args.delta[at] + dots[0])
                T.buffer_store(args.delta, delta, list(at))
                T.buffer_store(self.totals.delta, delta, [row])
                T.buffer_store(self.totals.shift, args.shift[at], [row])
                T.buffer_store(self.totals.normaliser, args.normaliser[at], [row])

    def _find_p_and_ds(self, step: Expr) -> None:
        """Computes a step's P and dS, and stores them to shared memory."""
        spec, tile = self.spec, self.tile
        s, dp = (accumulator(spec, spec.queries, spec.keys) for _ in range(2))
        self.gemm(s, self.q, self.k, transpose_b=True, clear=True)
        self.gemm(dp, self.dout, self.v, transpose_b=True, clear=True)
        captured = AtomicGradients(self.args, spec.variant)
        with T.unroll(s.layout.registers) as register:
            row, column = s.position(register)
            at = tile.score_index(row, self.steps.span(step).start + column)
            product = T.Select(at.key < tile.keys.stop, s[register], MINUS_INFINITY)
            totals = QueryTotals(self.totals.shift[row], self.totals.normaliser[row], self.totals.delta[row])
            results = backpropagate(tile.scoring, at, product, dp[register], totals, add_atomically, captured)
            s[register], dp[register] = map(settled, results)
        share(s, self.shared_p)
        share(dp, self.shared_ds)
