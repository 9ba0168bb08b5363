"""Queries stay, and keys and values go round the ranks. The next shard travels while one is computed."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from attention import ops
from attention.api.arguments import Options, Window, dense_problem
from attention.api.distributed.shards import Exchange, Piece, Reshard, Sharding, contiguous, length_of, zigzag
from attention.options import UNBOUNDED, Lengths
from attention.problem import Problem, arguments_of, shift_scale
from fused_softmax.checks import check_choice
from fused_softmax.torch_internals import is_transformed


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    layout: str = "contiguous",
    deterministic: bool = False,
    return_lse: bool = False,
) -> Any:
    """Computes `flash_attn_func` over one sequence that is sharded across the ranks of a process group.

    Each rank passes its own tokens and gets their results. All ranks must call it together, and likewise its
    backward pass. See docs/distributed.md.

    Args:
        q: This rank's queries, (batch, tokens, heads, dim).
        k, v: This rank's keys and values, (batch, tokens, kv_heads, dim or v_dim).
        group: A `torch.distributed` process group. None means the default group.
        softmax_scale, causal, window_size, softcap: As in `flash_attn_func`, over the whole sequence.
        layout: Which tokens rank `r` of `n` holds. With "contiguous" it is the `r`th run of tokens, and the
            runs may have any lengths. With "zigzag" it is chunks `r` and `2n - 1 - r` of `2n` equal chunks.
        deterministic, return_lse: As in `flash_attn_func`.

    Returns:
        This rank's `out`, which is (batch, tokens, heads, v_dim), or `(out, lse)` with `return_lse`.

    Raises:
        RuntimeError: This process is not in `group`.
        ValueError: The ranks disagree about a shape, the dtype, the mask or the layout. All of them raise it.
        NotImplementedError: An input is a DTensor, or the call is under `torch.func`, `torch.export` or
            `torch.jit.trace`.

    Example:
        >>> import torch
        >>> import torch.distributed as dist
        >>> from attention import ring_attention
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # a ring of one
        >>> q, k, v = torch.randn(3, 1, 100, 4, 64)
        >>> ring_attention(q, k, v, causal=True).shape
        torch.Size([1, 100, 4, 64])
        >>> dist.destroy_process_group()
    """
    if not dist.is_initialized() or dist.get_rank(group) < 0:
        raise RuntimeError("this process is not in group: call torch.distributed.init_process_group first")
    check_choice("layout", layout, ("contiguous", "zigzag"))
    if is_transformed() or any(type(x).__name__ == "DTensor" for x in (q, k, v)):
        raise NotImplementedError(
            "ring_attention takes no DTensor, and runs under none of torch.func, torch.export and "
            "torch.jit.trace: call it outside them, on each rank's plain tensors"
        )
    options = Options(softmax_scale, causal, window_size, softcap, deterministic=deterministic)
    problem = dense_problem(options, q, k, v)
    given = balanced = _sharding_of(problem, layout, group)
    tensors: tuple[Tensor, ...] = problem.q, problem.k, problem.v
    is_one_sided = (problem.mask.left == UNBOUNDED) != (problem.mask.right == UNBOUNDED)
    if layout == "contiguous" and is_one_sided and len(given) > 1:
        balanced = zigzag(sum(map(length_of, given)), len(given))
        tensors = tuple(Reshard.apply(x, given, balanced, group) for x in tensors)
    ring = _Ring(problem._replace(q=q.new_empty(0), k=k.new_empty(0), v=v.new_empty(0)), balanced, group)
    out, lse = _RingAttention.apply(*tensors, ring)
    if balanced is not given:
        out = Reshard.apply(out, balanced, given, group)
        lse = Reshard.apply(lse.mT, balanced, given, group).mT if return_lse else lse
    return (out, lse) if return_lse else out


def _sharding_of(problem: Problem, layout: str, group: Any) -> Sharding:
    """Every rank sees the same sizes, so all refuse together and none is left waiting."""
    q, k, v, mask = problem.q, problem.k, problem.v, problem.mask
    shared = [len(q), *q.shape[2:], *v.shape[2:], torch.finfo(q.dtype).eps, mask.left, mask.right]
    own = q.new_tensor([q.shape[1], k.shape[1], *shared, layout == "zigzag"], dtype=torch.float64)
    gathered = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
    dist.all_gather(gathered, own, group)
    sizes = torch.stack(gathered).tolist()
    lengths = [int(each[0]) for each in sizes]
    if any(each[0] != each[1] or each[2:] != sizes[0][2:] for each in sizes):
        raise ValueError(
            "q and k must have one length on each rank, and all ranks the same batch, heads, dim, "
            "dtype, causal, window_size and layout"
        )
    if layout == "contiguous":
        return contiguous(lengths)
    if len(set(lengths)) > 1 or lengths[0] % 2:
        raise ValueError(
            f"layout 'zigzag' needs one even length on all ranks, not {lengths}: pad the sequence"
        )
    return zigzag(sum(lengths), len(lengths))


@dataclass(frozen=True)
class _Ring:
    options: Problem
    sharding: Sharding
    group: Any

    def steps(self, k: Tensor, v: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Each rank's keys and values in turn, from our own on."""
        rank, ranks = dist.get_rank(self.group), len(self.sharding)
        for step in range(ranks):
            owner = (rank - step) % ranks
            exchange = self.pass_on(owner, k, v) if step + 1 < ranks else None
            yield owner, k, v
            k, v = exchange.wait() if exchange else (k, v)

    def pass_on(self, owner: int, *tensors: Tensor) -> Exchange:
        """Sends what belongs to `owner` to the next rank, and receives what belongs to the one before."""
        rank, ranks, length = (
            dist.get_rank(self.group),
            len(self.sharding),
            length_of(self.sharding[owner - 1]),
        )
        sends = [((rank + 1) % ranks, x.contiguous()) for x in tensors]
        receives = [((rank - 1) % ranks, x.new_empty(len(x), length, *x.shape[2:])) for x in tensors]
        return Exchange(self.group, sends, receives)

    def problems(self, owner: int, q: Tensor, k: Tensor, v: Tensor) -> Iterator[tuple[Piece, Piece, Any]]:
        """An op's arguments for each of our pieces and each of `owner`'s that it sees."""
        mask = self.options.mask
        for queries in self.sharding[dist.get_rank(self.group)]:
            for keys in self.sharding[owner]:
                lead = queries.start + queries.length - keys.start - keys.length
                left, right = min(mask.left - lead, UNBOUNDED), min(mask.right + lead, UNBOUNDED)
                if queries.length and keys.length and left > -queries.length and right > -keys.length:
                    problem = self.options._replace(lengths=Lengths(queries.length, keys.length))
                    own = dict(q=queries.of(q), k=keys.of(k), v=keys.of(v), left=left, right=right)
                    yield queries, keys, arguments_of(problem) | own


