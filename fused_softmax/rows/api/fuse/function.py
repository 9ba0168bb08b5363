"""The decorator `fuse_rows`."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from fused_softmax.formulas.hiding import hidden_from_tracers
from fused_softmax.formulas.recorder import Symbol, symbols_in
from fused_softmax.rows.api.fuse.calls import Call, device_of, flattened, like_returned
from fused_softmax.rows.api.fuse.recorder import RowRecorder
from fused_softmax.rows.api.fuse.replay import LoggingRecorder, are_same
from fused_softmax.rows.api.fuse.trace import Trace
from fused_softmax.runtime.pytorch.dispatch import is_kernel_readable
from fused_softmax.torch_internals import is_autocasting, is_forward_ad, is_intercepted

Function = TypeVar("Function", bound=Callable[..., Any])

_MAX_TRACES = 64  # per function: a program whose shapes never repeat must not grow without bound


def fuse_rows(function: Function) -> Function:
    """Turns a PyTorch function of rows into one kernel, and its gradient into another.

    A row is a tensor's elements along its last dimension. The function may use elementwise operations,
    comparisons and `where`; `softmax`, `log_softmax`, `logsumexp`, `sum`, `mean`, `var`, `amax`, `amin` and
    `argmax` along the rows, to any depth; and `gather` of one entry per row. docs/fuse-rows.md has the list.

    Its tensors may have a value per element, per row or per column, or be single values. Python numbers are
    run-time values, which compile nothing. 16-bit floats are computed in float32. The backward pass keeps
    only the inputs. Every call runs the function on stand-ins for its tensors, so that it may read values
    that change. It must have no side effects.

    Args:
        function: Takes at least one tensor, and any other arguments. It returns a tensor or a tuple of
            tensors, each with a value per element or per row.

    Returns:
        A function that is called like `function`, and gives its values and its derivatives, in both modes.

    Raises:
        TypeError: `function` is not callable; or in a call, it gets no tensor or returns something else.
        NotImplementedError: In a call, it does what cannot be fused. It names the operation and its line.
        IndexError: In a call on the CPU, `gather` gets an index outside the row. A GPU gives NaN instead.

    Example:
        >>> import torch
        >>> from fused_softmax import fuse_rows
        >>> @fuse_rows
        ... def entropy(logits):
        ...     return -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)
        >>> entropy(torch.zeros(2, 1000))  # log(1000)
        tensor([6.9078, 6.9078])
    """
    if not callable(function):
        raise TypeError(f"function must be callable, not {type(function).__name__}")
    name = getattr(function, "__name__", type(function).__name__)
    traces = _Traces(function, name)

    @functools.wraps(function, updated=())
    def fused(*args: Any, **kwargs: Any) -> Any:
        call = Call(args, kwargs)
        tensors = call.tensors()
        if not tensors:
            raise TypeError(f"{name} is fused, so it needs a tensor among its arguments")
        if torch.compiler.is_dynamo_compiling():
            from fused_softmax.rows.api.fuse.dynamo import call_in_graph  # it imports PyTorch's compiler

            return call_in_graph(function, name, call)
        if symbols_in(args, kwargs):  # it is part of another fused function
            return function(*args, **kwargs)
        if is_intercepted() or is_forward_ad() or not all(map(is_kernel_readable, tensors)):
            return _trace_and_run(function, name, call)
        return traces.run(call, tensors)

    return cast(Function, fused)


class _Known(NamedTuple):
    """A trace, with what a replay needs to find that it still holds."""

    recorder: LoggingRecorder
    arguments: list[Tensor]  # symbols, as are the results
    results: list[Tensor]
    trace: Trace


class _Traces:
    """One function's latest trace for each kind of arguments."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function = function
        self._name = name
        self._known: dict[Hashable, _Known] = {}

    def run(self, call: Call, tensors: list[Tensor]) -> Any:
        key = (_autocast_dtypes(), torch.is_grad_enabled(), *[(x.shape, x.dtype, x.device) for x in tensors])
        known = self._known.get(key)
        if known is not None:
            own = call.with_tensors(known.arguments)
            returned = known.recorder.replay(lambda: self._function(*own.args, **own.kwargs), tensors)
            if returned is not None and are_same(known.results, flattened(self._name, returned)):
                return like_returned(returned, known.trace.run(tensors))

        recorder = LoggingRecorder(self._name, device_of(call.tensors()))
        arguments, returned = _record(self._function, recorder, call)
        results = flattened(self._name, returned)
        trace = recorder.finish(results)
        tensors = recorder.release_tensors()
        if all(isinstance(x, Symbol) for x in results):  # a real tensor would be kept alive, and go stale
            if len(self._known) >= _MAX_TRACES:
                self._known.clear()
            self._known[key] = _Known(recorder, arguments, results, trace)
        return like_returned(returned, trace.run(tensors))


def _trace_and_run(function: Callable[..., Any], name: str, call: Call) -> Any:
    """For a call that a tracer, a mode or a transform is watching."""
    with hidden_from_tracers() as run:
        recorder = RowRecorder(name, device_of(call.tensors()), run)
        _, returned = _record(function, recorder, call)
        trace = recorder.finish(flattened(name, returned))
    return like_returned(returned, trace.run(recorder.tensors))


def _record(function: Callable[..., Any], recorder: RowRecorder, call: Call) -> tuple[list[Tensor], Any]:
    """Runs the function on symbols. Returns those, and what it has returned."""
    named = zip(call.tensor_names(recorder.name), call.tensors(), strict=True)
    arguments: list[Tensor] = [recorder.argument(name, x) for name, x in named]
    own = call.with_tensors(arguments)
    return arguments, function(*own.args, **own.kwargs)


def _autocast_dtypes() -> tuple[torch.dtype | None, ...]:
    if not is_autocasting():
        return ()
    devices = ("cpu", "cuda")
    return tuple(
        torch.get_autocast_dtype(each) if torch.is_autocast_enabled(each) else None for each in devices
    )
