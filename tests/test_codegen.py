"""What the compiler made of the GPU kernels. `python -m benchmarks.codegen` covers more of them."""

import re
from dataclasses import replace

import pytest
import torch

from attention import planning
from attention.specs import HopperBackward, HopperForward, Variant
from benchmarks import codegen, sass
from fused_softmax import emulate, plan
from fused_softmax.runtime.targets import Gpu
from tests.support import exhaustive, usually

PLAIN = Variant("bfloat16")


def assemble(spec, arch):
    assembly = sass.assemble(spec, arch)
    assert codegen.faults(spec, assembly, Gpu.named(arch)) == []
    return assembly


def row_spec(op, shape, dtype=torch.float32, arch="sm_90a", **options):
    with emulate(arch):
        return plan(op, shape, dtype, dim=1, **options)._spec


@pytest.mark.parametrize(
    ("arch", "dim"),
    [*(("sm_80", dim) for dim in (64, 80, 128, 256)), ("sm_86", 256), ("sm_100a", 128), ("sm_120a", 128)],
)
@usually("sm_80-64")
def test_portable_attention_uses_mma_and_16_byte_copies(arch, dim):
    assembly = assemble(planning.forward(PLAIN, (dim, dim), Gpu.named(arch)), arch)
    assert assembly.mix["HMMA"] and set(assembly.loads) == {"16"}
    assert "ld.global" not in assembly.ptx


@pytest.mark.parametrize(
    "spec",
    [
        *(planning.forward(PLAIN, (dim, dim), Gpu.named("sm_90a")) for dim in (64, 80, 128, 256)),
        *(HopperForward(PLAIN, *sizes) for sizes in [(64, 64, 192, 128, 384), (128, 128, 128, 128, 256)]),
        *(HopperBackward(PLAIN, *sizes) for sizes in [(64, 64, 128, 128, 256), (128, 128, 64, 128, 256)]),
    ],
    ids=lambda spec: f"{type(spec).__name__}-{spec.dim}",
)
@usually("Forward-128")
def test_hopper_attention_uses_wgmma_and_tma(spec):
    assembly = assemble(spec, "sm_90a")
    assert assembly.mix["HGMMA"] and not assembly.mix["HMMA"] and set(assembly.loads) == {"TMA"}
    # setmaxnreg would wait for ever for registers that the block was not launched with.
    producer, consumer = sorted(map(int, re.findall(r"setmaxnreg\S+ (\d+)", assembly.ptx)))
    assert producer * 128 + consumer * spec.threads <= assembly.registers * assembly.threads


def test_the_hand_scheduled_forward_exponentiates_under_a_product():
    loop = " ".join(assemble(HopperForward(PLAIN, 128, 128, 128, 128, 256), "sm_90a").main_loop)
    _, between_the_waits, _ = loop.split("WARPGROUP.DEPBAR")
    assert between_the_waits.count("MUFU.EX2") == loop.count("MUFU.EX2") >= 64


@pytest.mark.parametrize(("program", "dim"), [(planning.backward, 128), (planning.decode, 128)])
@exhaustive
def test_backward_and_decode_use_tensor_cores(program, dim):
    assert assemble(program(PLAIN, (dim, dim), Gpu.named("sm_90a")), "sm_90a").mix["HMMA"]


@pytest.mark.parametrize("width", [96, 4096, 32768])
def test_softmax_reads_each_element_once_in_16_byte_loads(width):
    spec = row_spec("softmax", (5, width), arch="sm_80")
    assert assemble(spec, "sm_80").loads == {"16": spec.tile.rows * spec.tile.cols // spec.tile.threads // 4}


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
@exhaustive
def test_the_fullest_row_kernels_neither_spill_nor_use_atomics(op, shape, dtype):
    assembly = sass.assemble(row_spec(op, shape, dtype), "sm_90a")
    assert not assembly.spilled_bytes and not re.search(r"\b(atom|red)\.", assembly.ptx)


def test_each_kind_of_fault_is_reported():
    spec, gpu = row_spec("softmax", (5, 101)), Gpu.named("sm_90a")
    assembly = sass.assemble(spec, "sm_90a")
    assert codegen.faults(spec, assembly, gpu) == ["its main loop has 16 narrow loads"]
    remarks = [
        "(C7510) Potential Performance Loss: wgmma.mma_async instructions are serialized",
        "(C7508) 'setmaxnreg' ignored; unable to determine register count at entry",
    ]
    log = "\n".join([assembly.log.replace("0 bytes spill stores", "8 bytes spill stores"), *remarks])
    faults = codegen.faults(spec, replace(assembly, log=log, main_loop=[], shared_bytes=2**18), gpu)
    assert faults == ["it spills 8 bytes", "it has too much shared memory", *remarks]
