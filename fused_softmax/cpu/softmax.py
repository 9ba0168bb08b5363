"""softmax and log_softmax along contiguous rows."""

from typing import Any

import tilelang.language as T
from tilelang.cpu.language import Kernel

from fused_softmax.blocks import OnlineSoftmax
from fused_softmax.blocks.scalars import tiles_in
from fused_softmax.cpu.rows import Addresses, Rows
from fused_softmax.cpu.storage import stored_as
from fused_softmax.runtime.tracing import Buffer, Expr, PrimFunc, program
from fused_softmax.specs import CpuSoftmax


def softmax(spec: CpuSoftmax) -> PrimFunc:
    rows, cols, x_stride, out_stride = T.dynamic("rows, cols, x_stride, out_stride", "int64")
    parameters = {
        "x": T.StridedTensor((rows, cols), (x_stride, 1), stored_as(spec.dtype)),
        "out": T.StridedTensor((rows, cols), (out_stride, 1), stored_as(spec.out_dtype)),
        "rows_per_task": T.int64(),
    }

    def at(tensor: Buffer, row: Expr, step: Expr) -> Addresses:
        return lambda _: T.address_of(tensor[row, step * spec.chunk])

    def chunk(scratch: Rows, args: Any, row: Expr, step: Expr) -> Rows:
        count = T.min(cols - step * spec.chunk, spec.chunk)
        next_read = at(args.x, T.min(row + 1, rows - 1), step)
        return scratch.reading(count, at(args.x, row, step), next_read, at(args.out, row, step))

    @program(parameters)
    def softmax(args: Any) -> None:
        with Kernel(tiles_in(rows, args.rows_per_task)) as task:
            scratch = Rows(1, spec.chunk)
            steps = tiles_in(cols, spec.chunk)
            for row in T.serial(task * args.rows_per_task, T.min((task + 1) * args.rows_per_task, rows)):
                state = OnlineSoftmax(scratch)
                for step in T.serial(steps):
                    state.update(chunk(scratch, args, row, step))
                totals = state.finish(empty_is_nan=True)

                for step in T.serial(steps):
                    scores = chunk(scratch, args, row, step)
                    if spec.log:
                        scores.store_source_minus(at(args.out, row, step), state.shift, totals.log_sum)
                    else:
                        if steps > 1:
                            scores.exp_diff(state.shift)
                        scores.store_scaled(at(args.out, row, step), totals.normaliser)

    return softmax