def _merged(out: Tensor, log_sum: Tensor, shift: Tensor, piece: Any, scale: float) -> tuple[Tensor, ...]:
    """The first three, with the results of attention to one more piece."""
    piece_out, _, piece_shift, normaliser = piece
    is_empty = normaliser == 0
    shifts = torch.stack([shift, piece_shift.masked_fill(is_empty, -torch.inf)])
    log_sums, highest = torch.stack([log_sum, -normaliser.log().masked_fill(is_empty, 0)]), shifts.amax(0)
    lses = (shifts - highest.masked_fill(highest == -torch.inf, 0)) * scale + log_sums
    return *ops.merge(outs=torch.stack([out, piece_out]), lses=lses), highest


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, ring: _Ring) -> tuple[Tensor, Tensor]:
        out = q.new_zeros((*q.shape[:3], v.shape[3]), dtype=torch.float32)
        # The LSE is `shift * scale + log_sum`. As one number, it would lose the sum beside a large score.
        shift, log_sum = (out.new_full((len(q), q.shape[2], q.shape[1]), -torch.inf) for _ in range(2))
        scale = shift_scale(ring.options)
        for owner, *kv in ring.steps(k, v):
            for queries, _, problem in ring.problems(owner, q, *kv):
                so_far = queries.of(out), queries.of(log_sum, 2), queries.of(shift, 2)
                for total, merged in zip(
                    so_far, _merged(*so_far, ops.attention(**problem), scale), strict=True
                ):
                    total.copy_(merged)
        out, shift, ctx.ring = out.to(q.dtype), shift.masked_fill(shift == -torch.inf, 0), ring
        lse, normaliser = shift * scale + log_sum, (-log_sum).exp().masked_fill(log_sum == -torch.inf, 0)
        ctx.save_for_backward(q, k, v, out, lse, shift, normaliser)
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor, dlse: Tensor) -> tuple[Tensor | None, ...]:
        """A shard's gradients follow it round the ring, a step behind, and so arrive back at its owner."""
        (q, k, v, out, lse, shift, normaliser), ring = ctx.saved_tensors, ctx.ring
        per_query = dict(dlse=dlse, lse=lse, shift=shift, normaliser=normaliser)
        dq = torch.zeros_like(q, dtype=torch.float32)
        exchange: Exchange | None = None
        for owner, *kv in ring.steps(k, v):
            sums = [x.new_zeros(x.shape, dtype=torch.float32) for x in kv]
            for queries, keys, problem in ring.problems(owner, q, *kv):
                own = {name: queries.of(x, 2).contiguous() for name, x in per_query.items()}
                own |= dict(out=queries.of(out), dout=queries.of(dout))
                grads = ops.attention_backward(**problem, **own, record="", learned="", has_all_keys=False)
                for total, grad in zip((queries.of(dq), *map(keys.of, sums)), grads, strict=False):
                    total += grad
            if exchange:
                sums = [earlier.add_(own) for earlier, own in zip(exchange.wait(), sums, strict=True)]
            exchange = ring.pass_on(owner, *sums) if len(ring.sharding) > 1 else None
        return *(grad.to(q.dtype) for grad in (dq, *(exchange.wait() if exchange else sums))), None
