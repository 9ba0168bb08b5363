"""Queries stay, and keys and values go round the ranks. The next shard travels while one is computed."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from attention import ops
from attention.api.arguments import Options, Window, dense_problem
from attention.api.distributed.shards import Exchange, Piece, Reshard, Sharding, contiguous, length_of, zigzag
from attention.options import UNBOUNDED, Lengths
from attention.problem import Problem, arguments_of, shift_scale
from fused_softmax.checks import check_choice
from fused_softmax.runtime.pytorch.refusal import is_dtensor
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
    if is_transformed() or any(is_dtensor(x) for x in (q, k, v)):
        raise NotImplementedError(
            "ring_attention takes no DTensor, and runs under none of torch.func, torch.export and "
            "torch.jit.trace: call it outside them, on each rank's plain tensors"
        )
    options = Options(
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        deterministic=deterministic,
    )
    problem = dense_problem(options, q, k, v)
    given = balanced = _sharding_of(problem, layout, group)
    tensors: tuple[Tensor, ...] = problem.q, problem.k, problem.v
    is_one_sided = (problem.mask.left == UNBOUNDED) != (problem.mask.right == UNBOUNDED)
    if layout == "contiguous" and is_one_sided and len(given) > 1:  # the last rank would do most of the work
        balanced = zigzag(sum(map(length_of, given)), len(given))
        tensors = tuple(Reshard.apply(x, given, balanced, group) for x in tensors)
    ring = _Ring(problem._replace(q=q.new_empty(0), k=k.new_empty(0), v=v.new_empty(0)), balanced, group)
    out, lse = _RingAttention.apply(*tensors, ring)
    if balanced is not given:
        out = Reshard.apply(out, balanced, given, group)
        if return_lse:
            lse = Reshard.apply(lse.mT, balanced, given, group).mT
    return (out, lse) if return_lse else out


def _sharding_of(problem: Problem, layout: str, group: Any) -> Sharding:
    """Gathers the ranks' lengths. All see the same sizes, so all refuse together and none is left waiting."""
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
    """This rank's view of the ring. `options` is the call's problem, without its tensors."""

    options: Problem
    sharding: Sharding
    group: Any

    def steps(self, k: Tensor, v: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Yields each rank with its keys and values, from our own on. The next ones travel meanwhile."""
        rank = dist.get_rank(self.group)
        ranks = len(self.sharding)
        for step in range(ranks):
            owner = (rank - step) % ranks
            exchange = self.pass_on(owner, k, v) if step + 1 < ranks else None
            yield owner, k, v
            if exchange is not None:
                k, v = exchange.wait()

    def pass_on(self, owner: int, *tensors: Tensor) -> Exchange:
        """Sends what belongs to `owner` to the next rank, and receives what belongs to the one before."""
        rank = dist.get_rank(self.group)
        ranks = len(self.sharding)
        length = length_of(self.sharding[owner - 1])
        sends = [((rank + 1) % ranks, x.contiguous()) for x in tensors]
        receives = [((rank - 1) % ranks, x.new_empty(len(x), length, *x.shape[2:])) for x in tensors]
        return Exchange(self.group, sends, receives)

    def problems(self, owner: int, q: Tensor, k: Tensor, v: Tensor) -> Iterator[tuple[Piece, Piece, Problem]]:
        """Yields each of our pieces of queries, each of `owner`'s keys that it sees, and their problem."""
        mask = self.options.mask
        for queries in self.sharding[dist.get_rank(self.group)]:
            for keys in self.sharding[owner]:
                # A kernel aligns the ends of the two pieces, so the band moves by the distance between them.
                lead = queries.start + queries.length - keys.start - keys.length
                left = min(mask.left - lead, UNBOUNDED)
                right = min(mask.right + lead, UNBOUNDED)
                if queries.length and keys.length and left > -queries.length and right > -keys.length:
                    problem = self.options._replace(
                        q=queries.of(q),
                        k=keys.of(k),
                        v=keys.of(v),
                        lengths=Lengths(queries.length, keys.length),
                        mask=mask._replace(left=left, right=right),
                    )
                    yield queries, keys, problem


class _Totals(NamedTuple):
    """The results over the keys so far. The LSE is `shift * scale + log_sum`.

    As one number, it would lose the sum beside a large score.
    """

    out: Tensor
    shift: Tensor
    log_sum: Tensor

    def of(self, queries: Piece) -> "_Totals":
        return _Totals(queries.of(self.out), queries.of(self.shift, 2), queries.of(self.log_sum, 2))

    def merge(self, piece: ops.Results, scale: float) -> None:
        """Takes in, in place, the results of attention to one more piece of keys."""
        is_empty = piece.normaliser == 0
        shifts = torch.stack([self.shift, piece.shift.masked_fill(is_empty, -torch.inf)])
        log_sums = torch.stack([self.log_sum, -piece.normaliser.log().masked_fill(is_empty, 0)])
        max_shift = shifts.amax(0)
        lses = (shifts - max_shift.masked_fill(max_shift == -torch.inf, 0)) * scale + log_sums
        out, log_sum = ops.merge(outs=torch.stack([self.out, piece.out]), lses=lses)
        self.out.copy_(out)
        self.shift.copy_(max_shift)
        self.log_sum.copy_(log_sum)


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, ring: _Ring) -> tuple[Tensor, Tensor]:
        batch, tokens, heads, _ = q.shape
        totals = _Totals(
            out=q.new_zeros((batch, tokens, heads, v.shape[3]), dtype=torch.float32),
            shift=q.new_full((batch, heads, tokens), -torch.inf, dtype=torch.float32),
            log_sum=q.new_full((batch, heads, tokens), -torch.inf, dtype=torch.float32),
        )
        scale = shift_scale(ring.options)
        for owner, owner_k, owner_v in ring.steps(k, v):
            for queries, _, problem in ring.problems(owner, q, owner_k, owner_v):
                totals.of(queries).merge(ops.Results(*ops.attention(**arguments_of(problem))), scale)

        out = totals.out.to(q.dtype)
        shift = totals.shift.masked_fill(totals.shift == -torch.inf, 0)
        lse = shift * scale + totals.log_sum
        normaliser = (-totals.log_sum).exp().masked_fill(totals.log_sum == -torch.inf, 0)
        ctx.ring = ring
        ctx.save_for_backward(q, k, v, out, lse, shift, normaliser)
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor, dlse: Tensor) -> tuple[Tensor | None, ...]:
        return *_RingGradients.apply(ctx.ring, dout, dlse, *ctx.saved_tensors), None


