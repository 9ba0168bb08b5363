"""flash-attn 2's seven functions. They are ours, with flash-attn 2's signatures and its side results."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attention.api import flash, kvcache, stacked

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def version_2_lse(lse: Tensor) -> Tensor:
    """Returns the LSE with `+inf` for a query that sees no key, which flash-attn 2's callers look for."""
    return lse.masked_fill(lse == -torch.inf, torch.inf)


def version_2_probabilities(probabilities: Tensor) -> Tensor:
    """Returns `exp(score - max score)` for each probability, with its sign: flash-attn 2's `S_dmask`."""
    if probabilities.numel() == 0:
        return probabilities
    row_max = probabilities.abs().amax(-1, keepdim=True)
    return probabilities / row_max.masked_fill(row_max == 0, 1)


def _as_in_version_2(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps one of our functions, whose positional parameters are flash-attn 2's."""

    @functools.wraps(function, assigned=("__name__", "__qualname__", "__doc__"))
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        if keywords.get("return_max_score"):
            raise TypeError("return_max_score is not flash-attn's: call attention.flash_attn_func for it")
        results = function(*arguments, **keywords)
        if isinstance(results, Tensor):
            return results
        out, lse, *probabilities = results
        return out, version_2_lse(lse), *map(version_2_probabilities, probabilities)

    # transformers reads one function's signature to call another, so they must all show the same keywords.
    # Without `learnable_sink` among them, it would silently drop a model's sinks.
    parameters = inspect.signature(function).parameters.values()
    positional = [each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    sink = inspect.Parameter("learnable_sink", inspect.Parameter.KEYWORD_ONLY, default=None)
    vars(wrapper)["__signature__"] = inspect.Signature([*positional, sink])
    return wrapper


flash_attn_func = _as_in_version_2(flash.flash_attn_func)
flash_attn_kvpacked_func = _as_in_version_2(stacked.flash_attn_kvpacked_func)
flash_attn_qkvpacked_func = _as_in_version_2(stacked.flash_attn_qkvpacked_func)
flash_attn_varlen_func = _as_in_version_2(flash.flash_attn_varlen_func)
flash_attn_varlen_kvpacked_func = _as_in_version_2(stacked.flash_attn_varlen_kvpacked_func)
flash_attn_varlen_qkvpacked_func = _as_in_version_2(stacked.flash_attn_varlen_qkvpacked_func)
flash_attn_with_kvcache = _as_in_version_2(kvcache.flash_attn_with_kvcache)
