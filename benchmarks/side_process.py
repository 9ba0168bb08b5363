"""A side of a comparison in a process of its own, which is stopped whenever it is not asked for something.

The workers of a thread pool spin for a while after a call, and would take the cores from the next side.
"""

import atexit
import multiprocessing
import os
import pkgutil
import signal
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_softmax.tools.timing import burst

_ANSWER_SECONDS = 300  # a timeout, far over what a compilation or a burst of calls takes


class Prepared(NamedTuple):
    """A side's way to do the work. Only `run` is timed."""

    run: Callable[[], Any]
    result: Callable[[Any], Tensor] = lambda returned: returned  # from what `run` returns, in our layout
    remarks: Callable[[], dict[str, str]] = dict  # further columns for the table, asked for after the runs


class SideError(Exception):
    """The side raised an exception, crashed or hung."""


class SideProcess:
    """The process starts with the first request, and again after a crash. It has our number of threads."""

    def __init__(self) -> None:
        self._process: Any = None
        atexit.register(self.close)

    def prepare(self, function: str, *arguments: Any) -> Tensor:
        """Calls `function`, a "module:name" that returns a `Prepared`. Returns one run's result."""
        return torch.from_numpy(self._ask("prepare", function, *arguments))

    def burst(self, count: int) -> float:
        """Returns the mean seconds of `count` runs of what was prepared last."""
        return self._ask("burst", count)

    def remarks(self) -> dict[str, str]:
        return self._ask("remarks")

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._process = None

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, torch.get_num_threads()), daemon=True)
        self._process.start()
        theirs.close()

    def _ask(self, *request: Any) -> Any:
        if self._process is None:
            self._start()
        process = self._process
        os.kill(process.pid, signal.SIGCONT)
        try:
            self._connection.send(request)
            if not self._connection.poll(_ANSWER_SECONDS):
                self.close()
                raise SideError(f"it hung for {_ANSWER_SECONDS} s")
            answer = self._connection.recv()
        except (EOFError, ConnectionError):
            process.join()
            self.close()
            raise SideError(f"it crashed with exit code {process.exitcode}") from None
        os.kill(process.pid, signal.SIGSTOP)
        if isinstance(answer, SideError):
            raise answer
        return answer


class _Side:
    """Answers the requests, inside the process."""

    _prepared: Prepared

    def prepare(self, function: str, *arguments: Any) -> Any:
        self._prepared = pkgutil.resolve_name(function)(*arguments)
        return self._prepared.result(self._prepared.run()).float().numpy()

    def burst(self, count: int) -> float:
        if count > 1:
            self._prepared.run()  # wakes the threads and fills the caches, which short calls would feel
        return burst(self._prepared.run, count)

    def remarks(self) -> dict[str, str]:
        return self._prepared.remarks()


def _serve(connection: Connection, threads: int) -> None:
    os.setpgrp()  # if the benchmark is killed, Linux then ends this process, even while it is stopped
    torch.set_num_threads(threads)
    side = _Side()
    with suppress(EOFError, ConnectionError):  # the benchmark has ended
        while True:
            name, *arguments = connection.recv()
            try:
                answer = getattr(side, name)(*arguments)
            except Exception as error:
                answer = SideError(f"{type(error).__name__}: {error}")
            connection.send(answer)
