"""What the compiler made of the default GPU kernels."""

import re
import subprocess
from pathlib import Path

import pytest
import torch

from attention import planning
from attention.specs import Variant
from fused_softmax import emulate, plan
from fused_softmax.emulator.context import translation
from fused_softmax.runtime.lowering import nvcc_identity
from fused_softmax.runtime.targets import Gpu

PLAIN = Variant("bfloat16")


def assemble(spec, arch, folder):
    """Returns the PTX and the registers per thread, once ptxas has taken it without a spill or a warning."""
    ptx = translation(spec, arch)["ptx"]
    (folder / "kernel.ptx").write_text(ptx)
    command = [Path(nvcc_identity()[0]).with_name("ptxas"), "-v", f"-arch={arch}", "kernel.ptx"]
    log = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    assert "0 bytes stack frame, 0 bytes spill stores" in log
    assert not re.search("Performance Loss|warning", log)
    return ptx, int(re.search(r"Used (\d+) registers", log)[1])


@pytest.mark.parametrize("dim", [64, 80, 128, 256])
def test_ampere_attention_uses_mma_and_16_byte_copies(dim, tmp_path):
    ptx, _ = assemble(planning.forward(PLAIN, (dim, dim), Gpu.named("sm_80")), "sm_80", tmp_path)
    assert "mma.sync" in ptx
    assert set(re.findall(r"cp\.async\.c[ag]\S* \[.*?\], \[.*?\], (\d+)", ptx)) == {"16"}
    assert "ld.global" not in ptx


@pytest.mark.parametrize("dim", [64, 80, 128, 256])
def test_hopper_attention_uses_wgmma_and_tma(dim, tmp_path):
    ptx, registers = assemble(planning.forward(PLAIN, (dim, dim), Gpu.named("sm_90a")), "sm_90a", tmp_path)
    assert "wgmma.mma_async" in ptx and "cp.async.bulk.tensor" in ptx
    assert "mma.sync" not in ptx and "ld.global" not in ptx
    # setmaxnreg would wait for ever for registers that the block was not launched with.
    producer, consumer = map(int, re.findall(r"setmaxnreg\S+ (\d+)", ptx))
    assert producer + 2 * consumer <= 3 * registers


@pytest.mark.parametrize(("program", "dim"), [(planning.backward, 64), (planning.decode, 128)])
def test_backward_and_decode_use_tensor_cores(program, dim, tmp_path):
    ptx, _ = assemble(program(PLAIN, (dim, dim), Gpu.named("sm_90a")), "sm_90a", tmp_path)
    assert "mma.sync" in ptx and "cp.async" in ptx


@pytest.mark.parametrize("width", [96, 4096, 32768])
def test_softmax_reads_each_element_once_in_16_byte_loads(width, tmp_path):
    with emulate("sm_80"):
        spec = plan("softmax", (5, width))._spec
    ptx, _ = assemble(spec, "sm_80", tmp_path)
    loads = re.findall(r"ld\.global\S*", ptx)
    assert all(".v4." in load for load in loads)
    assert 4 * len(loads) * spec.tile.threads == spec.tile.rows * spec.tile.cols


@pytest.mark.parametrize(
    ("op", "shape", "dtype"),
    [
        ("softmax", (512, 30001), torch.bfloat16),
        ("softmax", (512, 16384), torch.float64),
        ("log_softmax", (512, 50257), torch.bfloat16),
        ("var", (64, 256, 4096), torch.float32),
        ("cumsum", (512, 50257), torch.float32),
    ],
)
def test_the_fullest_row_kernels_neither_spill_nor_use_atomics(op, shape, dtype, tmp_path):
    with emulate("sm_90a"):
        spec = plan(op, shape, dtype, dim=1)._spec
    ptx, _ = assemble(spec, "sm_90a", tmp_path)
    assert not re.search(r"\b(atom|red)\.", ptx)
