"""The path that CUDA tensors take, without a GPU: TileLang's compiled host code calls a fake driver,
whose launches the emulator executes. The driver must be loaded before TileLang, so this is its own process.
"""

import ctypes
import re
import sys
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_uint, c_uint64, c_void_p
from dataclasses import dataclass
from itertools import islice
from unittest import mock

import pytest
import torch

import attention
import fused_softmax
from benchmarks.fake_driver import install, labelled_as_cuda
from fused_softmax.emulator import context, driver
from fused_softmax.emulator.machine import Executable, Geometry, Schedule
from fused_softmax.runtime.targets import Gpu, cpu_stand_in
from tests.support import ROOT, exhaustive, python, usually

running = {}


@CFUNCTYPE(c_int, c_char_p, POINTER(c_uint), POINTER(c_void_p))
def on_launch(name, geometry, values):
    executable = running["host"].executables[name.decode()]
    params = bytearray(executable.kernel.params.end)
    for index, (address, size) in enumerate(executable.kernel.params.variables):
        params[address : address + size] = ctypes.string_at(values[index], size)
    shape = Geometry(tuple(geometry[:3]), tuple(geometry[3:6]), geometry[6], geometry[7], bool(geometry[8]))
    executable.run(shape, bytes(params), [range(2**63)], Schedule())
    running["launched"] = True
    return 0


@CFUNCTYPE(
    c_int, c_void_p, c_int, c_int, c_void_p, *[POINTER(c_uint64)] * 2, *[POINTER(c_uint)] * 2, *[c_int] * 4
)
def on_tensor_map(out, dtype, rank, base, extents, strides, box, steps, *modes):
    arrays = (*extents[:rank], 2, *strides[: rank - 1], *box[:rank], *steps[:rank])
    ctypes.memmove(out, driver.encode_tensor_map(dtype, rank, base, *arrays, *modes), 128)
    return 0


@dataclass(frozen=True)
class FakeGpu(Gpu):
    def load(self, spec):
        kernel = super().load(spec)
        main = kernel.main

        def call(*values):
            running["host"] = context._host_program(spec, self.arch)
            main(*map(labelled_as_cuda, values))
            assert running.pop("launched")

        kernel.main = call
        return kernel


def calls(arch):
    torch.manual_seed(0)
    x, q = torch.randn(9, 1000), torch.randn(2, 150, 2, 64, dtype=torch.bfloat16)
    yield fused_softmax.softmax(x.repeat(1, 50).bfloat16()[:2])  # a cluster, where there are any
    yield attention.flash_attn_func(q, q[:, :99, :1], q[:, 1:100, 1:], causal=True)
    yield fused_softmax.softmax(x)
    if arch == "sm_90a":
        from tests.fused_softmax.emulator.test_clusters import add_one  # it imports TileLang

        fused_softmax.launch(add_one, ones := torch.zeros(64), -1)
        yield ones
    yield fused_softmax.softmax(x[:1])
    yield fused_softmax.softmax(x[0].expand(3, -1))
    yield fused_softmax.softmax(x.double(), scale=0.1, mask=x[0] > 0, causal=True)
    yield fused_softmax.reduce(x.repeat(1, 40)[:1], "argmax")  # split, through a workspace
    yield fused_softmax.cross_entropy(x, torch.arange(9), ignore_index=3, label_smoothing=0.1)
    yield attention.flash_attn_func(q[:1, :1], q[:1], q[1:])
    flags = x[0] > 0
    yield attention.flash_attn_func(q, q, q, mask_mod=lambda b, h, i, j: flags[j] | (i == j) | flags[0])
    cache = torch.ones_like(q)
    yield attention.flash_attn_with_kvcache(q[:, :1], cache, cache, q[:, 1:2], q[:, 1:2], cache_seqlens=9)
    pages, table = q.view(-1, 12, 2, 64), torch.arange(24, dtype=torch.int32).view(2, 12)
    for size in (8, 12):  # the size of TMA's box is an argument, and only the first can use it
        yield attention.flash_attn_with_kvcache(
            q[:, :1], *[pages[:, :size]] * 2, block_table=table.repeat(1, 2)
        )
    tokens, edges = q[0].clone().requires_grad_(), torch.tensor([3, 3, 140], dtype=torch.int32)
    out = attention.flash_attn_varlen_func(tokens, tokens, tokens, edges, edges, 137, 137)
    yield from torch.autograd.grad(out, tokens, tokens)
    out = attention.flash_attn_func(q.requires_grad_(), q, q, deterministic=True)
    yield from torch.autograd.grad(out, q, q)
    from examples import hopper_attention, tiled_attention  # they import TileLang

    heads = q[:1].half().transpose(1, 2)
    yield from torch.autograd.grad(tiled_attention.tiled_attention(heads, heads, heads, True)[0], q, heads)
    if arch == "sm_90a":
        yield hopper_attention.hopper_attention(heads, heads, heads, True)


def main(arch, which):
    count = {"few": 4, "all": None}[which]
    install(on_launch=on_launch, on_tensor_map=on_tensor_map)

    def results_and_launches():
        with mock.patch.object(Executable, "run", autospec=True, side_effect=Executable.run) as run:
            return list(islice(calls(arch), count)), [call.args[1] for call in run.call_args_list]

    with fused_softmax.emulate(arch):
        expected, expected_launches = results_and_launches()
    cpu_stand_in.set(FakeGpu.named(arch))
    results, launches = results_and_launches()
    assert launches == expected_launches
    assert all(map(torch.equal, results, expected))


@pytest.mark.skipif(torch.version.cuda is not None, reason="this PyTorch loads the real CUDA runtime first")
@pytest.mark.parametrize(("arch", "which"), [("sm_90a", "few"), ("sm_90a", "all"), ("sm_80", "all")])
@usually("few")
def test_tilelangs_runtime_launches_what_the_emulator_does(arch, which):
    done = python(__file__, arch, which, PYTHONPATH=ROOT, FUSED_SOFTMAX_QUIET=1)
    assert done.stdout + done.stderr == ""


@pytest.mark.skipif(torch.version.cuda is not None, reason="this PyTorch loads the real CUDA runtime first")
@exhaustive
def test_the_launch_path_is_timed():
    assert re.search(
        r"softmax +\| +1 \| +\d", python("-m", "benchmarks.launch_path", "--only", "softmax").stdout
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
