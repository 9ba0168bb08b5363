"""The wrappers of a model's `forward` and of its head's, between which the head's result is lazy.

Hooks would not do: PEFT calls a model's `forward` directly.
"""

import inspect
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from attention.api.model_loss.formula import Epilogue, Formula, Linear
from attention.api.model_loss.lazy import LazyLogits, ModelCall, lazy_logits
from fused_softmax.torch_internals import REPLICATE_METHOD, has_values, is_managed_by_fsdp


@dataclass
class _Running:
    """A patched model that has been called with labels, and has not returned yet."""

    head: nn.Module
    classes: int
    call: ModelCall
    has_run_head: bool = False


class _Thread(threading.local):
    def __init__(self) -> None:
        self.running: _Running | None = None


_thread = _Thread()


class _Forward:
    """Takes the place of a module's `forward`. Unlike a closure, it is copied and pickled with the module."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.replaced: Callable[..., Any] | None = vars(module).get("forward")
        vars(module)["forward"] = self

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The forward that was there before. `Trainer` and `generate` read its signature."""
        return self.replaced or partial(type(self.module).forward, self.module)

    def restore(self) -> None:
        del self.module.forward
        if self.replaced is not None:
            self.module.forward = self.replaced


class _NoReplicas:
    """Stops `nn.DataParallel`, whose replicas would share our wrapper, and so run the original model."""

    def __init__(self) -> None:
        self.patches = 0

    def __call__(self) -> None:
        raise NotImplementedError(
            "patch_loss does not work under nn.DataParallel, which Trainer uses if one process sees several "
            "GPUs: start a process per GPU with torchrun, or set CUDA_VISIBLE_DEVICES to one"
        )


class ModelForward(_Forward):
    """A model's forward. Given labels, it makes the head's result lazy."""

    def __init__(self, model: nn.Module) -> None:
        parameters = list(inspect.signature(partial(type(model).forward, model)).parameters)
        if "labels" not in parameters:
            raise ModelCall(type(model).__name__).refusal("its forward takes no labels")
        _head_and_classes(model)  # to refuse a model without one now
        super().__init__(model)
        self.labels_position = parameters.index("labels")
        self.is_removed = False
        vars(model).setdefault(REPLICATE_METHOD, _NoReplicas()).patches += 1

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        labels = args[self.labels_position] if len(args) > self.labels_position else kwargs.get("labels")
        if labels is None or self.is_removed:
            return self.__wrapped__(*args, **kwargs)
        return self._with_labels(args, kwargs)

    @torch.compiler.disable(recursive=False)
    def _with_labels(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outer = _thread.running
        running = _start(self.module)
        if outer is not None and outer.head is running.head:  # the model is patched twice
            return self.__wrapped__(*args, **kwargs)
        _thread.running = running
        try:
            output = self.__wrapped__(*args, **kwargs)
        finally:
            _thread.running = outer
            running.call.is_running = False
        # TRL's trainers go round the head too, but their outputs have no logits.
        if not running.has_run_head and (not isinstance(output, Mapping) or "logits" in output):
            raise running.call.refusal("it makes them without calling the module of get_output_embeddings()")
        return output

    def remove(self) -> None:
        """Restores the forwards. One that something else has wrapped since stays, and does nothing."""
        if self.is_removed:
            return
        self.is_removed = True
        no_replicas = vars(self.module)[REPLICATE_METHOD]
        no_replicas.patches -= 1
        if not no_replicas.patches:
            delattr(self.module, REPLICATE_METHOD)
        for module in self.module.modules():
            while _is_removable(vars(module).get("forward")):
                vars(module)["forward"].restore()


def _is_removable(forward: object) -> bool:
    """A head's wrapper always is: a patch that remains makes another."""
    return isinstance(forward, _HeadForward) or (isinstance(forward, ModelForward) and forward.is_removed)


def _head_and_classes(model: Any) -> tuple[nn.Module, int]:
    """Returns a model's head, which is a linear layer or a wrapper of one, and its number of classes."""
    head = model.get_output_embeddings()
    for module in () if head is None else head.modules():
        if hasattr(module, "out_features"):
            return head, module.out_features
    raise ModelCall(type(model).__name__).refusal("get_output_embeddings() gives no linear layer")


@torch.compiler.disable
def _start(model: nn.Module) -> _Running:
    head, classes = _head_and_classes(model)  # for each call: PEFT, FSDP and a new vocabulary replace it
    if not isinstance(vars(head).get("forward"), _HeadForward):
        _HeadForward(head)
    return _Running(head, classes, ModelCall(type(model).__name__))


class _HeadForward(_Forward):
    """A head's forward, whose result is lazy while this thread runs its model with labels."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        running = _thread.running
        if running is None or running.head is not self.module:
            return self.__wrapped__(*args, **kwargs)
        return self._lazily(running, *args, **kwargs)

    @torch.compiler.disable
    def _lazily(self, running: _Running, hidden: Tensor, *args: Any, **kwargs: Any) -> LazyLogits:
        running.has_run_head = True
        with _LazyLinear(running, hidden.shape[:-1]):
            logits = self.__wrapped__(hidden, *args, **kwargs)
        if not isinstance(logits, LazyLogits):
            head = type(self.module).__name__
            raise running.call.refusal(f"its head, a {head}, does not apply F.linear to ordinary tensors")
        return logits


class _LazyLinear(TorchFunctionMode):
    """Makes each `F.linear` lazy whose result has the logits' shape: the head's own, and its adapters'."""

    def __init__(self, running: _Running, rows: torch.Size) -> None:
        super().__init__()
        self._call = running.call
        self._shape = (*rows, running.classes)
        # FSDP frees a weight's memory when the module that it shards returns, which may be before the loss.
        self._copies_weights = any(map(is_managed_by_fsdp, running.head.modules()))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._linear if func is F.linear else func)(*args, **kwargs or {})

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        is_ordinary = all(has_values(each) for each in (input, weight, bias) if each is not None)
        if not is_ordinary or (*input.shape[:-1], len(weight)) != self._shape:
            return F.linear(input, weight, bias)
        # An empty product has the dtype that autocast gives the whole, and the same errors.
        dtype = F.linear(input.new_empty(0, input.shape[-1]), weight.new_empty(0, weight.shape[1])).dtype
        weight = weight.to(dtype, copy=self._copies_weights)
        if bias is not None:
            bias = bias.to(dtype, copy=self._copies_weights)
        features = input.to(dtype, copy=True)  # the model or its caller may change its hidden states in place
        formula = Formula(Linear(features, weight, bias), Epilogue(dtype, input.device))
        return lazy_logits(formula, self._call)
