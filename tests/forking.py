"""Runs Python in a process of its own, without the seconds that importing PyTorch and TileLang takes.

The process is a fork of `isolation`'s server, which has imported both and done nothing else. A test of an
import, of a process's exit, or of a command that itself uses that server needs `support.python` instead.
The server keeps the environment that it starts in, so pass a variable to `forked` rather than patch it first.
"""

import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path
from subprocess import CompletedProcess
from types import ModuleType

import fused_softmax.tools.isolation  # noqa: F401 (it tells the server what to import)

SECONDS_LIMIT = 3000  # for any process of a test's, so that one that hangs ends


def forked(*arguments, fails=False, **environment):
    """Like `support.python`, for the arguments "-c" and code, "-m" and a module, or a script."""
    arguments = [str(argument) for argument in arguments]
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, "stdout"), Path(folder, "stderr")]
        process = multiprocessing.get_context("forkserver").Process(
            target=_run, args=(arguments, environment, outputs)
        )
        process.start()
        process.join(SECONDS_LIMIT)
        process.kill()
        process.join()
        done = CompletedProcess(arguments, process.exitcode, *(path.read_text() for path in outputs))
    assert bool(done.returncode) == fails, done.stdout[-3000:] + done.stderr[-3000:]
    return done


def _run(arguments, environment, outputs):
    os.environ.clear()
    os.environ.update(environment)
    for stream, path in zip((sys.stdout, sys.stderr), outputs, strict=True):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), stream.fileno())
    if arguments[0] == "-c":
        sys.modules["__main__"] = ModuleType("__main__")  # where pickle looks for the code's functions
        exec(arguments[1], vars(sys.modules["__main__"]))
    elif arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(arguments[0], run_name="__main__")
