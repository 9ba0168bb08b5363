"""Whether a model's caller has asked for `output_attentions`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.module_tracker import ModuleTracker

from attention.api.transformers.packing import running_arguments

_LAST_ANSWER = "_fused_softmax_gave_weights"
_TRACKER = ModuleTracker()  # never entered: it is only asked whether a backward pass is running


def wants_weights(module: Any, options: Mapping[str, Any]) -> bool:
    """Whether this call of an attention module must return its weights.

    Many models do not hand the keyword down, as GPT-2 does not. Their hooks collect whatever weights the
    module returns, so the collector is asked too. Pix2Struct has no hooks, so the model's arguments are.
    """
    from transformers.utils.output_capturing import _active_collector

    if options.get("output_attentions"):
        return True
    if torch.compiler.is_compiling():  # it cannot read the context variable, so transformers sets this one
        return _collects_weights(_active_collector.global_var)
    collected = _active_collector.get()
    if collected is None and _TRACKER.is_bw:  # checkpointing must repeat the forward pass's steps
        return getattr(module, _LAST_ANSWER, False)
    given = running_arguments() or {}
    answer = _collects_weights(collected) or bool(given.get("output_attentions"))
    if torch.is_grad_enabled() and answer != getattr(module, _LAST_ANSWER, False):  # a missing name is slow
        setattr(module, _LAST_ANSWER, answer)
    return answer


def _collects_weights(collected: Mapping[str, Any] | None) -> bool:
    """The keys are such as "attentions" and "cross_attentions"."""
    return collected is not None and any(name.endswith("attentions") for name in collected)
