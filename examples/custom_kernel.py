"""A kernel of your own from the blocks: the LSE of each row over a causal window, in one pass.

It runs on a GPU if there is one, and otherwise in the emulator.
"""

from typing import Any

import tilelang.language as T
import torch

import fused_softmax
from fused_softmax.blocks import Band, Bounds, Fragment, FragmentLayout, OnlineSoftmax, Span, Tile, kernel

LAYOUT = FragmentLayout.split_rows(rows=8, cols=32, lanes=32)
WINDOW = 50

rows, cols = T.dynamic("rows, cols")
Matrix: Any = T.Tensor((rows, cols), "float32")
Vector: Any = T.Tensor((rows,), "float32")


@kernel
def window_lse(x: Matrix, lse: Vector) -> None:
    with T.Kernel(T.ceildiv(rows, LAYOUT.rows), threads=LAYOUT.lanes) as block:
        top = block * LAYOUT.rows
        mask = Bounds(cols=cols) & Band(left=WINDOW, right=0)
        scores = Fragment(LAYOUT)
        state = OnlineSoftmax(scores)

        steps = mask.narrow(Span(top, top + LAYOUT.rows), Span(0, cols)).tiles(LAYOUT.cols)
        for step in T.serial(steps.start, steps.stop):  # tiles outside the window are never read
            corner = (top, step * LAYOUT.cols)
            scores.load(Tile(x, corner))
            scores.scale_and_mask(mask=mask, origin=corner)
            state.update(scores)

        scores.store_row_values(state.finish().lse, lse, (top,))


def main() -> None:
    print(f"The lane that owns each element of a tile:\n{LAYOUT}\n")
    on_gpu = torch.cuda.is_available()
    x = torch.randn(203, 203, device="cuda" if on_gpu else "cpu")
    lse = torch.full_like(x[0], torch.nan)
    fused_softmax.launch(window_lse, x, lse)

    keeps = torch.ones_like(x, dtype=torch.bool).tril().triu(-WINDOW)
    torch.testing.assert_close(lse, x.masked_fill(~keeps, -torch.inf).logsumexp(-1))
    print(f"It matches PyTorch, {'on the GPU' if on_gpu else 'in the emulator'}.")


if __name__ == "__main__":
    main()
