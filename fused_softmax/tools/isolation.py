"""Runs work in a process of its own: a kernel that faults or hangs takes the CUDA context with it."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import torch
from tqdm import tqdm

from fused_softmax.runtime.spec import Spec
from fused_softmax.runtime.targets import Target

Result = TypeVar("Result")
_COMPILE_SECONDS = 600  # a timeout, far over what any kernel takes

_processes = multiprocessing.get_context("forkserver")
# Imported once, not in every process. But importing TileLang starts CUDA, which a fork then cannot use.
_processes.set_forkserver_preload(["fused_softmax"] if torch.version.cuda else ["fused_softmax", "tilelang"])


@dataclass(frozen=True)
class Failure:
    reason: str

    @staticmethod
    def of(error: Exception) -> "Failure":
        return Failure(f"{type(error).__name__}: {error}")


def isolated(work: Callable[[], Result], seconds: float) -> Result | Failure:
    """Returns what `work` returns in a new process, or how it raised, crashed or ran past `seconds`."""
    receiver, sender = _processes.Pipe(duplex=False)
    process = _processes.Process(target=_report, args=(work, sender), daemon=True)
    process.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(seconds) else Failure(f"it hung for {seconds:g} s")
    except EOFError:
        process.join()
        code = process.exitcode or 0
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        return Failure(f"it crashed: {cause}")
    finally:
        process.kill()
        process.join()


def on_all_cores(works: Iterable[Callable[[], Result]], title: str) -> list[Result | Failure]:
    """Runs each of `works` isolated, a process per core at a time, under a progress bar called `title`."""
    works = list(works)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = pool.map(partial(isolated, seconds=_COMPILE_SECONDS), works)
        return list(tqdm(results, title, len(works), leave=False))


def compile_all(target: Target, specs: Iterable[Spec]) -> dict[Spec, Failure]:
    """Compiles the specs into the disk cache, and returns the failures."""
    specs = list(dict.fromkeys(specs))
    results = on_all_cores((partial(_compile, target, spec) for spec in specs), "Compiling")
    return {spec: result for spec, result in zip(specs, results, strict=True) if result}


def _compile(target: Target, spec: Spec) -> None:
    target.load(spec)


def _report(work: Callable[[], Any], sender: Connection) -> None:
    os.environ["FUSED_SOFTMAX_QUIET"] = "1"  # there is a progress bar
    try:
        sender.send(work())
    except Exception as error:
        sender.send(Failure.of(error))
