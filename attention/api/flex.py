"""PyTorch's `flex_attention`."""

from typing import Any

import torch
from torch import Tensor

from attention.api.arguments import NEVER_DECODE, Options, dense_problem, run
from attention.api.sdpa import NAMES, heads_first, laid_out_like
from attention.mods.tracing import Mod
from attention.problem import EMPTY, FULL, LARGEST_TILE, PARTIAL, Problem, shift_scale
from fused_softmax.checks import check_tensor


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Mod | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: dict[str, Any] | None = None,
    *,
    return_aux: Any = None,
) -> Any:
    """Computes PyTorch's `flex_attention` with our kernels, and needs no `torch.compile`.

    It is block-sparse: the empty blocks of `block_mask` are skipped, its full blocks are not masked, and its
    `mask_mod` is evaluated in the partial ones. docs/variants.md lists what a mod may do.

    Args:
        query: (batch, heads, queries, dim).
        key: (batch, kv_heads, keys, dim).
        value: (batch, kv_heads, keys, v_dim).
        score_mod: A function `(score, b, h, q_idx, kv_idx) -> score`, which is compiled into the kernel.
        block_mask: A `BlockMask` from PyTorch's `create_block_mask`. Its blocks may have any size, and
            multiples of 128 are fastest.
        scale: The factor on the scores. None means `dim ** -0.5`.
        enable_gqa: Allows `heads` to be any multiple of `kv_heads`.
        return_lse: Also returns the log-sum-exp: float32, (batch, heads, queries).
        kernel_options: Has no effect, because it tunes PyTorch's own kernels.
        return_aux: PyTorch's `AuxRequest`, which asks for `lse`, `max_scores` or both.

    Returns:
        `out`, which is (batch, heads, queries, v_dim); `(out, lse)` with `return_lse`; or
        `(out, AuxOutput)` with `return_aux`.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: Shapes or devices disagree, `block_mask` was made for other sizes, or both `return_lse`
            and `return_aux` are given.

    Example:
        >>> import torch
        >>> from attention import flex_attention
        >>> q, k, v = torch.randn(3, 1, 4, 100, 64)
        >>> out = flex_attention(q, k, v, score_mod=lambda score, b, h, q_idx, kv_idx: score * 2)
        >>> torch.allclose(out, flex_attention(q * 2, k, v), atol=1e-5)
        True
    """
    for name, tensor in zip(NAMES, (query, key, value), strict=True):
        check_tensor(name, tensor)
        if tensor.dim() != 4:
            raise ValueError(f"{name} must be (batch, heads, seq, dim), not {tuple(tensor.shape)}")
    if return_lse and return_aux is not None:
        raise ValueError("return_lse and return_aux both ask for the LSE: pass one of them")
    tensors = heads_first(query, key, value, enable_gqa)[0]
    options = Options(softmax_scale=scale, score_mod=score_mod, names=NAMES)
    if block_mask is None:
        problem = dense_problem(options, **tensors)
    else:
        problem = _block_sparse_problem(options, block_mask, tensors)

    wants_max = return_aux is not None and return_aux.max_scores
    if wants_max:
        out, lse, shift, _ = run(problem, num_splits=NEVER_DECODE)  # the decode kernel returns no shift
        max_scores = (shift * shift_scale(problem)).masked_fill(lse == -torch.inf, -torch.inf)
    else:
        out, lse = run(problem)
        max_scores = None
    out = laid_out_like(query, out)
    if return_aux is None:
        return (out, lse) if return_lse else out
    from torch.nn.attention.flex_attention import AuxOutput

    return out, AuxOutput(lse if return_aux.lse else None, max_scores)


def _block_sparse_problem(options: Options, block_mask: Any, tensors: dict[str, Tensor]) -> Problem:
    q = tensors["q"]
    blocks = _table_of(block_mask, q, tensors["k"])
    rows, cols = block_mask.BLOCK_SIZE

    def within_blocks(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        kind = blocks.expand(q.shape[0], q.shape[2], -1, -1)[b, h, q_idx // rows, kv_idx // cols]
        return (kind == FULL) | ((kind == PARTIAL) & block_mask.mask_mod(b, h, q_idx, kv_idx))

    # A tile that lies across several blocks must look up each score's block.
    tiles_straddle = rows % LARGEST_TILE != 0 or cols % LARGEST_TILE != 0
    mask_mod = within_blocks if tiles_straddle and blocks.numel() else block_mask.mask_mod
    problem = dense_problem(options._replace(mask_mod=mask_mod), **tensors)
    return problem._replace(mask=problem.mask._replace(blocks=blocks, block_queries=rows, block_keys=cols))


def _table_of(block_mask: Any, q: Tensor, k: Tensor) -> Tensor:
    """Returns the kind of each block, (batch or 1, heads or 1, query blocks, key blocks)."""
    from torch.nn.attention.flex_attention import BlockMask  # it imports PyTorch's compiler, which is slow

    if not isinstance(block_mask, BlockMask):
        raise TypeError(f"block_mask must come from create_block_mask, not be a {type(block_mask).__name__}")
    batch, queries, heads, _ = q.shape
    keys = k.shape[1]
    rows, cols = (
        -(-length // size) for length, size in zip((queries, keys), block_mask.BLOCK_SIZE, strict=True)
    )
    shape = (1, 1, *block_mask.kv_num_blocks.shape)[-3:]
    fits = shape[0] in (1, batch) and shape[1] in (1, heads) and shape[2] >= rows
    if not fits or tuple(block_mask.seq_lengths) != (queries, keys):
        raise ValueError(
            f"block_mask was made for {tuple(block_mask.shape)}: make it for {(batch, heads, queries, keys)}"
        )
    if block_mask.kv_indices.device != q.device:
        raise ValueError(f"block_mask is on {block_mask.kv_indices.device}: move it to {q.device}")

    table = torch.full((*shape, cols + 1), EMPTY, dtype=torch.int32, device=q.device)  # the last is a dummy
    for kind, counts, columns in (
        (PARTIAL, block_mask.kv_num_blocks, block_mask.kv_indices),
        (FULL, block_mask.full_kv_num_blocks, block_mask.full_kv_indices),
    ):
        if counts is not None and columns is not None:
            used = torch.arange(columns.shape[-1], device=columns.device) < counts[..., None]
            columns = torch.where(used & (columns >= 0), columns.clamp_max(cols), cols)
            table = table.scatter(-1, columns.long().expand(*shape, -1), kind)
    return table[:, :, :rows, :cols]
