"""Makes our attention known to transformers, and to the models that choose a class by its name."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from attention.api.sdpa import scaled_dot_product_attention
from attention.api.transformers.batching import allow_continuous_batching
from attention.api.transformers.forward import attend
from attention.api.transformers.packing import watch_positions
from attention.api.transformers.recording import wants_weights
from attention.api.transformers.selection import selection_mask

_NAME = "fused_softmax"
_MASK_BUILDER = "build_attention_mask_from_topk"
_BLOCK_ATTENTION = "MiniMaxM3VLAttention"


def register_transformers() -> None:
    """Makes `attn_implementation="fused_softmax"` available to Hugging Face transformers.

    Call it before a model is loaded. Calling it again changes nothing. docs/models.md says how a model's
    masks reach the kernels.

    Raises:
        ImportError: transformers 5 is not installed.

    Example:
        >>> import attention
        >>> from transformers import AttentionInterface
        >>> attention.register_transformers()
        >>> "fused_softmax" in AttentionInterface()  # so from_pretrained takes it as attn_implementation
        True
    """
    try:
        from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
    except ImportError as error:
        raise ImportError("transformers 5 is needed: pip install 'fused-softmax[transformers]'") from error
    from attention.api.transformers.masks import make_mask

    if _NAME not in AttentionInterface():
        choose = PreTrainedModel.get_correct_attn_implementation
        PreTrainedModel.get_correct_attn_implementation = _preparing(choose)
        allow_continuous_batching(_NAME)
    AttentionInterface.register(_NAME, attend)
    AttentionMaskInterface.register(_NAME, make_mask)  # without one, padding is silently dropped


def _preparing(choose: Callable[..., str]) -> Callable[..., str]:
    """Every model calls `choose` for the name of its attention, before it makes its layers."""

    @functools.wraps(choose)
    def choose_and_prepare(model: Any, *arguments: Any, **options: Any) -> str:
        chosen = choose(model, *arguments, **options)
        if chosen == _NAME:
            watch_positions(model)
            for kind in type(model).__mro__:
                _add_to_class_tables(_globals_of(kind.__module__))
                _prepare_indexers(kind.__module__)
        return chosen

    return choose_and_prepare


def _globals_of(module_name: str) -> dict[str, Any]:
    return getattr(sys.modules.get(module_name), "__dict__", {})


@functools.cache  # so that nothing is wrapped twice
def _prepare_indexers(module_name: str) -> None:
    """Wraps what a model's source file does with its indexer's choice."""
    names = _globals_of(module_name)
    if _MASK_BUILDER in names:
        names[_MASK_BUILDER] = _lazy_under_our_name(names[_MASK_BUILDER])
    if _BLOCK_ATTENTION in names:
        names[_BLOCK_ATTENTION].forward = _handing_down_counts(names[_BLOCK_ATTENTION].forward)


def _lazy_under_our_name(build: Callable[..., Any]) -> Callable[..., Any]:
    def build_mask(config: Any, *arguments: Any, **options: Any) -> Any:
        if config._attn_implementation == _NAME:
            return selection_mask(*arguments, **options)
        return build(config, *arguments, **options)

    return build_mask


def _handing_down_counts(forward: Callable[..., Any]) -> Callable[..., Any]:
    """MiniMax M3 drops its mask, the running count of real tokens, though its blocks may hold padding."""

    @functools.wraps(forward)
    def forward_with_counts(module: Any, *arguments: Any, **options: Any) -> Any:
        if module.config._attn_implementation == _NAME:
            options["token_counts"] = options.get("attention_mask")
        return forward(module, *arguments, **options)

    return forward_with_counts


def _add_to_class_tables(names: dict[str, Any]) -> None:
    """SAM and a few others look up the name in a table among their source file's global `names`."""
    for name, table in names.items():
        if name.endswith("ATTENTION_CLASSES") and "eager" in table and _NAME not in table:
            table[_NAME] = functools.partial(_fused, table["sdpa"]) if "sdpa" in table else table["eager"]


def _fused(kind: Any, *arguments: Any, **options: Any) -> Any:
    """A module that is written for PyTorch's `scaled_dot_product_attention`, and calls ours."""
    module = kind(*arguments, **options)
    module.forward = functools.partial(_forward, module)
    return module


def _forward(module: Any, *arguments: Any, **options: Any) -> Any:
    """Such a module returns no weights. Its base class, the model's eager attention, does."""
    base: Any = type(module).__mro__[1]
    if base is not torch.nn.Module and wants_weights(module, options):
        return base.forward(module, *arguments, **options)
    with _OurAttention():
        return type(module).forward(module, *arguments, **options)


class _OurAttention(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        func = scaled_dot_product_attention if func is F.scaled_dot_product_attention else func
        return func(*args, **kwargs or {})
