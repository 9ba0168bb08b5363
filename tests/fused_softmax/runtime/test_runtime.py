import re
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from cuda import pathfinder

from fused_softmax import emulate, softmax
from fused_softmax.runtime import targets
from fused_softmax.runtime.compiling import cuda_code, nvrtc
from fused_softmax.runtime.compiling.cxx import build_library
from fused_softmax.runtime.compiling.records import CudaTranslation
from fused_softmax.runtime.tuning.tables import table_path
from fused_softmax.tools import info
from tests.forking import forked
from tests.support import exhaustive, python, quick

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
    monkeypatch.setattr(targets.selection, "cuda_gpu", targets.Gpu.of_device)


@quick
def test_a_missing_compiler_names_the_remedy(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(RuntimeError, match=r"install g\+\+"):
        build_library("", tmp_path, [])


@pytest.mark.parametrize(
    ("cuda", "remedy"), [(None, "fused-softmax[nvrtc]"), ("12.8", "cuda-toolkit[nvrtc]==12.8.*")]
)
@quick
def test_a_missing_nvrtc_names_the_remedy_as_info_does(cuda, remedy, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(nvrtc, "library", nvrtc.library.__wrapped__)
    monkeypatch.setattr(
        pathfinder, "load_nvidia_dynamic_lib", Mock(side_effect=pathfinder.DynamicLibNotFoundError)
    )
    with pytest.raises(RuntimeError, match=re.escape(f"not found: pip install '{remedy}'")) as error:
        nvrtc.compile_cuda("", "sm_80", [])
    assert f"NVRTC     unusable: {error.value}" in info.report()


@pytest.mark.parametrize("home", ["", "/no/such/cuda"])
@exhaustive  # the shipped cache of test_precompile.py is made under the same conditions
def test_a_gpu_kernel_needs_no_program_on_the_path_whatever_cuda_home_is(home, tmp_path):
    arguments = ("-m", "fused_softmax", "compile", "--device", "sm_90a", "--rows", "9", "64", "--head-dims")
    done = python(*arguments, PATH="", CUDA_HOME=home, CUDA_PATH=home, FUSED_SOFTMAX_CACHE=tmp_path)
    assert len(list(tmp_path.glob("*.cubin"))) == int(done.stdout.split()[0]) > 0


def test_a_gpu_that_nvrtc_does_not_know_is_named():
    with pytest.raises(RuntimeError, match=r"NVRTC 1\d.* cannot compile for sm_990: .*this GPU"):
        nvrtc.compile_cuda("", "sm_990", [])


@pytest.mark.parametrize(
    ("arch", "reason"),
    [
        ("sm_75", "too old: use sm_80"),
        ("sm_990", "unknown to this NVRTC: use one of sm_80, sm_86"),
        ("sm_80a", "does not exist: use sm_80"),
        ("H100", "must name a GPU architecture"),
        (90, "must name a GPU architecture"),
    ],
)
@quick
def test_an_architecture_that_cannot_be_served_is_refused(arch, reason):
    with pytest.raises(ValueError, match=f"arch .*{reason}"), emulate(arch):
        pass


@pytest.mark.parametrize(
    "capability",
    [  # which ones there are depends on NVRTC's version
        pytest.param(each, marks=() if each in (88, 121) else exhaustive)
        for each in nvrtc.capabilities()
        if each >= 80
    ],
)
def test_every_gpu_that_nvrtc_knows_is_compiled_for_and_emulated(capability):
    x = torch.randn(2, 40000)  # in a cluster, where there are any
    with emulate(f"sm_{capability}"):
        torch.testing.assert_close(softmax(x), x.softmax(-1), rtol=1e-5, atol=0)


def test_a_gpu_later_than_any_that_is_listed_gets_the_limits_that_all_have(monkeypatch):
    monkeypatch.setattr(nvrtc, "capabilities", lambda: [130])
    gpu = targets.Gpu.named("sm_130")
    assert (gpu.arch, gpu.shared_bytes, gpu.cluster, gpu.has_wgmma) == ("sm_130", 99 * 1024, 8, False)


@quick
def test_an_old_gpu_names_the_remedy(gpus):
    with pytest.raises(RuntimeError, match="Tesla T4 is sm_75: use an sm_80"):
        targets.target_of(torch.device("cuda", 1))


@exhaustive
def test_the_launch_path_is_timed():
    assert re.search(
        r"softmax +\| +1 \| +\d", python("-m", "benchmarks.launch_path", "--only", "softmax").stdout
    )


def test_an_unknown_simd_level_names_the_choices():
    done = forked("-c", SOFTMAX, fails=True, FUSED_SOFTMAX_SIMD="mmx")
    assert "FUSED_SOFTMAX_SIMD is 'mmx'; unset it, or pick one of" in done.stderr


def test_info_works_without_a_cxx_compiler(tmp_path):
    nothing = {"CXX": "no-such-compiler", "CUDA_HOME": tmp_path, "FUSED_SOFTMAX_CACHE": tmp_path}
    done = forked("-m", "fused_softmax", "info", FUSED_SOFTMAX_SIMD="portable", **nothing)
    for expected in ("SIMD level portable", "install g++", f"{tmp_path}, 0 entries"):
        assert expected in done.stdout
    assert done.stderr == ""


@quick
def test_info_shows_each_gpu_and_its_table(gpus):
    table_path("Tesla T4").write_text("{")
    lines = {line[:10].strip(): line[10:] for line in info.report()}
    assert lines["GPU 0"] == "NVIDIA H100, sm_90a" and "use an sm_80" in lines["GPU 1"]
    assert str(table_path("NVIDIA H100")) in lines["Tuning 0"] and "cannot be read" in lines["Tuning 1"]
    assert "unusable" not in lines["C++"] + lines["NVRTC"] + lines["Headers"]


def test_cuda_12_does_not_get_what_was_compiled_for_cuda_13(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSED_SOFTMAX_CACHE", str(tmp_path))
    for version, entries in [("13.0", 1), ("13.2", 1), ("12.8", 2)]:
        monkeypatch.setattr(torch.version, "cuda", version)
        cuda_code.cubin(CudaTranslation("__global__ void nothing() {}", [], [], []), "sm_80")
        assert len(list(tmp_path.glob("*.cubin"))) == entries
