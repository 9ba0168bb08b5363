"""An edit retranslates the kernels that depend on it, and no others."""

import importlib.metadata
import json
import os
import shutil
import sys
import time

import pytest

from fused_softmax.runtime.cache import dependencies
from fused_softmax.runtime.compiling.translating import TILELANG_VERSION
from tests.support import ROOT, python

# A package of a few lines. Each module's name says how `kernel` depends on it, if at all.
TOY = {
    "__init__": "from toy.unused import a\n__all__ = ['a']\nVERSION = 1",
    "unused": "a = 1",
    "kernel": '''
import toy.whole_module as whole
from toy import submodule
from toy.blocks import used
from . import whole_package
from .relative import *

NAMED_ONLY = "toy.unused:a"

def build():
    """A docstring."""
    from toy.in_function import a
    return import_module("toy.by_string"), pkgutil.resolve_name("toy.by_name:a")

@T.macro
def macro():
    return 1
''',
    "whole_module": "from toy.transitive import a",
    "transitive": "import toy.kernel",
    **dict.fromkeys(("submodule", "relative", "in_function", "by_string", "by_name"), "a = 1"),
    "blocks/__init__": "from toy.blocks.exported import a as used\nfrom toy.blocks.other import b",
    "blocks/exported": "a = 1\nc = 2",
    "blocks/other": "b = 1",
    "whole_package/__init__": "",
    "whole_package/member": "a = 1",
}


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """Returns a function that edits the package, and gives `toy.kernel`'s dependencies as a new process."""
    monkeypatch.setenv("FUSED_SOFTMAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.syspath_prepend(tmp_path)

    def edited(module="kernel", old="", new=""):
        assert old in TOY[module]
        for name, source in (TOY | {module: TOY[module].replace(old, new, 1)}).items():
            path = tmp_path / "toy" / f"{name}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(source)
        importlib.invalidate_caches()
        dependencies._files_in.cache_clear()
        dependencies._cached_dependencies.cache_clear()
        return dependencies.dependencies_of(frozenset({"toy.kernel"}), frozenset({"toy"}))

    return edited


def test_every_kind_of_import_is_followed_without_running_it(toy):
    modules = {f"toy.{name}".replace("/", ".").removesuffix(".__init__") for name in TOY}
    assert set(toy().modules) == modules - {"toy.unused", "toy.blocks.other"}
    assert "toy" not in sys.modules


def test_a_dotted_import_reaches_its_whole_package_if_the_code_uses_that(toy):
    assert "toy.unused" in toy("transitive", "import toy.kernel", "import toy.kernel\ntoy.unused.a").modules


@pytest.mark.parametrize(
    ("edit", "changes_code", "changes_lines"),
    [
        (("blocks/exported", "a = 1", "a = 2"), True, False),
        (("blocks/__init__", "import a as used", "import c as used"), True, False),
        (("__init__", "VERSION = 1", "VERSION = 2"), True, False),
        (("blocks/other", "b = 1", "b = 2"), False, False),
        (("__init__", "__all__ = ['a']", "from toy.blocks import b\n__all__ = ['a', 'b']"), False, False),
        (("blocks/exported", "a = 1", '"""A docstring."""\n# a comment\na = (1)'), False, False),
        (("kernel", "A docstring.", "Another."), False, False),
        (("kernel", "A docstring.", "A longer\ndocstring."), False, True),
    ],
    ids=[
        "a block",
        "which block is exported",
        "an __init__'s own code",
        "an unused block",
        "a new export",
        "comments",
        "a docstring",
        "a docstring that moves a macro",
    ],
)
def test_what_an_edit_changes(toy, edit, changes_code, changes_lines):
    before, after = toy(), toy(*edit)
    assert (after.code != before.code, after.macro_lines != before.macro_lines) == (
        changes_code,
        changes_lines,
    )


def test_a_warm_cache_parses_nothing(toy, monkeypatch):
    before = toy()
    monkeypatch.setattr(dependencies, "parse_module", None)
    assert toy() == before


def test_the_key_has_the_pinned_tilelang():
    assert f'"tilelang=={TILELANG_VERSION}"' in (ROOT / "pyproject.toml").read_text()
    assert importlib.metadata.version("tilelang") == TILELANG_VERSION


USUAL_KERNELS = """
import json, sys, torch
from fused_softmax.runtime.compiling import translating
from fused_softmax.runtime.targets import Gpu, native_cpu
from fused_softmax.tools.precompile import usual_kernels

kernels = {}
for target in (native_cpu(), Gpu.named("sm_80"), Gpu.named("sm_90a")):
    translator = translating.CUDA_TRANSLATOR if isinstance(target, Gpu) else translating.CPU_TRANSLATOR
    for spec in usual_kernels(target, torch.bfloat16, [(9, 64)], [64], causal=True):
        kernels.setdefault(" ".join([spec.program, *spec.program_modules()[1:]]), (spec, translator, target))
"""
IDENTITIES = """
print(json.dumps({name: translating.identity(*kernel[:2]) for name, kernel in kernels.items()}))
assert "tilelang" not in sys.modules
"""


@pytest.fixture
def copy(tmp_path):
    """A folder with both packages."""
    for package in ("fused_softmax", "attention"):
        shutil.copytree(ROOT / package, tmp_path / package)
    return tmp_path


def run_in(folder, code):
    return python("-c", code, cwd=folder, PYTHONPATH=folder, FUSED_SOFTMAX_CACHE=folder / "cache").stdout


def append(path, text="EDITED = True\n"):
    path.write_text(path.read_text() + text)


def test_an_edit_of_the_library_changes_only_the_kernels_that_depend_on_it(copy):
    original = json.loads(python("-c", USUAL_KERNELS + IDENTITIES).stdout)

    def changed():
        now = json.loads(run_in(copy, USUAL_KERNELS + IDENTITIES))
        return {program for program in original if now[program] != original[program]}

    for folder in ("attention/plan", "attention/api", "fused_softmax/rows/plan", "fused_softmax/rows/api"):
        for path in (copy / folder).rglob("*.py"):
            append(path)
    for pattern in ("launching/**/*.py", "tuning/*.py", "pytorch/op.py", "pytorch/dispatch.py"):
        for path in (copy / "fused_softmax/runtime").glob(pattern):
            append(path)
    for path in copy.rglob("*.py"):
        append(path, "# a comment\n")
    append(copy / "attention/kernels/sm80/backward.py")
    assert changed() == {"attention.kernels.sm80.backward:backward"}

    append(copy / "fused_softmax/blocks/cpu/panels.py")
    by_the_block = changed() - {"attention.kernels.sm80.backward:backward"}
    assert "attention.kernels.cpu.forward:forward" in by_the_block
    assert all(".cpu." in program for program in by_the_block)


def test_tracing_a_kernel_runs_no_code_outside_its_dependencies():
    """The profiler sees every function that runs. Modules are imported first: their bodies do not count."""
    trace = """
import os
from importlib.util import find_spec
from fused_softmax.runtime.spec import import_with_tilelang
folders = tuple(sys.modules[name].__path__[0] + os.sep for name in ("fused_softmax", "attention"))

def note(frame, event, argument):
    if event == "call" and frame.f_code.co_filename.startswith(folders):
        ran.add(frame.f_code.co_filename)

for program, (spec, translator, target) in kernels.items():
    ran = set()
    for module in spec.program_modules():
        import_with_tilelang(module)
    sys.setprofile(note)
    spec.build()
    sys.setprofile(None)
    outside = ran - {find_spec(name).origin for name in translating.dependencies(spec, translator).modules}
    assert find_spec(module).origin in ran and not outside, (program, outside)
print(len(kernels))
"""
    assert int(python("-c", USUAL_KERNELS + trace).stdout) > 10


def test_a_kernel_is_not_kept_if_its_code_is_edited_under_the_process(copy):
    """The process has the old `specs.py` in memory, and would store its kernel under the new one's hash."""
    code = """
import pathlib, time, torch, fused_softmax
time.sleep(0.02)  # mtimes are coarse
path = pathlib.Path("fused_softmax/rows/specs.py")
path.write_text(path.read_text() + "EDITED = True")
assert fused_softmax.reduce(torch.ones(3), "sum") == 3
"""
    run_in(copy, code)
    assert list((copy / "cache").glob("*.so"))
    assert not [path for path in (copy / "cache").glob("*.json") if b'"source"' in path.read_bytes()]


def test_a_file_from_a_clock_that_runs_ahead_is_not_taken_for_edited(toy, tmp_path, monkeypatch):
    toy()
    monkeypatch.setattr(dependencies, "_IMPORT_TIME", time.time() - 60)
    assert dependencies.is_edited_since_import("toy.kernel")
    os.utime(tmp_path / "toy/kernel.py", (time.time() + 3600,) * 2)
    assert not dependencies.is_edited_since_import("toy.kernel")
