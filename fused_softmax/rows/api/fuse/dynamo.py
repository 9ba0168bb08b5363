"""Fused functions under `torch.compile`, whose front end, Dynamo, cannot follow the recorder.

Dynamo traces the function as it would any other, into a subgraph. That turns what it reads into arguments and
guards. When the subgraph runs, or is traced further, its tensors are symbols instead, and the op gets the
program that they record.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_softmax.formulas.hiding import hidden_from_tracers
from fused_softmax.formulas.recorder import Run, symbols_in
from fused_softmax.rows.api.fuse.calls import Call, device_of, flattened, like_returned
from fused_softmax.rows.api.fuse.recorder import RowRecorder
from fused_softmax.torch_internals import call_as_subgraph


class _Recording(NamedTuple):
    run: Run
    recorders: list[RowRecorder]  # the subgraph's, once it has started


_recording: ContextVar[_Recording | None] = ContextVar("fuse_rows", default=None)  # set while a subgraph runs


def call_in_graph(function: Callable[..., Any], name: str, call: Call) -> Any:
    def subgraph() -> Any:
        own = call.with_tensors(_start(name, call.tensor_names(name), call.tensors()))
        returned = function(*own.args, **own.kwargs)
        return like_returned(returned, _finish(flattened(name, returned)))

    return call_as_subgraph(_on_symbols, subgraph)


def _on_symbols(subgraph: Callable[..., Any]) -> Callable[..., Any]:
    def record(*arguments: Any) -> Any:
        with hidden_from_tracers() as run:
            token = _recording.set(_Recording(run, recorders=[]))
            try:
                return subgraph(*arguments)
            finally:
                _recording.reset(token)

    return record


@torch.compiler.allow_in_graph
def _start(name: str, names: list[str], tensors: list[Tensor]) -> list[Tensor]:
    recording = _recording.get()
    if recording is None or symbols_in(tensors, {}):  # Dynamo is tracing, or another fused function is
        return [x.clone() for x in tensors]
    recorder = RowRecorder(name, device_of(tensors), recording.run)
    recording.recorders.append(recorder)
    return [recorder.argument(each, x) for each, x in zip(names, tensors, strict=True)]


@torch.compiler.allow_in_graph
def _finish(results: list[Tensor]) -> list[Tensor]:
    recording = _recording.get()
    if recording is None or not recording.recorders:
        return [x.clone(memory_format=torch.contiguous_format) for x in results]
    (recorder,) = recording.recorders
    return recorder.finish(results).run(recorder.tensors)
