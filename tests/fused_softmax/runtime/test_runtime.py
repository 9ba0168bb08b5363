import os
import subprocess
import sys

import pytest
import tilelang.language as T
from tilelang.cpu.language import Kernel

from fused_softmax.runtime.cache import cached_file
from fused_softmax.runtime.cpu_source import generate
from fused_softmax.runtime.cxx import build_library
from fused_softmax.runtime.tracing import program


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSED_SOFTMAX_CACHE", str(tmp_path / "cache"))


def python(code, **environment):
    return subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=os.environ | environment
    )


def test_an_interrupted_write_leaves_no_entry(cache):
    def fail(path):
        path.write_text("half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached_file("key", ".txt", fail)
    assert cached_file("key", ".txt", lambda path: path.write_text("whole")).read_text() == "whole"
    assert cached_file("key", ".txt", fail).read_text() == "whole"


def test_a_changed_header_or_flag_is_built_again(cache, tmp_path):
    (include := tmp_path / "include").mkdir()
    for header, flag in [(10, 1), (20, 1), (20, 2)]:
        (include / "a.h").write_text(f'extern "C" int answer() {{ return {header} + FLAG; }}')
        assert build_library('#include "a.h"', include, [f"-DFLAG={flag}"]).answer() == header + flag


def test_a_missing_compiler_names_the_remedy(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(RuntimeError, match=r"install g\+\+"):
        build_library("", tmp_path, [])


def test_a_warm_call_neither_imports_tilelang_nor_prints():
    code = "import sys, torch, attention, fused_softmax as f; f.softmax(torch.ones(3))\n"
    code += "print('tilelang' in sys.modules)"
    python(code)
    assert python(code).stdout == "False\n"


def test_an_unknown_simd_level_names_the_choices():
    done = python("import torch, fused_softmax as f; f.softmax(torch.ones(3))", FUSED_SOFTMAX_SIMD="mmx")
    assert "FUSED_SOFTMAX_SIMD is 'mmx'; unset it, or pick one of" in done.stderr


def test_a_maximum_that_tilelang_would_miscompile_is_refused():
    n = T.dynamic("n")

    @program({"x": T.Tensor((n,), "float32")})
    def kernel(args):
        with Kernel(n) as i:
            best = T.alloc_local((1,), "float32")
            best[0] = args.x[0]
            best[0] = T.max(best[0], args.x[1])
            args.x[i] = T.max(best[0], args.x[2])

    with pytest.raises(RuntimeError, match=r"use T\.Select"):
        generate(kernel)
