from types import SimpleNamespace

import pytest
import tilelang.language as T
import torch
from tilelang.cpu.language import Kernel

from fused_softmax.runtime import targets
from fused_softmax.runtime.cpu_source import generate
from fused_softmax.runtime.cxx import build_library
from fused_softmax.runtime.tables import table_path
from fused_softmax.runtime.tracing import program
from fused_softmax.tools import info
from tests.support import python

SOFTMAX = "import torch, fused_softmax as f; f.softmax(torch.ones(3))"


@pytest.fixture
def gpus(monkeypatch, tables):
    """What PyTorch would say of an H100 and a T4."""
    sizes = {"multi_processor_count": 132, "shared_memory_per_block_optin": 232448}
    devices = [
        SimpleNamespace(name="NVIDIA H100", major=9, minor=0, **sizes),
        SimpleNamespace(name="Tesla T4", major=7, minor=5, **sizes),
    ]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(devices))
    monkeypatch.setattr(torch.cuda, "get_device_properties", devices.__getitem__)
    monkeypatch.setattr(targets, "_cuda_gpu", targets._cuda_gpu.__wrapped__)


def test_a_missing_compiler_names_the_remedy(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(RuntimeError, match=r"install g\+\+"):
        build_library("", tmp_path, [])


def test_a_missing_nvcc_names_the_remedy(tmp_path):
    code = "import fused_softmax as f, torch\nwith f.emulate('sm_80'): f.softmax(torch.ones(3))"
    assert "install this package's `nvcc` extra" in python("-c", code, fails=True, CUDA_HOME=tmp_path).stderr


def test_an_old_gpu_names_the_remedy(gpus):
    with pytest.raises(RuntimeError, match="Tesla T4 is sm_75: use an sm_80"):
        targets.target_of(torch.device("cuda", 1))


def test_an_unknown_simd_level_names_the_choices():
    done = python("-c", SOFTMAX, fails=True, FUSED_SOFTMAX_SIMD="mmx")
    assert "FUSED_SOFTMAX_SIMD is 'mmx'; unset it, or pick one of" in done.stderr


def test_info_works_with_no_compiler_at_all(tmp_path):
    nothing = {"CXX": "no-such-compiler", "CUDA_HOME": tmp_path, "FUSED_SOFTMAX_CACHE": tmp_path}
    done = python("-m", "fused_softmax", "info", FUSED_SOFTMAX_SIMD="portable", **nothing)
    for expected in ("SIMD level portable", "install g++", "`nvcc` extra", f"{tmp_path}, 0 entries"):
        assert expected in done.stdout
    assert done.stderr == ""


def test_info_shows_each_gpu_and_its_table(gpus):
    table_path("Tesla T4").write_text("{")
    lines = {line[:10].strip(): line[10:] for line in info.report()}
    assert lines["GPU 0"] == "NVIDIA H100, sm_90a" and "use an sm_80" in lines["GPU 1"]
    assert str(table_path("NVIDIA H100")) in lines["Tuning 0"] and "cannot be read" in lines["Tuning 1"]
    assert "unusable" not in lines["C++"] + lines["nvcc"]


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
