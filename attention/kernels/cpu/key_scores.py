"""The indexer's scores on the CPU. common/key_scores.py says how the work is divided.

A run's queries are packed once, with a line per query and head. They take turns at each tile of keys. Each
key has a SIMD lane, so the sum over the heads crosses no lanes.
"""

from typing import Any

import tilelang.language as T
from tilelang.cpu.language import Kernel

from attention.kernels.common.key_scores import Run, each_run, key_scores_parameters
from attention.kernels.common.sequences import RowSet
from attention.kernels.cpu.signature import ON_CPU
from attention.kernels.cpu.specs import CpuKeyScores
from attention.kernels.cpu.steps import KeySteps, gather, share_of
from attention.problem import MAX_INDEXER_DIM, MAX_INDEXER_HEADS
from fused_softmax.blocks import Span
from fused_softmax.blocks.cpu.columns import Columns
from fused_softmax.blocks.cpu.panels import Packer, multiply, panel_of
from fused_softmax.blocks.scalars import maximum, minimum, quotient, remainder, tiles_in
from fused_softmax.runtime.language.tracing import Buffer, Expr, PrimFunc, each_lane, program, settled

_KEYS_PER_STEP = 64  # the width of the matmul's block of registers
_LINES_PER_PRODUCT = 96  # with fewer heads, several queries share a product. More would not stay in the L1


def key_scores(spec: CpuKeyScores) -> PrimFunc:
    heads = {
        **ON_CPU.rows("q", rank=4, dtype=spec.variant.dtype),
        **ON_CPU.rows("k", rank=4, dtype=spec.variant.float8 or spec.variant.dtype),
    }

    @program(key_scores_parameters(ON_CPU, spec, heads))
    def key_scores(args: Any) -> None:
        with Kernel(args.tasks) as task, each_run(spec, args, task) as run:
            if run.writes_visible:
                for query in T.serial(run.count):
                    run.store_visible(query)
            if run.keys.start < run.keys.stop:
                _score(spec, args, run)

    return key_scores


def _score(spec: CpuKeyScores, args: Any, run: Run) -> None:
    heads = args.q.shape[2]
    pack_queries = Packer(spec.instructions, spec.max_lines * MAX_INDEXER_DIM)
    pack_keys = Packer(spec.instructions, _KEYS_PER_STEP * MAX_INDEXER_DIM)
    products = Columns(_KEYS_PER_STEP, MAX_INDEXER_HEADS)
    factors = T.alloc_local((_KEYS_PER_STEP,), "float32")
    tile_queries = settled(maximum(quotient(_LINES_PER_PRODUCT, heads), 1))
    tiles = settled(tiles_in(run.count, tile_queries))
    steps = KeySteps(run.keys, run.keys.start, _KEYS_PER_STEP)

    lines = RowSet(lambda i: (*run.token(quotient(i, heads)), remainder(i, heads)), run.count * heads)
    q = pack_queries.along_rows(gather(args.q, lines, spec.max_lines))
    with pack_queries.in_use(), steps.each() as step:
        keys = steps[step]
        k, next_k = (
            gather(args.k, run.key_rows(span), _KEYS_PER_STEP, spec.variant.float8)
            for span in (keys, steps.after(step))
        )
        k_t = pack_keys.as_columns(k, _KEYS_PER_STEP)(0, k.count)
        with T.serial(_KEYS_PER_STEP) as key:
            T.buffer_store(factors, run.key_factor(keys.start + key), [key])
        with T.serial(tiles) as tile:
            first = settled(tile * tile_queries)
            count = settled(minimum(tile_queries, run.count - first))
            prefetch = share_of(next_k, tile, tiles)
            multiply(q(first * heads, count * heads), k_t, into=panel_of(products), prefetch=prefetch)
            with T.serial(count) as query:
                _sum_heads(run, first + query, keys, products.buffer, query * heads, factors)


def _sum_heads(
    run: Run, query: Expr, keys: Span, products: Buffer, first_line: Expr, factors: Buffer
) -> None:
    """Stores a query's scores. Every lane is summed, so that a key's bits do not depend on its place."""
    weights = run.scoring.args.weights
    sums = T.alloc_local((_KEYS_PER_STEP,), "float32")
    with each_lane(_KEYS_PER_STEP) as key:
        T.buffer_store(sums, T.float32(0), [key])
    with T.serial(weights.shape[2]) as head:
        weight = settled(weights[(*run.token(query), head)])
        with each_lane(_KEYS_PER_STEP) as key:
            T.buffer_store(sums, sums[key] + weight * run.rectified(products[first_line + head, key]), [key])
    with each_lane(keys.stop - keys.start) as key:
        run.store_score(query, keys.start + key, sums[key] * factors[key])
