"""The interpreter's headers depend on each other one way, and each includes what it uses."""

import graphlib
import re
import subprocess

import pytest

from fused_softmax.runtime.compiling.cxx import find_compiler
from tests.support import ROOT, exhaustive

HEADERS = {path.name: path for path in sorted((ROOT / "fused_softmax/emulator/native").glob("*.h"))}


def test_the_includes_have_no_cycle():
    graph = {name: re.findall(r'#include "(.*)"', path.read_text()) for name, path in HEADERS.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert (order[0], order[-1]) == ("machine.h", "entry.h")
    assert set(graph["entry.h"]) == HEADERS.keys() - {"entry.h"}  # or some handlers would be missing


@pytest.mark.parametrize("name", HEADERS)
def test_no_header_declares_a_function_that_another_defines(name):
    """That would hide a cycle from the includes."""
    source = HEADERS[name].read_text()
    for function in re.findall(r"^(?:inline|static) [^=(]*?(\w+)\([^{]*?\);", source, re.MULTILINE):
        assert f"HANDLER({function.removeprefix('handle_')})" in source


@exhaustive
@pytest.mark.parametrize("name", HEADERS)
def test_a_header_compiles_alone(name):
    command = [
        find_compiler(),
        "-std=c++17",
        "-fsyntax-only",
        "-Werror",
        f"-include{HEADERS[name]}",
        "-xc++",
        "-",
    ]
    done = subprocess.run(command, input="", text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
