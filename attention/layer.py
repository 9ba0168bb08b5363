"""`torch.nn.MultiheadAttention` on our kernels. Pickles record this module's name, so it must not move."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from attention.api import checks
from attention.api.arguments import NEVER_DECODE, Options, dense_op, dense_problem, run
from attention.api.flash import packed_problem
from attention.api.sdpa import NAMES
from attention.api.weights import attend_with_weights
from attention.options import DTYPES, UNBOUNDED
from fused_softmax.runtime.pytorch.dispatch import call


class _MaskShape(NamedTuple):
    theirs: tuple[int, ...]  # as PyTorch's layer takes the mask
    ours: tuple[int, ...]  # broadcastable to (batch, heads, queries, keys)


class MultiheadAttention(torch.nn.MultiheadAttention):
    """A `torch.nn.MultiheadAttention` that runs our kernels, and forms the attention weights only on request.

    It has the same parameters and state dict. It carries a forward pre-hook that does nothing: without one,
    `nn.TransformerEncoderLayer` would bypass this module in inference and run PyTorch's kernel.

    Args:
        *arguments, **options: Those of `torch.nn.MultiheadAttention`: `embed_dim`, `num_heads`, `dropout`,
            `batch_first` and the others.

    Members:
        forward

    Example:
        >>> import torch
        >>> import attention
        >>> plain = torch.nn.MultiheadAttention(256, 4, batch_first=True)
        >>> fused = attention.MultiheadAttention(256, 4, batch_first=True)
        >>> fused.load_state_dict(plain.state_dict())
        <All keys matched successfully>
        >>> x = torch.randn(2, 100, 256)
        >>> with torch.no_grad():
        ...     torch.allclose(fused(x, x, x)[0], plain(x, x, x)[0], atol=1e-5)
        True
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.register_forward_pre_hook(_keep_from_fast_path)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = False,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Projects query, key and value, computes attention, and projects the result.

        The shapes below are for `batch_first=True`. Otherwise the inputs and the output have their first two
        dimensions swapped. Unbatched inputs have no batch dimension. Nested inputs are taken without masks.

        Args:
            query: (batch, queries, embed_dim).
            key: (batch, keys, kdim).
            value: (batch, keys, vdim).
            key_padding_mask: (batch, keys). As in PyTorch's layer, True hides a key, and floats are added.
            need_weights: Also returns the weights, after any dropout, which takes quadratic memory. The
                default is False here, and True in PyTorch.
            attn_mask: (queries, keys) or (batch * num_heads, queries, keys). True hides; floats are added.
            average_attn_weights: Averages the returned weights over the heads.
            is_causal: Promises that `attn_mask` is the causal mask, which may then be left out.

        Returns:
            `(out, weights)`, where `out` is shaped like query. `weights` is None without `need_weights`, and
            otherwise (batch, queries, keys), or if not averaged (batch, num_heads, queries, keys).
            `add_bias_kv` and then `add_zero_attn` each add a last key.

        Raises:
            TypeError, ValueError: An input or a mask has the wrong type, dtype or shape.

        Example:
            >>> import torch
            >>> import attention
            >>> layer = attention.MultiheadAttention(256, 4, batch_first=True)
            >>> x = torch.randn(2, 100, 256)
            >>> with torch.no_grad():
            ...     out, weights = layer(x, x, x, is_causal=True)
            >>> out.shape, weights
            (torch.Size([2, 100, 256]), None)
        """
        self._check_inputs(query, key, value)
        if query.is_nested:
            if key_padding_mask is not None or attn_mask is not None or self.bias_k is not None:
                raise ValueError("query is nested, which goes with no mask and no add_bias_kv: pad it")
            out, weights = self._attend_nested(query, key, value, is_causal, need_weights)
            return out, _averaged(weights, average_attn_weights)

        q, k, v = (self._batch_first(x) for x in self._projections(query, key, value))
        batch, queries, heads, _ = q.shape
        keys = k.shape[1]
        is_batched = query.dim() == 3
        shapes = [_MaskShape((batch, keys) if is_batched else (keys,), (batch, 1, 1, keys))]
        padding = self._as_ours("key_padding_mask", key_padding_mask, shapes, q)
        shapes = [
            _MaskShape((queries, keys), (1, 1, queries, keys)),
            _MaskShape((batch * heads, queries, keys), (batch, heads, queries, keys)),
        ]
        mask = None if is_causal else self._as_ours("attn_mask", attn_mask, shapes, q)
        out, weights = self._attend(q, k, v, mask, padding, is_causal, need_weights)
        out = out.flatten(2)
        weights = _averaged(weights, average_attn_weights)
        if not is_batched:
            return self.out_proj(out[0]), None if weights is None else weights[0]
        return self.out_proj(out if self.batch_first else out.transpose(0, 1)), weights

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        padding: Tensor | None,
        is_causal: bool,
        need_weights: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """PyTorch puts the extra keys last. Here they go in front, where the causal band sees them."""
        extra_keys = 0
        sink = self._sink(q)
        if sink is not None and need_weights:  # a sink has no column in the weights
            k, v = (F.pad(x, (0, 0, 0, 0, 1, 0)) for x in (k, v))
            sink = None
            extra_keys += 1
        if self.bias_k is not None and self.bias_v is not None:
            k, v = (
                torch.cat([extra.to(x.dtype).view(1, 1, *x.shape[2:]).expand(x.shape[0], -1, -1, -1), x], 1)
                for extra, x in ((self.bias_k, k), (self.bias_v, v))
            )
            extra_keys += 1

        band = (UNBOUNDED, extra_keys if is_causal else UNBOUNDED)
        options = Options(dropout_p=self._dropout_p(), band=band, top_left=True, names=NAMES)
        masks = dict(attn_mask=_keeping(mask, extra_keys), key_mask=_keeping(padding, extra_keys))
        tensors: dict[str, Any] = dict(q=q, k=k, v=v, sink=sink, **masks)
        if not need_weights:
            return call(dense_op, tensors, options)[0], None
        out, weights = attend_with_weights(dense_problem(options, **tensors))
        return out, weights.roll(-extra_keys, -1) if extra_keys else weights

    def _check_inputs(self, *inputs: Tensor) -> None:
        for name, x, width in zip(NAMES, inputs, (self.embed_dim, self.kdim, self.vdim), strict=True):
            if not isinstance(x, Tensor):
                raise TypeError(f"{name} must be a torch.Tensor, not {type(x).__name__}")
            if x.dim() not in (2, 3) or (x.dim(), x.is_nested) != (inputs[0].dim(), inputs[0].is_nested):
                raise ValueError(
                    f"{name} has {x.dim()} dimensions: give all inputs 3, or all 2, in one layout"
                )
            if x.size(-1) != width:
                raise ValueError(f"{name} must have {width} features, not {x.size(-1)}")

    def _projections(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """Returns q, k and v, each (..., heads, dim)."""
        packed, bias = self.in_proj_weight, self.in_proj_bias
        if packed is not None and query is key and key is value:
            projected = list(F.linear(query, packed, bias).chunk(3, -1))
        else:
            weights = (
                (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
                if packed is None
                else packed.chunk(3)
            )
            biases = [None] * 3 if bias is None else bias.chunk(3)
            projected = [
                F.linear(*operands) for operands in zip((query, key, value), weights, biases, strict=True)
            ]
        return [x.unflatten(-1, (self.num_heads, self.head_dim)) for x in projected]

    def _batch_first(self, x: Tensor) -> Tensor:
        """Returns a projection as (batch, seq, heads, dim)."""
        if x.dim() == 3:
            return x[None]
        return x if self.batch_first else x.transpose(0, 1)

    def _dropout_p(self) -> float:
        return self.dropout if self.training else 0.0

    def _as_ours(
        self, name: str, mask: Tensor | None, shapes: Sequence[_MaskShape], q: Tensor
    ) -> Tensor | None:
        """Returns a mask in our shape. Hashing `shapes` would fix a compiled size."""
        if mask is None:
            return None
        checks.check_companion(name, mask, q, (torch.bool, *DTYPES))
        matching = [ours for theirs, ours in shapes if len(theirs) == mask.dim() and mask.shape == theirs]
        if not matching:
            wanted = " or ".join(str(theirs) for theirs, _ in shapes)
            raise ValueError(f"{name} must be {wanted}, not {tuple(mask.shape)}")
        return mask.reshape(matching[0])

    def _sink(self, q: Tensor) -> Tensor | None:
        """A key of zeros scores 0, and its value adds nothing."""
        return q.new_zeros(self.num_heads) if self.add_zero_attn else None

    def _attend_nested(
        self, query: Tensor, key: Tensor, value: Tensor, is_causal: bool, need_weights: bool
    ) -> tuple[Tensor, Tensor | None]:
        """`nn.TransformerEncoder` nests padded batches in inference."""
        queries, keys, values = ([len(sequence) for sequence in x.unbind()] for x in (query, key, value))
        if keys != values or (is_causal and queries != keys):
            raise ValueError("key and value, and if is_causal also query, must nest the same lengths")
        if need_weights and self.add_zero_attn:
            raise ValueError("query is nested, so add_zero_attn's key has no column in the weights: pad it")
        q, k, v = self._projections(*(torch.cat(x.unbind()) for x in (query, key, value)))
        problem = packed_problem(
            Options(dropout_p=self._dropout_p(), causal=is_causal),
            max(queries),
            max(keys),
            bounds_are_sizes=need_weights,
            q=q[None],
            k=k[None],
            v=v[None],
            cu_seqlens_q=q.new_tensor([0, *accumulate(queries)], dtype=torch.int32),
            cu_seqlens_k=q.new_tensor([0, *accumulate(keys)], dtype=torch.int32),
            sink=self._sink(q),
        )
        out, weights = attend_with_weights(problem) if need_weights else (run(problem, NEVER_DECODE)[0], None)
        sequences = self.out_proj(out[0].flatten(1)).split(queries)
        return torch.nested.as_nested_tensor(list(sequences), layout=query.layout), weights


def _keeping(mask: Tensor | None, extra_keys: int) -> Tensor | None:
    """Returns one of PyTorch's masks as ours, where True keeps, and with so many visible keys in front."""
    if mask is None:
        return None
    mask = F.pad(mask, (extra_keys, 0)) if extra_keys else mask
    return mask if mask.is_floating_point() else ~mask


def _averaged(weights: Tensor | None, over_heads: bool) -> Tensor | None:
    return weights.mean(1) if weights is not None and over_heads else weights


def _keep_from_fast_path(*_: Any) -> None:
    """In inference, `nn.TransformerEncoderLayer` bypasses its attention module unless it finds a hook."""
