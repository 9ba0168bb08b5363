"""The path that CUDA tensors take, without a GPU: a fake driver hands its launches to the emulator."""

import ctypes
import re
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_uint, c_uint64, c_void_p
from dataclasses import dataclass, field
from itertools import islice
from types import SimpleNamespace
from unittest import mock

import pytest
import tilelang.language as T
import torch

import attention
import fused_softmax
from benchmarks import fake_driver
from examples import hopper_attention, tiled_attention
from fused_softmax.emulator.driver import encode_tensor_map
from fused_softmax.emulator.machine import Executable, Schedule
from fused_softmax.emulator.program import program_of
from fused_softmax.runtime.cuda import driver
from fused_softmax.runtime.cuda.host import Geometry, TensorMap
from fused_softmax.runtime.spec import Prebuilt
from fused_softmax.runtime.targets import Gpu, cpu_stand_in
from fused_softmax.runtime.tracing import program
from tests.fused_softmax.emulator.test_clusters import add_one
from tests.support import exhaustive, python, usually

OnLaunch = CFUNCTYPE(c_int, c_char_p, POINTER(c_uint), POINTER(c_void_p), c_int, c_void_p)
running = {}


@OnLaunch
def emulate_launch(name, geometry, values, device, stream):
    executable = running["program"].executables[name.decode()]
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
def emulate_tensor_map(out, dtype, rank, base, extents, strides, box, steps, *modes):
    arrays = extents[:rank], [2, *strides[: rank - 1]], box[:rank], steps[:rank]
    ctypes.memmove(out, encode_tensor_map(TensorMap(dtype, "", *arrays, modes), base), 128)
    return 0


@dataclass(frozen=True)
class FakeGpu(Gpu):
    own: object = field(default_factory=object)  # so that no kernel outlives the fake driver's contexts

    def load(self, spec):
        kernel, emulated = super().load(spec), program_of(spec, self.arch)

        def bind(arguments):
            launch = kernel(arguments)

            def checked(tensors):
                running["program"] = emulated
                launch(tensors)
                assert running.pop("launched")

            return checked

        return bind


@contextmanager
def on_a_fake(arch):
    token = cpu_stand_in.set(FakeGpu.named(arch))
    try:
        with fake_driver.installed(emulate_launch, emulate_tensor_map):
            yield
    finally:
        cpu_stand_in.reset(token)


def calls(arch):
    torch.manual_seed(0)
    x, q = torch.randn(9, 1000), torch.randn(2, 150, 2, 64, dtype=torch.bfloat16)
    yield fused_softmax.softmax(x.repeat(1, 50).bfloat16()[:2])  # a cluster, where there are any
    yield attention.flash_attn_func(q, q[:, :99, :1], q[:, 1:100, 1:], causal=True)
    other = torch.randn_like(q)  # the same plan, at other addresses
    yield attention.flash_attn_func(other, other[:, :99, :1], q[:, 1:100, 1:], causal=True)
    yield fused_softmax.softmax(x)
    if arch == "sm_90a":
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
    heads = q[:1].half().transpose(1, 2)
    yield from torch.autograd.grad(tiled_attention.tiled_attention(heads, heads, heads, True)[0], q, heads)
    if arch == "sm_90a":
        yield hopper_attention.hopper_attention(heads, heads, heads, True)


@pytest.mark.parametrize(("arch", "count"), [("sm_90a", 5), ("sm_90a", None), ("sm_80", None)])
@usually("5")
def test_the_driver_is_asked_for_what_the_emulator_runs(arch, count):
    def results_and_launches():
        with mock.patch.object(Executable, "run", autospec=True, side_effect=Executable.run) as run:
            return list(islice(calls(arch), count)), [call.args[1] for call in run.call_args_list]

    with fused_softmax.emulate(arch):
        expected, expected_launches = results_and_launches()
    with on_a_fake(arch):
        results, launches = results_and_launches()
    assert launches == expected_launches
    assert all(map(torch.equal, results, expected))


@pytest.fixture
def noted():
    """A bound `add_one`, and the device, stream and address of each launch."""
    seen = []

    @OnLaunch
    def note(name, geometry, values, device, stream):
        seen.append((device, stream, c_uint64.from_address(values[0]).value))
        return 719 * (seen[-1][2] == 13)

    with fake_driver.installed(note, stream_of=lambda device: 2**40 + 100 * device + len(seen)):
        yield Gpu.named("sm_90a").load(Prebuilt(add_one))({"x": torch.zeros(64), "bug": -1}), seen


def tensor_at(address, device=0):
    return {"x": SimpleNamespace(get_device=lambda: device, data_ptr=lambda: address)}


def current_context():
    driver.call("cuCtxGetCurrent", ctypes.byref(context := c_void_p()))
    return context.value


def test_a_launch_goes_to_its_tensors_device_and_current_stream_and_leaves_the_context_as_it_was(noted):
    launch, seen = noted

    def both():
        before = current_context()
        launch(tensor_at(2**47, device=0))
        launch(tensor_at(64, device=1))
        assert current_context() == before

    both()
    driver.inside(driver.primary_context(1), both)
    assert seen == [(n % 2, 2**40 + n % 2 * 100 + n, 64 if n % 2 else 2**47) for n in range(4)]


def test_threads_that_share_a_launch_keep_their_own_addresses(noted):
    launch, seen = noted
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(launch, map(tensor_at, addresses := range(16, 64000, 16))))
    assert sorted(address for _, _, address in seen) == list(addresses)


def test_a_failed_launch_raises_the_drivers_error(noted):
    with pytest.raises(RuntimeError, match=r"launch of add_one.* error 719: the fake driver refuses"):
        noted[0](tensor_at(13))
    assert current_context() is None


def test_a_users_launch_follows_its_arguments_and_keeps_no_tensor_alive():
    @program({"x": T.Tensor((size := T.dynamic("size"),), "float32"), "value": T.float32()})
    def fill(args):
        with T.Kernel(size, threads=1) as block:
            args.x[block] = args.value

    with on_a_fake("sm_80"):
        for count, value in [(3, 0.0), (3, -0.0), (5, -0.0), (3, 0.0), (3, 1e39)]:
            fused_softmax.launch(fill, x := torch.ones(count), value)
            assert repr(x) == repr(torch.tensor([value] * count))
    x = weakref.ref(x)
    assert x() is None


def test_a_grid_that_would_wrap_around_is_refused():
    with pytest.raises(ValueError, match="cannot be launched"):
        driver.LaunchConfig.of(Geometry((2**32 + 1, 1, 1), (32, 1, 1), 0))


def test_host_code_that_we_do_not_play_is_left_to_tilelang():
    @program({"x": T.Tensor((32,), "float32"), "value": T.float32()})
    def fill(args):
        with T.Kernel(1, threads=32):
            args.x[T.get_thread_binding()] = args.value
            T.sync_grid()

    arguments = {"value": 2.0, "x": torch.zeros(32)}
    with mock.patch("tilelang.JITKernel.__call__") as call:
        Gpu.named("sm_90a").load(Prebuilt(fill))(arguments)(arguments)
    call.assert_called_once_with(arguments["x"], 2.0)


@exhaustive
def test_the_launch_path_is_timed():
    assert re.search(
        r"softmax +\| +1 \| +\d", python("-m", "benchmarks.launch_path", "--only", "softmax").stdout
    )
