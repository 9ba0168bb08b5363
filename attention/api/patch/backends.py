"""Replaces the kernels of the fused back ends that PyTorch's `scaled_dot_product_attention` chooses from.

Each back end is a forward and a backward op, with results and layouts of its own. Inductor relies on those
layouts, which PyTorch's meta kernels state. The remaining back end, "math", reaches our softmax by itself.
"""

from abc import ABC, abstractmethod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attention.api.patch.fused_call import FusedCall, Saved
from attention.api.patch.replacement import Arguments, Replacement
from attention.options import DTYPES


class _Backend(ABC):
    name: str  # of the forward op
    key = "CUDA"
    dtypes: tuple[torch.dtype, ...] = (torch.float16, torch.bfloat16)
    top_left = True  # where `is_causal` is aligned
    has_one_head_dim = False  # for keys and values

    @abstractmethod
    def results(self, arguments: Arguments, out: Tensor, lse: Tensor) -> tuple[Any, ...]:
        """Returns the forward op's results, given our output and LSE."""

    def gradients(self, call: FusedCall, grads: list[Tensor]) -> tuple[Any, ...]:
        """Returns the backward op's results, given our gradients."""
        return tuple(map(_laid_out_like, (call.query, call.key, call.value), grads))

    def replacements(self) -> list[Replacement]:
        forward = getattr(torch.ops.aten, self.name).default
        backward = getattr(torch.ops.aten, f"{self.name}_backward").default
        return [
            Replacement(forward, self.key, self._why_not, self._forward),
            Replacement(backward, self.key, self._why_not_backward, self._backward),
        ]

    def _call(self, arguments: Arguments) -> FusedCall:
        return FusedCall(
            arguments["query"],
            arguments["key"],
            arguments["value"],
            bias=arguments.get("attn_mask", arguments.get("attn_bias")),
            is_causal=arguments["is_causal"],
            top_left=self.top_left,
            scale=arguments["scale"],
        )

    def _why_not(self, arguments: Arguments) -> str | None:
        call = self._call(arguments)
        if arguments["dropout_p"] != 0:
            return "there is dropout: our kernels would drop other weights for the same seed"
        if arguments.get("return_debug_mask"):
            return "the debug mask is asked for"
        if call.query.dtype not in self.dtypes:
            return f"query is {call.query.dtype}"
        if self.has_one_head_dim and call.key.shape != call.value.shape:
            return "key and value differ in shape"
        if call.bias is not None and call.bias.requires_grad:
            return "the mask needs a gradient"
        reason = call.why_not()
        if reason is None and call.is_causal and not self.top_left and call.query.size(2) > call.key.size(2):
            return "the causal mask leaves queries without a key"
        return reason

    def _why_not_backward(self, arguments: Arguments) -> str | None:
        if "grad_input_mask" in arguments and arguments["grad_input_mask"][3]:  # after q, k and v
            return "the mask needs a gradient"
        return self._why_not(arguments) or self._call(arguments).why_not_backward(_saved(arguments))

    def _forward(self, arguments: Arguments) -> tuple[Any, ...]:
        return self.results(arguments, *self._call(arguments).forward())

    def _backward(self, arguments: Arguments) -> tuple[Any, ...]:
        call = self._call(arguments)
        return self.gradients(call, call.backward(_saved(arguments)))


class _CpuFlash(_Backend):
    name = "_scaled_dot_product_flash_attention_for_cpu"
    key = "CPU"
    dtypes = DTYPES
    has_one_head_dim = True

    def results(self, arguments: Arguments, out: Tensor, lse: Tensor) -> tuple[Any, ...]:
        batch, heads, queries = lse.shape
        heads_last = lse.new_empty((batch, queries, heads)).transpose(1, 2)
        return _laid_out_like(arguments["query"], out), heads_last.copy_(lse)

    def gradients(self, call: FusedCall, grads: list[Tensor]) -> tuple[Any, ...]:
        return tuple(grads)


class _Flash(_Backend):
    name = "_scaled_dot_product_flash_attention"
    top_left = False
    has_one_head_dim = True

    def results(self, arguments: Arguments, out: Tensor, lse: Tensor) -> tuple[Any, ...]:
        query = arguments["query"]
        lengths = _dense_lengths(arguments)
        rng_state = query.new_empty(2, dtype=torch.uint64)
        unused = query.new_empty((), dtype=torch.uint64)
        debug_mask = query.new_empty(0)
        return _laid_out_like(query, out), lse, *lengths, rng_state, unused, debug_mask


class _Efficient(_Backend):
    name = "_scaled_dot_product_efficient_attention"
    dtypes = DTYPES
    _LSE_ALIGNMENT = 32  # queries

    def results(self, arguments: Arguments, out: Tensor, lse: Tensor) -> tuple[Any, ...]:
        if arguments["compute_log_sumexp"]:
            lse = F.pad(lse, (0, -lse.shape[2] % self._LSE_ALIGNMENT), value=torch.inf)
        else:
            lse = lse.new_empty((*lse.shape[:2], 0))
        return out, lse, *_unused_philox_state(out)

    def gradients(self, call: FusedCall, grads: list[Tensor]) -> tuple[Any, ...]:
        return *grads, None  # the last is the mask's


class _Cudnn(_Backend):
    name = "_scaled_dot_product_cudnn_attention"

    def results(self, arguments: Arguments, out: Tensor, lse: Tensor) -> tuple[Any, ...]:
        query = arguments["query"]
        if out.shape == query.shape:
            out = _laid_out_like(query, out)
        else:
            outermost_first = sorted(range(4), key=query.stride, reverse=True)
            permuted = torch.empty_permuted(out.shape, outermost_first, dtype=out.dtype, device=out.device)
            out = permuted.copy_(out)
        debug_mask = None
        return out, lse.unsqueeze(3), *_dense_lengths(arguments), *_unused_philox_state(out), debug_mask


def _saved(arguments: Arguments) -> Saved:
    dout = arguments["grad_out" if "grad_out" in arguments else "grad_out_"]
    return Saved(dout, arguments["out"], arguments["logsumexp"])


def _dense_lengths(arguments: Arguments) -> tuple[None, None, int, int]:
    """Returns `cum_seq_q`, `cum_seq_k`, `max_q` and `max_k`. Only nested tensors have the first two."""
    return None, None, arguments["query"].shape[2], arguments["key"].shape[2]


def _unused_philox_state(like: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a seed and an offset, which nothing reads where there is no dropout."""
    return like.new_empty((), dtype=torch.int64), like.new_empty((), dtype=torch.int64)


def _laid_out_like(model: Tensor, x: Tensor) -> Tensor:
    """Returns the dense `x` with the strides of `empty_like(model)`, copied only if elements must move."""
    result = torch.empty_like(model)
    axes = zip(x.shape, x.stride(), result.stride(), strict=True)
    if all(size == 1 or stride == wanted for size, stride, wanted in axes):
        return x.as_strided(x.shape, result.stride())
    return result.copy_(x)


REPLACEMENTS = [
    each for backend in (_CpuFlash(), _Flash(), _Efficient(), _Cudnn()) for each in backend.replacements()
]
