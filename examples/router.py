"""A top-2 mixture-of-experts router from the blocks, for up to 64 experts.

Each token gets its two likeliest experts under softmax(logits + bias), and their weights, which add up to 1.
Each expert gets its total probability over the tokens, which the load-balancing loss needs.
It runs on a GPU if there is one, and otherwise in the emulator.
"""

from typing import Any

import tilelang.language as T
import torch
from torch import Tensor

import fused_softmax
from fused_softmax.blocks import Bounds, Fragment, FragmentLayout, OnlineSoftmax, Tile, kernel

LAYOUT = FragmentLayout.coalesced(rows=32, cols=64, lanes=128)  # four lanes per token

tokens, experts = T.dynamic("tokens, experts")
Logits: Any = T.Tensor((tokens, experts), "float32")
PerExpert: Any = T.Tensor((experts,), "float32")
Choices: Any = T.Tensor((tokens, 2), "int32")
Weights: Any = T.Tensor((tokens, 2), "float32")


@kernel
def router_kernel(
    logits: Logits, bias: PerExpert, choices: Choices, weights: Weights, load: PerExpert
) -> None:
    with T.Kernel(T.ceildiv(tokens, LAYOUT.rows), threads=LAYOUT.lanes) as block:
        top = block * LAYOUT.rows
        real, corner = Bounds(tokens, experts), (top, 0)
        p, biases = Fragment(LAYOUT), Fragment(LAYOUT)
        p.load(Tile(logits, corner), fill=-T.infinity("float32"))
        biases.load(Tile.row_vector(bias))
        p.add(biases)

        first, second = p.row_top_k(2, real, corner)  # of the scores: small probabilities would tie at 0
        for slot in p.each_slot():
            ratio = T.exp(second.values[slot] - first.values[slot])
            first.values[slot] = 1 / (1 + ratio)
            second.values[slot] = ratio / (1 + ratio)
        for rank, pick in [(0, first), (1, second)]:
            p.store_row_values(pick.columns, choices, (top, rank), axis=0)
            p.store_row_values(pick.values, weights, (top, rank), axis=0)

        state = OnlineSoftmax(p)
        state.update(p)
        p.scale_rows(state.finish().normaliser)
        p.column_sum(real, corner).atomic_add(Tile.row_vector(load))


def route(logits: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the choices and the weights, (tokens, 2), and the experts' load."""
    count, width = logits.shape
    if not 2 <= width <= LAYOUT.cols:
        raise ValueError(f"logits has {width} experts, and the kernel's tile holds 2 to {LAYOUT.cols}")
    choices = logits.new_empty((count, 2), dtype=torch.int32)
    weights = logits.new_empty((count, 2))
    load = logits.new_zeros(width)
    if count > 0:
        fused_softmax.launch(router_kernel, logits.contiguous(), bias.contiguous(), choices, weights, load)
    return choices, weights, load


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    logits, bias = torch.randn(100, 60, device=device), torch.randn(60, device=device)
    choices, weights, load = route(logits, bias)

    p = (logits + bias).softmax(-1)
    best = p.topk(2)
    torch.testing.assert_close(choices.long(), best.indices)
    torch.testing.assert_close(weights, best.values / best.values.sum(-1, keepdim=True))
    torch.testing.assert_close(load, p.sum(0))
    print("It matches PyTorch.")


if __name__ == "__main__":
    main()
