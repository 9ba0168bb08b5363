"""Compiling leaves the process as it was, needs no home, and reads nothing from the working folder."""

import pytest

from fused_softmax.runtime.compiling import nvrtc
from fused_softmax.runtime.compiling.cxx import build_library
from tests.support import exhaustive_except, python

WATCHED = """
import ctypes, faulthandler, gc, logging, multiprocessing, os, signal, sys, threading, time, warnings
import torch, fused_softmax

def handler(number):
    action = ctypes.create_string_buffer(256)
    ctypes.CDLL(None).sigaction(number, None, action)
    return action.raw[:8]

def state():
    return dict(
        excepthook=sys.excepthook,
        path=list(sys.path),
        variables=dict(os.environ),
        handlers={number: handler(number) for number in signal.Signals},
        readline=sys.modules.get("readline", "absent"),
        start_method=multiprocessing.get_start_method(allow_none=True),
        threads=[thread for thread in threading.enumerate() if "tqdm" in repr(type(thread))],
        warnings=list(warnings.filters),
        logging=(logging.root.level, list(logging.root.handlers)),
        others=(os.getcwd(), gc.isenabled(), sys.getrecursionlimit(), sys.getdlopenflags()),
    )

def save():
    time.sleep(1)
    open("checkpoint", "w").close()

faulthandler.enable()
before = state()
%s
after = state()
print([(before[name], after[name]) for name in before if after[name] != before[name]])
multiprocessing.get_context("fork").Process(target=save).start()
raise RuntimeError("the training step failed")
"""
USES = {
    "call": 'assert fused_softmax.reduce(torch.ones(3), "sum") == 3',
    "blocks": "import fused_softmax.blocks",
}


@pytest.mark.parametrize("use", USES)
@exhaustive_except(use="call")
def test_compiling_in_a_container_changes_nothing(tmp_path, use):
    (tmp_path / "primitives.h").write_text("#error the working folder was read")
    home = tmp_path / "home"
    home.touch()  # not even root can make a folder in a file
    settings = dict(HOME=home, FUSED_SOFTMAX_CACHE=tmp_path / "cache")
    done = python("-c", WATCHED % USES[use], cwd=tmp_path, fails=True, **settings)
    assert done.stderr.endswith("the training step failed\n"), done.stderr
    assert done.stdout == "[]\n"
    assert (tmp_path / "checkpoint").exists()


def test_no_compiler_reads_a_header_from_the_working_folder(tmp_path, monkeypatch):
    ours = tmp_path / "ours"
    ours.mkdir()
    (ours / "entry.h").write_text('extern "C" int answer() { return 7; }')
    for name in ("entry.h", "prelude.h", "stddef.h"):
        (tmp_path / name).write_text("#error the working folder was read")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FUSED_SOFTMAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CPATH", ":")  # as `export CPATH=$CPATH:...` leaves it: an empty entry is "."
    assert build_library('#include <stddef.h>\n#include "entry.h"', ours, []).answer() == 7
    assert nvrtc.compile_cuda('#include "prelude.h"', "compute_80", []).ptx
