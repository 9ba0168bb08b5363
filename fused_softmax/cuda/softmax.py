"""softmax and log_softmax along contiguous rows."""

import math
from typing import Any

import tilelang.language as T

from fused_softmax.blocks import Fragment, FragmentLayout, OnlineSoftmax, Tile
from fused_softmax.runtime.tracing import Buffer, Expr, PrimFunc, program
from fused_softmax.specs import CudaSoftmax


def softmax(spec: CudaSoftmax) -> PrimFunc:
    rows, cols, x_stride, out_stride = T.dynamic("rows, cols, x_stride, out_stride", "int64")
    parameters = {
        "x": T.StridedTensor((rows, cols), (x_stride, 1), spec.dtype),
        "out": T.StridedTensor((rows, cols), (out_stride, 1), spec.out_dtype),
    }

    def tile(tensor: Buffer, block: Expr, step: Expr) -> Tile:
        return Tile(tensor, (T.int64(spec.rows) * block, step * spec.cols), vector=spec.vector)

    @program(parameters, {"tl.disable_safe_memory_legalize": True})  # a Tile checks its own bounds
    def softmax(args: Any) -> None:
        with T.Kernel(T.cast(T.ceildiv(rows, spec.rows), "int32"), threads=spec.threads) as block:
            T.assume(x_stride % spec.vector == 0)
            T.assume(out_stride % spec.vector == 0)
            steps = T.ceildiv(cols, spec.cols) if spec.streams else 1
            scores = Fragment(_layout(spec))
            state = OnlineSoftmax(scores)
            for step in T.serial(steps):
                scores.load(tile(args.x, block, step), fill=-math.inf)
                kept = Fragment(scores.layout) if spec.log else scores
                if spec.log:
                    scores.copy_to(kept)
                state.update(kept)
            totals = state.finish(empty_is_nan=True)

            for step in T.serial(steps):
                if spec.streams:
                    scores.load(tile(args.x, block, step))
                if spec.log:
                    # Two subtractions: a large shift would swallow log_sum if they were added first.
                    scores.shift_rows(state.shift)
                    scores.shift_rows(totals.log_sum)
                else:
                    if spec.streams:
                        scores.exp_diff(state.shift)
                    scores.scale_rows(totals.normaliser)
                scores.store(tile(args.out, block, step))

    return softmax


def _layout(spec: CudaSoftmax) -> FragmentLayout:
    if spec.layout == "coalesced":
        return FragmentLayout(
            spec.rows, spec.cols, spec.threads, rows_per_lane=1, row_jump=1, run=spec.vector
        )
    return getattr(FragmentLayout, spec.layout)(spec.rows, spec.cols, spec.threads)
