"""One call of a fused attention back end of PyTorch's: whether our kernels can serve it, and how they do."""

from typing import NamedTuple

import torch
from torch import Tensor

from attention import ops
from attention.api.arguments import NEVER_DECODE, op_for
from attention.api.patch.replacement import why_unreadable
from attention.options import LARGEST_REAL, MAX_LENGTH, UNBOUNDED, Lengths, Mask, Score
from attention.plan.growth import KEY_GROWTH
from attention.problem import MAX_HEAD_DIM, MAX_VALUE_DIM, Problem, arguments_of, shift_scale
from fused_softmax.runtime.pytorch.dispatch import call
from fused_softmax.runtime.pytorch.op import OpCall


class Saved(NamedTuple):
    """What a backward pass gets besides the forward pass's arguments."""

    dout: Tensor
    out: Tensor
    lse: Tensor  # (batch, heads, queries), perhaps padded, perhaps with a last dimension of 1


class FusedCall(NamedTuple):
    """The tensors are (batch, heads, seq, dim), as are the results."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None  # PyTorch has made a boolean mask additive
    is_causal: bool
    top_left: bool
    scale: float | None

    def why_not(self) -> str | None:
        """Returns why our kernels cannot serve the call, or None if they can."""
        query, key, value = self.query, self.key, self.value
        reason = why_unreadable([query, key, value] if self.bias is None else [query, key, value, self.bias])
        if reason is not None:
            return reason
        if not query.dtype == key.dtype == value.dtype:
            return "query, key and value differ in dtype"
        if not self._shapes_agree():
            return "the shapes of query, key and value do not agree"
        if query.shape[3] > MAX_HEAD_DIM or value.shape[3] > MAX_VALUE_DIM:
            return f"the head dimension is over {MAX_VALUE_DIM}"
        if max(query.shape[2], key.shape[2]) > MAX_LENGTH:
            return f"a sequence is longer than {MAX_LENGTH}"
        if self.scale is not None and not abs(self.scale) <= LARGEST_REAL:
            return "the scale is out of float32's range"
        return None if self.bias is None else self._why_not_bias(self.bias)

    def why_not_backward(self, saved: Saved) -> str | None:
        """Likewise for the backward pass of a call that they can serve."""
        reason = why_unreadable([self.query, *saved])
        if reason is not None:
            return reason
        batch, heads, queries, _ = self.query.shape
        shape = (batch, heads, queries, self.value.shape[3])
        if any(x.shape != shape or x.dtype != self.query.dtype for x in (saved.out, saved.dout)):
            return "the output or its gradient does not match the query"
        lse = saved.lse
        has_every_row = lse.dim() >= 3 and lse.shape[:2] == (batch, heads) and lse.shape[2] >= queries
        if lse.dtype != torch.float32 or not has_every_row:
            return "the log-sum-exp does not match the query"
        return None

    def forward(self) -> tuple[Tensor, Tensor]:
        """Returns the output and the LSE. As in PyTorch, the LSE of a row that sees no key is 0."""
        # The decode kernel rounds scores differently from the backward kernel, so training must avoid it.
        is_training = self.query.requires_grad or self.key.requires_grad or self.value.requires_grad
        options = (is_training, self.is_causal, self.top_left, self.scale)
        out, lse = call(_forward_call, self._tensors(), *options, growth=KEY_GROWTH)[:2]
        if self.bias is not None:
            lse = lse.masked_fill_(lse == -torch.inf, 0)
        return out.transpose(1, 2), lse

    def backward(self, saved: Saved) -> list[Tensor]:
        """Returns the gradients of query, key and value, each laid out as (batch, seq, heads, dim)."""
        problem = _problem(self.is_causal, self.top_left, self.scale, **self._tensors())
        lse = saved.lse.flatten(2)[:, :, : self.query.shape[2]].contiguous()
        results = ops.Results(
            out=saved.out.transpose(1, 2),
            lse=lse,
            # PyTorch saves only the LSE. With it as the shift, the exponentials sum to 1.
            shift=lse.nan_to_num(torch.nan, posinf=0, neginf=0) / shift_scale(problem),
            normaliser=torch.ones_like(lse),
        )
        dout = saved.dout.transpose(1, 2)
        # PyTorch's context parallelism passes the LSE of every rank's keys.
        arguments = ops.backward_arguments(arguments_of(problem), results, dout, has_all_keys=False)
        grads = ops.attention_backward(**arguments)
        return [grad.transpose(1, 2) for grad in grads[:3]]

    def _shapes_agree(self) -> bool:
        if not self.query.dim() == self.key.dim() == self.value.dim() == 4:
            return False
        batch, heads, _, dim = self.query.shape
        kv_heads, keys = self.key.shape[1:3]
        return (
            self.key.shape == (batch, kv_heads, keys, dim)
            and self.value.shape[:3] == (batch, kv_heads, keys)
            and heads % kv_heads == 0
        )

    def _why_not_bias(self, bias: Tensor) -> str | None:
        if bias.dtype not in (self.query.dtype, torch.float32):
            return f"the mask is {bias.dtype}"
        scores = (*self.query.shape[:3], self.key.shape[2])
        pairs = zip(reversed(bias.shape), reversed(scores), strict=False)
        if bias.dim() not in (2, 4) or any(size not in (1, wanted) for size, wanted in pairs):
            return "the mask's shape is not that of the scores"
        return None

    def _tensors(self) -> dict[str, Tensor]:
        tensors = dict(q=self.query.transpose(1, 2), k=self.key.transpose(1, 2), v=self.value.transpose(1, 2))
        if self.bias is not None:
            tensors["attn_mask"] = self.bias if self.bias.dim() == 4 else self.bias[None, None]
        return tensors


def _problem(
    is_causal: bool,
    top_left: bool,
    scale: float | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
) -> Problem:
    mask = Mask(right=0 if is_causal else UNBOUNDED, top_left=top_left, attn_mask=attn_mask)
    score = Score(q.shape[3] ** -0.5 if scale is None else scale)
    return Problem(q, k, v, Lengths(q.shape[1], k.shape[1]), mask, score)


def _forward_call(
    is_training: bool, is_causal: bool, top_left: bool, scale: float | None, **tensors: Tensor
) -> OpCall:
    return op_for(
        _problem(is_causal, top_left, scale, **tensors), num_splits=NEVER_DECODE if is_training else 0
    )
