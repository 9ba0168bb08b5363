"""The indexer's scores by mma.sync. common/key_scores.py says how the work is divided.

A block loads its keys once per run, and the run's queries stream past them. A step computes K Q^T, with a row
per key and a column per query and head. So a thread sums most of the heads in its own registers:

              query 0         query 1
           h0 h1 ... h31   h0 h1 ... h31       with more heads than columns, a query takes several steps
    key 0  .  .      .     .  .      .
    key 1  .  .      .     .  .      .
"""

from typing import Any

import tilelang.language as T

from attention.kernels.common.bad_indices import has_valid_indices
from attention.kernels.common.key_scores import Run, each_run, key_scores_parameters
from attention.kernels.common.sequences import Index, RowSet
from attention.kernels.gpu.signature import ON_GPU
from attention.kernels.sm80.operands import OWN_MEMORY, allocate, gemm_for, held_in_registers
from attention.kernels.sm80.specs import MmaKeyScores
from fused_softmax.blocks import MmaFragment, SharedTile, wait_loads
from fused_softmax.blocks.packed_fragment import PackedFragment
from fused_softmax.blocks.scalars import all_of, minimum, quotient, remainder, tiles_in
from fused_softmax.runtime.language.kernel import gpu_program
from fused_softmax.runtime.language.tracing import Buffer, Expr, PrimFunc, rolled, settled, when


def key_scores(spec: MmaKeyScores) -> PrimFunc:
    heads = {
        **ON_GPU.rows("q", rank=4, dtype=spec.variant.dtype, width=spec.dim),
        **ON_GPU.rows("k", rank=4, dtype=spec.variant.dtype, width=spec.stored_dim),
    }

    @gpu_program(key_scores_parameters(ON_GPU, spec, heads), OWN_MEMORY)
    def key_scores(args: Any) -> None:
        with T.Kernel(args.tasks, threads=spec.threads) as task, each_run(spec, args, task) as run:
            if run.writes_visible:
                is_valid = T.meta_var(has_valid_indices(run.scoring))
                if T.get_thread_binding() < run.count:
                    run.store_visible(T.get_thread_binding(), is_valid)
            if run.keys.start < run.keys.stop:
                _RunScorer(spec, run).score()

    return key_scores


class _RunScorer:
    """The main loop over one run's tiles of Q, of which the next loads during each product."""

    def __init__(self, spec: MmaKeyScores, run: Run) -> None:
        self._spec = spec
        self._run = run
        self._args = run.scoring.args
        self._q = allocate(spec.tiles.q)
        self._products = MmaFragment(spec.keys, spec.columns)
        self._sums = [self._products.row_values(0.0) for _ in range(spec.tile_queries)]  # each lane's share
        self._own_heads = spec.tile_heads // self._products.layout.lanes_per_row  # of a query, per lane

    def score(self) -> None:
        spec = self._spec
        products = self._products
        steps = settled(tiles_in(self._run.count, spec.tile_queries) * spec.steps_per_tile)
        self._load_queries(0)
        k = self._load_keys()
        factors = products.row_values()
        with products.each_slot() as slot:
            T.buffer_store(factors, self._run.key_factor(self._key(slot)), [slot])

        with rolled(steps) as step:
            with when(step + 1 < steps):
                self._load_queries(step + 1)
            weights = self._load_weights(step)
            gemm_for(spec)(products, k, self._stage(step), transpose_b=True, clear=True)
            self._add_heads(weights)
            with when(remainder(step + 1, spec.steps_per_tile) == 0):
                self._store(step, factors)
            wait_loads()  # after the last step, its barrier lets the next run load

    def _load_keys(self) -> SharedTile | PackedFragment:
        """Returns K as the products' left operand, and completes the earlier loads."""
        spec = self._spec
        k = allocate(spec.tiles.k)
        k.start_load(self._run.key_rows(self._run.keys).of(self._args.k))
        wait_loads()
        if spec.tiles.widened_k is not None:
            stored, k = k, allocate(spec.tiles.widened_k)
            k.widen(stored, spec.variant.float8)
            T.evaluate(T.sync_threads())
        return held_in_registers(k, k.extent[1], self._products) if spec.holds_k else k

    def _load_queries(self, step: Expr) -> None:
        """Starts the load of a step's Q. The columns past the last head repeat that head."""
        spec = self._spec

        def index(column: Expr) -> Index:
            query, head = self._locate(step, column)
            return *self._run.token(query), minimum(head, spec.heads - 1)

        queries = minimum(self._run.count - self._locate(step, 0)[0], spec.tile_queries)
        self._stage(step).start_load(RowSet(index, settled(queries * spec.tile_heads)).of(self._args.q))

    def _load_weights(self, step: Expr) -> Buffer:
        """Returns the weight of each of the thread's columns, which is 0 past the last head."""
        spec = self._spec
        products = self._products
        weights = T.alloc_local((spec.tile_queries, self._own_heads), "float32")
        with T.unroll(spec.tile_queries) as number:
            query, first_head = self._locate(step, number * spec.tile_heads)
            token = self._run.token(settled(minimum(query, self._run.count - 1)))
            with T.unroll(self._own_heads) as i:
                head = first_head + products.position(products.layout.register(0, i))[1]
                T.buffer_store(weights, T.float32(0), [number, i])
                with when(spec.heads % spec.tile_heads == 0 or head < spec.heads):
                    T.buffer_store(weights, self._args.weights[(*token, head)], [number, i])
        return weights

    def _add_heads(self, weights: Buffer) -> None:
        products = self._products
        for number, sums in enumerate(self._sums):
            with products.each_slot() as slot, T.unroll(self._own_heads) as i:
                product = products[products.layout.register(slot, number * self._own_heads + i)]
                T.buffer_store(sums, sums[slot] + weights[number, i] * self._run.rectified(product), [slot])

    def _store(self, step: Expr, factors: Buffer) -> None:
        """Stores the scores of a step's queries, and clears their sums."""
        run = self._run
        products = self._products
        for number, sums in enumerate(self._sums):
            query, _ = self._locate(step, number * self._spec.tile_heads)
            products.sum_shares(sums)
            with products.each_slot() as slot:
                key = self._key(slot)
                with when(all_of(products.leads_its_rows, query < run.count, key < run.keys.stop)):
                    run.store_score(query, key, sums[slot] * factors[slot])
                T.buffer_store(sums, T.float32(0), [slot])

    def _locate(self, step: Expr, column: Expr) -> tuple[Expr, Expr]:
        """The query of the run, and the head, that a column has in a step."""
        spec = self._spec
        query = quotient(step, spec.steps_per_tile) * spec.tile_queries + quotient(column, spec.tile_heads)
        head = remainder(step, spec.steps_per_tile) * spec.tile_heads + remainder(column, spec.tile_heads)
        return query, head

    def _stage(self, step: Expr) -> SharedTile:
        return self._q.stage(remainder(step, self._spec.tiles.q.stages))

    def _key(self, slot: Expr) -> Expr:
        return self._run.keys.start + self._products.row(slot)
