"""What the compiler made of the GPU kernels. `python -m benchmarks.codegen` covers more of them."""

import re
from dataclasses import replace

import pytest
import torch

from attention import flash_attn_varlen_func, flash_attn_with_kvcache
from attention.kernels.gpu.specs import CudaSpec
from attention.kernels.variant import Variant
from attention.plan.backends import chosen_kernel
from attention.plan.gpu.tiles import KernelCase
from attention.plan.protocols import Program
from benchmarks import codegen, main_loops, sass
from benchmarks.iterations import count_iterations
from fused_softmax import emulate, plan
from fused_softmax.runtime.targets import Gpu
from fused_softmax.tools.precompile import kernels_of
from tests.attention.variants import CALLS, DIMS, attention_kernels
from tests.support import exhaustive, exhaustive_except, quick_for


def default_kernel(program, dim, arch):
    return chosen_kernel(Gpu.named(arch), KernelCase(Program(program), Variant("bfloat16"), (dim, dim)))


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
@exhaustive_except(arch="sm_80", dim=64)
@quick_for(arch="sm_80", dim=64)
def test_portable_attention_uses_mma_and_16_byte_copies(arch, dim):
    assembly = assemble(default_kernel("forward", dim, arch), arch)
    assert assembly.mix["HMMA"] and set(assembly.loads) == {"16"}
    assert "ld.global" not in assembly.ptx


@pytest.mark.parametrize("dims", DIMS, ids=lambda dims: f"{dims[0]}-{dims[1]}")
@pytest.mark.parametrize("name", CALLS)
@exhaustive_except(
    dict(name="dense", dims=[(64, 64), (128, 128), (256, 256)]),
    dict(name=["packed", "paged decode"], dims=(64, 64)),
)
def test_hopper_attention_uses_wgmma_and_tma_and_does_not_spill(name, dims):
    for spec in attention_kernels(name, dims, Gpu.named("sm_90a")):
        assembly = sass.assemble(spec, "sm_90a")
        assert not assembly.spilled_bytes and not assembly.complaints, spec
        kinds = {opcode.partition(".")[0] for opcode in assembly.opcodes}
        assert kinds >= {"HGMMA", "UTMALDG"} and "HMMA" not in kinds


def serving_kernels(q_dim, pool, gpu):
    """Those of a paged step, dense and packed. Values are the first 512 columns of a pool of 576."""
    q, index = torch.zeros(2, 1, 64, q_dim, dtype=torch.bfloat16), torch.zeros(2, 1, dtype=torch.int32)
    k, v = (pool[0], pool[0, ..., :512]) if q_dim == 576 else pool

    def calls():
        flash_attn_with_kvcache(q, k, v, cache_seqlens=index[:, 0], page_table=index)
        edges = torch.arange(3, dtype=torch.int32)
        flash_attn_varlen_func(q[:, 0], k, v, edges, None, 1, seqused_k=index[:, 0], block_table=index)

    return [spec for spec in kernels_of(calls, gpu) if isinstance(spec, CudaSpec)]


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
@pytest.mark.parametrize(
    ("dim", "dtype"),
    [(576, "bfloat16"), (512, "bfloat16"), *((128, f"float8_{kind}") for kind in ("e4m3fn", "e5m2"))],
)
@exhaustive_except(arch="sm_90a", dim=576)
def test_decode_of_wide_heads_and_8_bit_caches_does_not_spill(dim, dtype, arch):
    pool = torch.zeros(2, 4, 64, 1, dim, dtype=getattr(torch, dtype))
    specs = serving_kernels(dim, pool, Gpu.named(arch))
    assert specs
    for spec in specs:
        assembly = sass.assemble(spec, arch)
        assert not assembly.spilled_bytes and not assembly.complaints, spec


def test_hoppers_kernels_for_a_wide_8_bit_cache_assemble():
    """With a second producer warpgroup, ptxas has too few registers for a wide head's wgmma."""
    pool = torch.zeros(2, 4, 64, 1, 576, dtype=torch.float8_e4m3fn)
    specs = serving_kernels(576, pool, Gpu.named("sm_90a"))
    assert specs and all(sass.assemble(spec, "sm_90a").mix["HMMA"] for spec in specs)


# FlashAttention 4.0.0b43's unmasked and masked iterations, from `python -m benchmarks.codegen --loops`.
@pytest.mark.parametrize(
    ("name", "unmasked", "masked"),
    [
        *[("forward 64", 431, 528), ("forward 128", 469, 560), ("forward 256", 473, 513)],
        *[("backward 64", 710, 710), ("backward 128", 439, 439), ("backward 256", 411, 411)],
    ],
)
def test_the_main_loops_are_as_lean_as_flash_attention_4s(name, unmasked, masked):
    found = count_iterations(main_loops.our_kernel(*main_loops.CASES[name]).listing)
    assert found.unmasked.total() <= 1.05 * unmasked and found.masked.total() <= 1.15 * masked


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_the_hopper_forward_exponentiates_under_a_product(dim):
    spec = default_kernel("forward", dim, "sm_90a")
    loop = " ".join(assemble(spec, "sm_90a").main_loop)
    _, between_the_waits, _ = loop.split("WARPGROUP.DEPBAR")
    assert between_the_waits.count("MUFU.EX2") == loop.count("MUFU.EX2") >= spec.keys // 2


@pytest.mark.parametrize("program", ["backward", "decode"])
@exhaustive
def test_portable_backward_and_decode_use_tensor_cores(program):
    assert assemble(default_kernel(program, 128, "sm_80"), "sm_80").mix["HMMA"]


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
