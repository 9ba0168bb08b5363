"""flash-attn's rotary embedding by itself, in plain PyTorch. It computes in float32, and rounds once."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attention.api import checks
from attention.api.stacked import check_stacked, stacked_heads
from fused_softmax.checks import check_device, check_dtype, check_floats
from fused_softmax.torch_internals import may_have_tangents

__all__ = [
    "apply_rotary",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]

_ALL = slice(None)


class _Turn(NamedTuple):
    """The rotation of `x[part]`. `cos` and `sin` have a row per token, and broadcast over the heads."""

    part: tuple[int | slice, ...]
    cos: Tensor
    sin: Tensor

    def inverse(self) -> "_Turn":
        return _Turn(self.part, self.cos, -self.sin)


class _Rotate(torch.autograd.Function):
    """Applies turns to parts of one tensor. Its gradient is the inverse turns, so it saves no activation."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, turns: list[_Turn], interleaved: bool, inplace: bool) -> Tensor:
        ctx.turns = turns
        ctx.interleaved = interleaved
        # As with flash-attn's kernel, autograd must not see the write. Callers pass leaves, and the results
        # of `split` or `unbind`, which it would refuse.
        return _turned(x.data if inplace else x.clone(), turns, interleaved)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inverses = [turn.inverse() for turn in ctx.turns]
        return _rotate(grad, inverses, ctx.interleaved, inplace=False), None, None, None


# Dynamo cannot follow a write that autograd does not see.
_rotate_in_place = torch.compiler.disable(_Rotate.apply)


def _rotate(x: Tensor, turns: list[_Turn], interleaved: bool, inplace: bool) -> Tensor:
    if may_have_tangents():
        # Forward mode and `torch.func` follow PyTorch's own operations, with the tables' tangents too.
        return _turned(x if inplace else x.clone(), turns, interleaved)
    rotate = _rotate_in_place if inplace else _Rotate.apply
    return rotate(x, turns, interleaved, inplace)


def _turned(x: Tensor, turns: list[_Turn], interleaved: bool) -> Tensor:
    """Applies the turns to x in place, and returns it."""
    for turn in turns:
        first, second = _pairs(x[turn.part], turn.cos.shape[-1], interleaved)
        new_first = torch.addcmul(first * turn.cos, second, turn.sin, value=-1)
        second.copy_(torch.addcmul(second * turn.cos, first, turn.sin))
        first.copy_(new_first)
    return x


def _pairs(x: Tensor, pairs: int, interleaved: bool) -> tuple[Tensor, Tensor]:
    """Returns views of the first and of the second element of each pair that is rotated."""
    if interleaved:
        return x[..., 0 : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]
    return x[..., :pairs], x[..., pairs : 2 * pairs]


def _turn(
    x: Tensor,
    part: tuple[int | slice, ...],
    cos: Tensor,
    sin: Tensor,
    offsets: int | Tensor,
    cu_seqlens: Tensor | None = None,
) -> _Turn:
    """Looks up the angles of the tokens of `x[part]`, which is dense, or packed by `cu_seqlens`."""
    checks.check_rank("x", x[part], checks.DENSE if cu_seqlens is None else checks.PACKED)
    _check_tables(x, cos, sin)
    if isinstance(offsets, Tensor):
        check_dtype("seqlen_offsets", offsets.dtype, (torch.int32, torch.int64))
        checks.check_rank("seqlen_offsets", offsets, ("batch",))
        checks.check_batch(
            "seqlen_offsets", len(offsets), len(x) if cu_seqlens is None else len(cu_seqlens) - 1
        )

    if cu_seqlens is not None:
        cos, sin = _rows(cos, sin, _packed_positions(len(x), cu_seqlens, offsets))
    elif isinstance(offsets, Tensor):
        cos, sin = _rows(cos, sin, offsets[:, None] + torch.arange(x.shape[1], device=x.device))
    else:
        _check_length(cos, offsets, x.shape[1])
        cos, sin = cos.narrow(0, offsets, x.shape[1]), sin.narrow(0, offsets, x.shape[1])
    dtype = torch.promote_types(x.dtype, torch.float32)
    return _Turn(part, cos[..., None, :].to(dtype), sin[..., None, :].to(dtype))


def _check_tables(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    for name, table in (("cos", cos), ("sin", sin)):
        check_floats(name, table)
        check_device(name, table, x.device)
        if table.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} gets no gradient: detach it, or use apply_rotary_emb_torch")
    if cos.dim() != 2 or sin.shape != cos.shape or 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(
            f"cos and sin must both be (positions, up to {x.shape[-1] // 2}), "
            f"not {tuple(cos.shape)} and {tuple(sin.shape)}"
        )


