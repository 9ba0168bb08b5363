"""Which tokens each rank holds, and how tensors travel between ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Piece:
    """A run of `length` tokens, at `start` in the whole sequence and at `offset` in its rank's shard."""

    start: int
    offset: int
    length: int

    def of(self, x: Tensor, dim: int = 1) -> Tensor:
        return x.narrow(dim, self.offset, self.length)


Sharding = list[list[Piece]]  # by rank


def contiguous(lengths: Sequence[int]) -> Sharding:
    """The sharding in which the ranks hold consecutive pieces of these lengths."""
    starts = accumulate([0, *lengths[:-1]])
    return [[Piece(start, 0, length)] for start, length in zip(starts, lengths, strict=True)]


def zigzag(total: int, ranks: int) -> Sharding:
    """The sharding with an early and a late piece for each rank, which balances causal work."""
    spans = list(pairwise(total * cut // (2 * ranks) for cut in range(2 * ranks + 1)))
    sharding = []
    for rank in range(ranks):
        early_start, early_stop = spans[rank]
        late_start, late_stop = spans[-1 - rank]
        early = Piece(early_start, offset=0, length=early_stop - early_start)
        late = Piece(late_start, offset=early.length, length=late_stop - late_start)
        sharding.append([early, late])
    return sharding


def length_of(pieces: Sequence[Piece]) -> int:
    return sum(piece.length for piece in pieces)


class Exchange:
    """Asynchronous sends and receives, started together. Each is a (rank in `group`, contiguous tensor)."""

    def __init__(
        self, group: Any, sends: Sequence[tuple[int, Tensor]], receives: Sequence[tuple[int, Tensor]]
    ) -> None:
        self._received = [tensor for _, tensor in receives]
        self._operations = [
            dist.P2POp(transfer, tensor, group=group, group_peer=peer)
            for transfer, entries in ((dist.isend, sends), (dist.irecv, receives))
            for peer, tensor in entries
            if tensor.numel()
        ]
        self._requests = dist.batch_isend_irecv(self._operations) if self._operations else []

    def wait(self) -> list[Tensor]:
        for request in self._requests:
            request.wait()
        return self._received


class Reshard(torch.autograd.Function):
    """Redistributes the tokens, in dimension 1, from one sharding to another."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, source: Sharding, target: Sharding, group: Any) -> Tensor:
        ctx.back = target, source, group
        rank = dist.get_rank(group)
        moved = x.new_empty(len(x), length_of(target[rank]), *x.shape[2:])
        peers = [peer for peer in range(len(source)) if peer != rank]
        sends = [
            (peer, piece.of(x).contiguous())
            for peer in peers
            for piece in _shared(source[rank], target[peer])
        ]
        places = [(peer, piece.of(moved)) for peer in peers for piece in _shared(target[rank], source[peer])]
        exchange = Exchange(group, sends, [(peer, x.new_empty(place.shape)) for peer, place in places])
        kept_from = _shared(source[rank], target[rank])
        kept_to = _shared(target[rank], source[rank])
        for old, new in zip(kept_from, kept_to, strict=True):
            new.of(moved).copy_(old.of(x))
        for (_, place), part in zip(places, exchange.wait(), strict=True):
            place.copy_(part)
        return moved

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return Reshard.apply(grad, *ctx.back), None, None, None


def _shared(own: Sequence[Piece], other: Sequence[Piece]) -> list[Piece]:
    """The parts of `own` that `other` also has, in the sequence's order."""
    shared = []
    for ours in own:
        for theirs in other:
            start = max(ours.start, theirs.start)
            stop = min(ours.start + ours.length, theirs.start + theirs.length)
            if start < stop:
                shared.append(Piece(start, ours.offset + start - ours.start, stop - start))
    return shared
