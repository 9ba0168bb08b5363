"""Mods under `torch.compile`, whose front end, Dynamo, cannot follow the recorder.

Dynamo runs the mods on scalar tensors and calls the op, all in a subgraph. That turns their closures into
plain operations and arguments. When the subgraph runs, or is traced further, its scalars are symbols instead,
and the op gets the programs that they record.
"""

import operator
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attention.mods.program import inputs_of
from attention.mods.recorder import ModRecorder
from attention.mods.tracing import check_callable
from fused_softmax.formulas.hiding import hidden_from_tracers
from fused_softmax.formulas.recorder import Run
from fused_softmax.runtime.pytorch.op import Op
from fused_softmax.torch_internals import call_as_subgraph, call_with_side_effects

_MODS = ("score_mod", "mask_mod")


class _Recording(NamedTuple):
    run: Run  # runs an operation on symbols
    recorders: dict[str, ModRecorder]  # by the mod's name
    captured: list[Tensor]


_recording: ContextVar[_Recording | None] = ContextVar("mods", default=None)  # set while the subgraph runs


def call_with_mods(op: str, **arguments: Any) -> Any:
    """Calls the op of that name, with functions where it takes programs."""
    mods = {name: arguments[name] for name in _MODS if not isinstance(arguments[name], str)}
    for name, mod in mods.items():
        check_callable(name, mod)
    others = {name: "" if name in mods else value for name, value in arguments.items()}

    def subgraph() -> Any:
        results = {}
        for name, mod in mods.items():
            inputs = _inputs(name, arguments["q"].device)
            results[name] = call_with_side_effects(_evaluate, mod, inputs)  # entering a mode is one
        return _call(op, results, others)

    return call_as_subgraph(_on_symbols, subgraph)


def _on_symbols(subgraph: Callable[..., Any]) -> Callable[..., Any]:
    def record(*arguments: Any) -> Any:
        with hidden_from_tracers() as run:
            token = _recording.set(_Recording(run, recorders={}, captured=[]))
            try:
                return subgraph(*arguments)
            finally:
                _recording.reset(token)

    return record


@torch.compiler.allow_in_graph
def _inputs(name: str, device: torch.device) -> tuple[Tensor, ...]:
    recording = _recording.get()
    if recording is None:
        return tuple(torch.zeros((), dtype=dtype, device=device) for dtype in inputs_of(name).values())
    recording.recorders[name] = ModRecorder(name, device, recording.captured, recording.run)
    return recording.recorders[name].inputs


@torch.compiler.allow_in_graph
def _call(op: str, results: dict[str, Any], arguments: dict[str, Any]) -> Any:
    recording = _recording.get()
    if recording is not None:
        programs = {name: recording.recorders[name].program(result) for name, result in results.items()}
        arguments = arguments | programs | {"captured": [torch.atleast_1d(x) for x in recording.captured]}
    return Op.by_name[op](**arguments)


@torch.compiler.allow_in_graph
def _index(table: Tensor, key: tuple[Any, ...]) -> Tensor:
    if _recording.get() is not None:
        return table[key]
    return table[tuple(0 if isinstance(part, Tensor) and part.dim() == 0 else part for part in key)]


def _evaluate(mod: Callable[..., Any], inputs: tuple[Tensor, ...]) -> Any:
    with _IndexingByScalars():
        return mod(*inputs)


class _IndexingByScalars(TorchFunctionMode):
    """PyTorch would ask a scalar index for its value."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ or func is operator.getitem:  # the latter under export
            return _index(args[0], args[1] if isinstance(args[1], tuple) else (args[1],))
        return func(*args, **kwargs or {})