def _check_length(cos: Tensor, offset: int, length: int) -> None:
    if offset < 0:
        raise ValueError(f"seqlen_offsets must not be negative, but is {offset}")
    if offset + length > len(cos):
        raise ValueError(f"cos has {len(cos)} positions: extend it to {offset + length}")


def _packed_positions(total: int, cu_seqlens: Tensor, offsets: int | Tensor) -> Tensor:
    """Returns each packed token's position, or -1 for one that is outside every sequence."""
    tokens = torch.arange(total, device=cu_seqlens.device)
    positions = tokens + per_token(offsets - cu_seqlens[:-1], cu_seqlens, total)
    return torch.where((tokens >= cu_seqlens[0]) & (tokens < cu_seqlens[-1]), positions, -1)


def per_token(values: Tensor, cu_seqlens: Tensor, total: int) -> Tensor:
    """Returns its sequence's value for each of `total` packed tokens, without a host sync."""
    tokens = torch.arange(total, device=cu_seqlens.device)
    return values[torch.bucketize(tokens, cu_seqlens[1:-1].contiguous(), right=True)]


def _rows(cos: Tensor, sin: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the tables' rows. As in flash-attn, a position outside them is not rotated."""
    rows = positions.clamp(0, len(cos) - 1)
    is_inside = (rows == positions)[..., None]
    return torch.where(is_inside, cos[rows], 1), torch.where(is_inside, sin[rows], 0)


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Rotates the first `2 * pairs` elements of each head by the angles of its token's position.

    Args:
        x: (batch, seq, heads, dim), or with `cu_seqlens` (total, heads, dim).
        cos, sin: (positions, pairs).
        seqlen_offsets: The position of each sequence's first token: an integer, or (batch,).
        cu_seqlens: (batch + 1,): the boundaries of packed sequences.
        max_seqlen: With `cu_seqlens`, an upper bound on a sequence's length, which the tables must cover.
        interleaved: Pairs neighbouring elements. Otherwise element `i` pairs with element `i + pairs`.
        inplace: Writes the result into x. Only the tensor that is returned has the right gradient.
        conjugate: Rotates the other way.
    """
    check_floats("x", x)
    turn = _turn(x, (), cos, sin, seqlen_offsets, cu_seqlens)
    if cu_seqlens is not None and max_seqlen is not None:
        _check_length(cos, 0 if isinstance(seqlen_offsets, Tensor) else seqlen_offsets, max_seqlen)
    return _rotate(x, [turn.inverse() if conjugate else turn], interleaved, inplace)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """`apply_rotary`, with its arguments in another order."""
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotates q and k in place. k takes `cos_k` and `sin_k`, if they are given.

    `qkv` is (batch, seq, 3, heads, dim), or with `num_heads_q` (batch, seq, heads + 2 * kv_heads, dim).
    """
    check_floats("qkv", qkv)
    q_heads: int | slice = 0
    k_heads: int | slice = 1
    if qkv.dim() == len(checks.DENSE):
        heads, kv_heads, _ = stacked_heads(qkv, num_heads_q)
        q_heads = slice(heads)
        k_heads = slice(heads, heads + kv_heads)
    else:
        check_stacked("qkv", qkv, 3, checks.DENSE)
    q_turn = _turn(qkv, (_ALL, _ALL, q_heads), cos, sin, seqlen_offsets)
    k_turn = q_turn._replace(part=(_ALL, _ALL, k_heads))
    if cos_k is not None or sin_k is not None:
        cos_k = cos if cos_k is None else cos_k
        sin_k = sin if sin_k is None else sin_k
        k_turn = _turn(qkv, k_turn.part, cos_k, sin_k, seqlen_offsets)
    return _rotate(qkv, [q_turn, k_turn], interleaved, inplace=True)


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Rotates k in place, in a (batch, seq, 2, heads, dim) tensor."""
    check_stacked("kv", kv, 2, checks.DENSE)
    return _rotate(kv, [_turn(kv, (_ALL, _ALL, 0), cos, sin, seqlen_offsets)], interleaved, inplace=True)


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turns each pair of x's last dimension by a right angle."""
    first, second = _pairs(x, x.shape[-1] // 2, interleaved)
    return _from_pairs(-second, first, interleaved)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """The formula of `apply_rotary_emb`, in the inputs' dtype. cos and sin are ([batch,] seq, pairs)."""
    pairs = cos.shape[-1]
    cos, sin = cos[..., None, :], sin[..., None, :]
    first, second = _pairs(x, pairs, interleaved)
    rotated = _from_pairs(first * cos - second * sin, second * cos + first * sin, interleaved)
    return torch.cat([rotated, x[..., 2 * pairs :]], -1)


def _from_pairs(first: Tensor, second: Tensor, interleaved: bool) -> Tensor:
    """The inverse of `_pairs`."""
    return torch.stack([first, second], -1 if interleaved else -2).flatten(-2)
