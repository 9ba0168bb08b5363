"""Checks cheaply that a call would give an earlier trace.

A function may read a global or an attribute that has changed since, so every call runs it. But tracing costs
tens of microseconds per operation. A replay only compares each operation with the one that the trace saw, and
hands back the same symbols.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_softmax.formulas.recorder import Symbol
from fused_softmax.rows.api.fuse.recorder import RowRecorder
from fused_softmax.torch_internals import is_autocasting


class _Captured(NamedTuple):
    """Stands in the log for a real tensor, the `position`th that the function reads."""

    position: int
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class _Logged(NamedTuple):
    func: Any
    values: list[Any]  # the arguments, and then the keyword arguments
    keywords: tuple[str, ...]
    modes: tuple[bool, bool]
    result: Any


class _Diverged(BaseException):
    """The function does something else this time. It is no Exception, which the function might catch."""


class _Replay:
    """One call's progress through a log."""

    def __init__(self, recorder: "LoggingRecorder", tensors: list[Tensor]) -> None:
        self.recorder = recorder
        self.tensors = tensors
        self.remaining = iter(recorder.log)

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        logged = next(self.remaining, None)
        values = (*args, *kwargs.values()) if kwargs else args
        if logged is None or logged.func != func or len(logged.values) != len(values):
            raise _Diverged
        if logged.keywords != tuple(kwargs) or logged.modes != _modes():
            raise _Diverged
        for old, new in zip(logged.values, values, strict=True):
            if old is not new and not self._matches(old, new):
                raise _Diverged
        return logged.result

    def _matches(self, old: Any, new: Any) -> bool:
        if not isinstance(old, _Captured):  # a repr tells 1 from 1.0 and from True, and -0.0 from 0.0
            return type(old) is type(new) and not isinstance(new, Tensor) and repr(old) == repr(new)
        if not isinstance(new, Tensor) or isinstance(new, Symbol):
            return False
        if old.position == len(self.tensors):
            self.tensors.append(new)
        return self.tensors[old.position] is new and old[1:] == (new.shape, new.dtype, new.device)


_replay: ContextVar[_Replay | None] = ContextVar("replay", default=None)


class LoggingRecorder(RowRecorder):
    """A recorder that also logs what the function asks of it, and afterwards replays that."""

    def __init__(self, name: str, device: torch.device) -> None:
        super().__init__(name, device, run=lambda operation: operation())
        self.log: list[_Logged] = []
        self._is_busy = False
        self._is_finished = False

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._is_finished:
            replay = _replay.get()
            if replay is None or replay.recorder is not self:
                raise RuntimeError(f"a value from inside {self.name} has no elements outside it: return it")
            return replay.call(func, args, kwargs)
        if self._is_busy:  # with an operation of the function's own, which this one is part of
            return super().call(func, args, kwargs)
        self._is_busy = True
        try:
            result = super().call(func, args, kwargs)
        finally:
            self._is_busy = False
        values = [self._logged(value) for value in (*args, *kwargs.values())]
        self.log.append(_Logged(func, values, tuple(kwargs), _modes(), result))
        return result

    def release_tensors(self) -> list[Tensor]:
        """Ends the log. Returns the tensors that the function has read, which are not kept alive."""
        tensors = self.tensors
        self.tensors = []
        self._is_finished = True
        return tensors

    def replay(self, run: Callable[[], Any], tensors: list[Tensor]) -> Any:
        """Returns `run()`, or None if it differs from the log. Adds what it captures to `tensors`."""
        replay = _Replay(self, tensors)
        token = _replay.set(replay)
        try:
            returned = run()
        except _Diverged:
            return None
        finally:
            _replay.reset(token)
        return returned if next(replay.remaining, None) is None else None

    def _logged(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(value)  # its owner may change it
        if not isinstance(value, Tensor) or isinstance(value, Symbol):
            return value
        position = max(index for index, known in enumerate(self.tensors) if known is value)
        return _Captured(position, value.shape, value.dtype, value.device)


def are_same(old: Sequence[Any], new: Sequence[Any]) -> bool:
    return len(old) == len(new) and all(a is b for a, b in zip(old, new, strict=True))


def _modes() -> tuple[bool, bool]:
    return torch.is_grad_enabled(), is_autocasting()
