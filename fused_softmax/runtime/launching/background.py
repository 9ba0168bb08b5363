"""Loads kernels side by side, each on a thread of its own.

TileLang recurses deeply, and must not meet the caller's PyTorch modes. Its passes, NVRTC and g++ all run
without the GIL.
"""

import atexit
import os
import shutil
import sys
import threading
from concurrent.futures import Future, wait

from fused_softmax.runtime.cache import disk
from fused_softmax.runtime.spec import Kernel, Loader, Spec

_STACK_BYTES = 2**26
_PROGRESS_SECONDS = 0.5


class _Loading(threading.Thread):
    """Loads one kernel. `missed_cache` is settled as soon as it is known."""

    def __init__(self, target: Loader, spec: Spec) -> None:
        super().__init__(name=f"{spec.title} for {target}", daemon=True)
        self._loader = target
        self._spec = spec
        self.kernel = Future[Kernel]()
        self.missed_cache = Future[bool]()

    def run(self) -> None:
        disk.on_miss.set(lambda: self._report(missed=True))
        try:
            self.kernel.set_result(self._loader.load(self._spec))
        except BaseException as error:
            del _loads[self._loader, self._spec]  # the next call tries again
            self.kernel.set_exception(error)
        finally:
            self._report(missed=False)
            _running.discard(self)

    def _report(self, missed: bool) -> None:
        if not self.missed_cache.done():
            self.missed_cache.set_result(missed)


_loads: dict[tuple[Loader, Spec], Future[Kernel]] = {}
_running: set[_Loading] = set()
_starting = threading.Lock()


def start(target: Loader, spec: Spec) -> Future[Kernel]:
    """Starts to load a kernel, unless that has been done."""
    kernel = _loads.get((target, spec))
    if kernel is not None:
        return kernel
    with _starting:
        return _loads.get((target, spec)) or _start_thread(target, spec)


def finish(kernel: Future[Kernel]) -> Kernel:
    """Waits for a kernel, and meanwhile shows a terminal what is being compiled."""
    is_slow = bool(wait([kernel], _PROGRESS_SECONDS).not_done)
    if is_slow and not os.environ.get("FUSED_SOFTMAX_QUIET"):
        _show_progress_until(kernel)
    return kernel.result()


def is_compiling() -> bool:
    """Whether a kernel that is being loaded was not in the disk cache."""
    return any(each.missed_cache.result() for each in list(_running))


def _start_thread(target: Loader, spec: Spec) -> Future[Kernel]:
    loading = _Loading(target, spec)
    _loads[target, spec] = loading.kernel
    _running.add(loading)
    usual_stack_bytes = threading.stack_size(_STACK_BYTES)
    try:
        loading.start()
    except RuntimeError:  # the process may start no more threads
        del _loads[target, spec]
        _running.discard(loading)
        raise
    finally:
        threading.stack_size(usual_stack_bytes)
    return loading.kernel


def _show_progress_until(kernel: Future[Kernel]) -> None:
    from tqdm import tqdm

    class Line(tqdm):
        monitor_interval = 0  # or its thread would outlive the line

    Line.set_lock(threading.RLock())  # tqdm's own would settle multiprocessing's start method
    columns, rows = shutil.get_terminal_size()
    text = "[{elapsed}] Compiling {desc}"
    with Line(bar_format=text, ncols=columns - 1, nrows=rows, disable=None, leave=False) as line:
        while not kernel.done():
            line.set_description_str(", ".join(sorted(each.name for each in list(_running))))
            wait([kernel], _PROGRESS_SECONDS)


def _before_fork() -> None:
    """A child would inherit TileLang's state half changed, and wait for threads that it does not have."""
    _starting.acquire()
    for each in list(_running):
        each.join()


@atexit.register
def _before_exit() -> None:
    """The C++ runtime must not be torn down around a pass. After Ctrl-C, the signal ends the process."""
    if not isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
        for each in list(_running):
            each.join()


os.register_at_fork(before=_before_fork, after_in_parent=_starting.release, after_in_child=_starting.release)
