"""Attention forward on the CPU. Scores are computed transposed, so that each query has a SIMD lane."""

from dataclasses import replace
from typing import Any

import tilelang.language as T
from tilelang.cpu.language import Kernel

from attention.kernels.common.query_tiles import QueryTile, forward_tasks, forward_tile
from attention.kernels.common.signature import forward_parameters
from attention.kernels.cpu.mask_tiles import with_mask_tile
from attention.kernels.cpu.steps import gather, keys_of_step, next_keys, steps_over
from attention.kernels.specs import CpuForward
from attention.problem import MAX_HEAD_DIM, MAX_VALUE_DIM
from fused_softmax.blocks import OnlineSoftmax
from fused_softmax.blocks.cpu.columns import Columns
from fused_softmax.blocks.cpu.panels import Packer, multiply, panel_of, unpack_columns
from fused_softmax.runtime.tracing import PrimFunc, program


def forward(spec: CpuForward) -> PrimFunc:
    @program(forward_parameters(spec))
    def forward(args: Any) -> None:
        with Kernel(forward_tasks(args, spec.variant, spec.queries)) as task:
            tile = forward_tile(task, args, spec.variant, spec.queries)
            if tile.count > 0:
                _attend(spec, args, tile)

    return forward


@T.macro
def _attend(spec: CpuForward, args: Any, tile: QueryTile) -> None:
    pack, float8 = T.meta_var((Packer(spec.paired, MAX_HEAD_DIM), spec.variant.float8))
    scratch = Columns(spec.queries, spec.keys)
    out = Columns(spec.queries, MAX_VALUE_DIM).first(args.v.shape[3])

    q = pack.as_columns(gather(args.q, tile.rows, spec.queries))
    out.zero()
    state = OnlineSoftmax(scratch, tile.scoring.softmax_scale)
    for step in steps_over(tile.keys, spec.keys, tile.block_list):
        keys = keys_of_step(tile.keys, step, spec.keys, tile.block_list)
        scores = scratch.first(keys.stop - keys.start)
        k, v = [gather(tensor, tile.key_rows(keys), spec.keys, float8) for tensor in (args.k, args.v)]
        multiply(pack.along_rows(k), q, into=panel_of(scores), prefetch=v)
        scoring = with_mask_tile(spec, tile.scoring, tile.head(0), tile.positions, keys)
        replace(tile, scoring=scoring).score(scores, keys, step)
        state.update(scores)
        state.rescale(out)
        tile.apply_dropout(scores, keys)
        ahead = tile.key_rows(next_keys(tile.keys, step, spec.keys, tile.block_list))
        operands = (pack.across_rows(v).t, pack.across_lines(scores, tile.count))
        multiply(
            *operands, into=panel_of(out), accumulate=True, prefetch=gather(args.k, ahead, spec.keys, float8)
        )

    totals = tile.finish(state, out)
    unpack_columns(out, into=gather(args.out, tile.rows, spec.queries))
    tile.store_lse(out, state, totals)
