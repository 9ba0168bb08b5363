"""The parameters of an attention program, and the part of them that one task works on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from attention.specs import Variant
from fused_softmax.blocks import Band, Bounds, Mask, Span
from fused_softmax.blocks.scalars import minimum, quotient, remainder
from fused_softmax.blocks.scores import Scores
from fused_softmax.runtime.tracing import Expr, settled


def forward_parameters(variant: Variant, dim: Expr, stored_as: Callable[[str], str] = str) -> dict[str, Any]:
    batch, queries, keys, heads, kv_heads = T.dynamic("batch, queries, keys, heads, kv_heads", "int32")

    def tensor(name: str, shape: tuple[Expr, ...], dtype: str = variant.dtype) -> Any:
        strides = [T.dynamic(f"{name}_stride{axis}", "int64") for axis in range(len(shape) - 1)]
        return T.StridedTensor(shape, (*strides, 1), stored_as(dtype))

    return {
        "q": tensor("q", (batch, queries, heads, dim)),
        "k": tensor("k", (batch, keys, kv_heads, dim)),
        "v": tensor("v", (batch, keys, kv_heads, dim)),
        "out": tensor("out", (batch, queries, heads, dim)),
        "lse": tensor("lse", (batch, heads, queries), "float32"),
        "scale": T.float32(),
        "left": T.int32(),
        "right": T.int32(),
    }


@dataclass(frozen=True)
class QueryTile:
    """Up to `size` queries of one head, and how they score the keys."""

    args: Any
    variant: Variant
    batch: Expr
    head: Expr
    kv_head: Expr
    rows: Span

    @staticmethod
    def count(args: Any, size: int) -> Expr:
        batch, queries, heads, _ = args.q.shape
        return batch * heads * quotient(queries + size - 1, size)

    @classmethod
    def numbered(cls, index: Expr, args: Any, variant: Variant, size: int) -> "QueryTile":
        """Neighbours share their keys, and a head's last tile, the longest if causal, comes first."""
        _, queries, heads, _ = args.q.shape
        tiles = quotient(queries + size - 1, size)
        start, rest = settled((tiles - 1 - remainder(index, tiles)) * size), quotient(index, tiles)
        rows = Span(start, settled(minimum(start + size, queries)))
        batch, head = settled(quotient(rest, heads)), settled(remainder(rest, heads))
        return cls(
            args, variant, batch, head, settled(quotient(head, quotient(heads, args.k.shape[2]))), rows
        )

    @property
    def mask(self) -> Mask:
        queries, keys = self.args.q.shape[1], self.args.k.shape[1]
        return Bounds(cols=keys) & Band(self.args.left, self.args.right, offset=keys - queries)

    @property
    def visible_keys(self) -> Span:
        return self.mask.narrow(self.rows, Span(0, self.args.k.shape[1]))

    @property
    def softmax_scale(self) -> Expr:
        """What `prepare` leaves for the online softmax to apply."""
        return 1.0 if self.variant.scales_first else self.args.scale

    @T.inline
    def prepare(self, scores: Scores, keys: Span) -> None:
        """Turns q k^T into the softmax's input. Only a tile on a boundary pays for the mask."""
        if self.variant.scales_first:
            scores.scale_and_mask(self.args.scale)
        if not self.mask.keeps_all(self.rows, keys):
            scores.scale_and_mask(mask=self.mask, origin=(self.rows.start, keys.start))
