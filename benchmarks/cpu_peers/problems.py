"""The work that every side is given. Each process draws the same values for itself."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Attention:
    """Attention whose result is (batch, queries, heads, dim)."""

    batch: int
    heads: int
    queries: int
    keys: int
    dim: int
    causal: bool = False  # only with as many queries as keys

    def __str__(self) -> str:
        lengths = f"{self.queries} queries on {self.keys} keys"
        if self.queries == self.keys:
            lengths = f"length {self.keys}"
        return f"{self.batch} x {self.heads} heads, {lengths}, dim {self.dim}"

    def tensors(self, dtype: torch.dtype) -> list[Tensor]:
        """Returns Q, K and V, each (batch, length, heads, dim)."""
        lengths = (self.queries, self.keys, self.keys)
        return _random([(self.batch, length, self.heads, self.dim) for length in lengths], dtype)

    def tensors_by_head(self, dtype: torch.dtype) -> list[Tensor]:
        """Returns the same values, each (batch, heads, length, dim) and contiguous."""
        return [x.transpose(1, 2).contiguous() for x in self.tensors(dtype)]


@dataclass(frozen=True)
class Softmax:
    """The softmax of each row."""

    rows: int
    columns: int

    def __str__(self) -> str:
        return f"{self.rows} x {self.columns}"

    def logits(self, dtype: torch.dtype) -> Tensor:
        return _random([(self.rows, self.columns)], dtype)[0]


def _random(shapes: list[tuple[int, ...]], dtype: torch.dtype) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