class _RingGradients(torch.autograd.Function):
    """The backward pass, as a node that refuses a derivative.

    `once_differentiable` would not do: its node is not linked to q, k and v, so `autograd.grad` skips it.
    """

    @staticmethod
    def forward(ctx: Any, ring: _Ring, dout: Tensor, dlse: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        """A shard's gradients follow it round the ring, a step behind, and so arrive back at its owner."""
        q, k, v, *saved = tensors
        dq = torch.zeros_like(q, dtype=torch.float32)
        exchange: Exchange | None = None
        for owner, owner_k, owner_v in ring.steps(k, v):
            dk = owner_k.new_zeros(owner_k.shape, dtype=torch.float32)
            dv = owner_v.new_zeros(owner_v.shape, dtype=torch.float32)
            for queries, keys, problem in ring.problems(owner, q, owner_k, owner_v):
                grads = _piece_gradients(problem, queries, ops.Results(*saved), dout, dlse)
                queries.of(dq).add_(grads.dq)
                keys.of(dk).add_(grads.dk)
                keys.of(dv).add_(grads.dv)
            if exchange is not None:
                earlier_dk, earlier_dv = exchange.wait()
                dk = earlier_dk.add_(dk)
                dv = earlier_dv.add_(dv)
            if len(ring.sharding) > 1:
                exchange = ring.pass_on(owner, dk, dv)
        if exchange is not None:
            dk, dv = exchange.wait()
        return dq.to(q.dtype), dk.to(q.dtype), dv.to(q.dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise NotImplementedError("ring_attention has no second derivative: use flash_attn_func")


def _piece_gradients(
    problem: Problem, queries: Piece, results: ops.Results, dout: Tensor, dlse: Tensor
) -> ops.Gradients:
    """Differentiates one piece's problem. The other tensors are for all of this rank's queries."""

    def rows(x: Tensor) -> Tensor:
        return queries.of(x, 2).contiguous()

    own = ops.Results(
        queries.of(results.out), rows(results.lse), rows(results.shift), rows(results.normaliser)
    )
    arguments = ops.backward_arguments(
        arguments_of(problem), own, queries.of(dout), rows(dlse), has_all_keys=False
    )
    return ops.Gradients(*ops.attention_backward(**arguments))
