"""Each kind of bug is planted, in a user's kernel or in the PTX of ours, and must be caught."""

import inspect
import re
import struct

import pytest
import tilelang.language as T
import torch

from attention import flash_attn_func
from fused_softmax import EmulationError, emulate, launch, softmax
from fused_softmax.emulator import context
from fused_softmax.emulator.driver import encode_tensor_map
from fused_softmax.emulator.opcodes import decode
from fused_softmax.emulator.program import Program
from fused_softmax.runtime.compiling import cuda_code
from fused_softmax.runtime.language.tracing import program
from fused_softmax.runtime.launching.cuda.host import HostProgram, TensorMap

UNGUARDED = {"tl.disable_safe_memory_legalize": True, "tl.disable_thread_storage_sync": True}


def user_kernel(body):
    """A kernel that runs `body(x, shared, thread, block, n)` on two blocks of 64 threads."""

    @program({"x": T.Tensor((128,), "float32"), "n": T.int32()}, UNGUARDED)
    def kernel(args):
        with T.Kernel(2, threads=64) as block:
            T.macro(body)(args.x, T.alloc_shared((64,), "float32"), T.get_thread_binding(), block, args.n)

    return kernel


def write_at(x, shared, thread, block, n):
    x[block * 64 + thread + n] = 1


def write_shared_at(x, shared, thread, block, n):
    shared[thread + n] = 1
    T.sync_threads()
    x[thread] = shared[63 - thread]


def wide_store_at(x, shared, thread, block, n):
    T.assume(n % 4 == 0)
    for i in T.vectorized(4):
        x[n + i] = 1


def fill_part(x, shared, thread, block, n):
    if thread < 64 - n:
        shared[thread] = 1
    T.sync_threads()
    x[thread] = shared[63 - thread]


def skip_barrier(x, shared, thread, block, n):
    shared[thread] = x[thread]
    if n == 0:
        T.sync_threads()
    x[thread] = shared[63 - thread]


def reuse_without_barrier(x, shared, thread, block, n):
    shared[thread] = 1
    T.sync_threads()
    x[thread] = shared[63 - thread]
    if n == 0:
        T.sync_threads()
    shared[thread] = 2


def await_absent_threads(x, shared, thread, block, n):
    if thread < 64 - 32 * n:
        T.sync_threads(1, 64)
    x[thread] = 1


def shuffle_without_a_lane(x, shared, thread, block, n):
    if thread >= n:
        x[thread] = T.shfl_xor(x[thread], 1)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (write_at, "out-of-bounds access: 4 global bytes"),
        (write_shared_at, "out-of-bounds access: shared"),
        (wide_store_at, "misaligned access"),
        (fill_part, "uninitialised shared memory"),
        (skip_barrier, "uninitialised shared memory|race"),
        (reuse_without_barrier, "race"),
        (await_absent_threads, "deadlock"),
        (shuffle_without_a_lane, "deadlock"),
    ],
)
def test_a_users_bug_is_caught_under_every_schedule(body, message):
    kernel = user_kernel(body)
    for schedule in ("forward", "reverse", "random"):
        with emulate("sm_80", schedule=schedule, seed=3):
            launch(kernel, torch.zeros(128), 0)
            with pytest.raises(EmulationError, match=message):
                launch(kernel, torch.zeros(128), 1)


def test_a_report_names_block_thread_and_source_line():
    @program({"x": T.Tensor((127,), "float32")}, UNGUARDED)
    def kernel(args):
        with T.Kernel(2, threads=64) as block:
            args.x[block * 64 + T.get_thread_binding()] = 1

    line = inspect.currentframe().f_lineno - 2
    where = rf"block \(1, 0, 0\), thread 63, at .*test_faults.py:{line}$"
    with emulate("sm_80"), pytest.raises(EmulationError, match=where):
        launch(kernel, torch.zeros(127))


def last_writer(x, shared, thread, block, n):
    x[n] = block * 64 + thread


def test_schedules_order_the_threads_and_a_seed_repeats():
    kernel = user_kernel(last_writer)

    def winner(schedule, seed=0):
        x = torch.zeros(128)
        with emulate("sm_80", schedule=schedule, seed=seed):
            launch(kernel, x, 0)
        return int(x[0])

    assert (winner("forward"), winner("reverse")) == (127, 0)
    winners = [winner("random", seed) for seed in range(8)]
    assert len(set(winners)) > 3
    assert winners == [winner("random", seed) for seed in range(8)]


@pytest.fixture
def plant(monkeypatch):
    """Rewrites the PTX of the kernels that follow. It uses a seed of its own, so nothing cached is run."""

    def plant(pattern, replacement):
        def program_of(spec, arch):
            translation = cuda_code.translation(spec, arch)
            ptx, count = re.subn(pattern, replacement, cuda_code.ptx(translation, arch))
            assert count, "the pattern is not in the PTX"
            return Program(HostProgram(translation), ptx)

        monkeypatch.setattr(context, "program_of", program_of)
        return hash((pattern, replacement))

    return plant


@pytest.mark.parametrize(
    ("arch", "pattern", "replacement", "message"),
    [
        ("sm_80", r"cp\.async\.wait_(group 0|all);", "", "asynchronous data read before its wait"),
        ("sm_80", r"bar\.sync\s+0;", "", "race|uninitialised|before its wait"),
        ("sm_80", r"ex2\.approx", "ex2.sloppy", "does not know the opcode or a modifier of 'ex2.sloppy"),
        ("sm_90a", r"wgmma\.wait_group\.sync\.aligned 0;", "", "a wgmma accumulator"),
        (
            "sm_90a",
            r"mbarrier\.try_wait\S+ (\w+),[^;]*;",
            r"mov.pred \1, 1;",
            "before its wait|in flight|uninitialised|more threads",
        ),
        ("sm_90a", r"mbarrier\.arrive\.shared[^;]*;", "nanosleep.u32 0;", "deadlock"),
        ("sm_90a", r"wgmma\.fence[^;]*;", "", "no wgmma.fence"),
        ("sm_90a", r"(setmaxnreg\.inc\S+) \d+", r"\1 256", "deadlock.*setmaxnreg.inc"),
        ("sm_90a", r"mbarrier\.init[^;]*;", "", "before its initialisation"),
    ],
)
def test_a_bug_in_a_pipeline_is_caught(plant, arch, pattern, replacement, message):
    q, k, v = torch.randn(3, 1, 600, 1, 64, dtype=torch.bfloat16)
    with emulate(arch, seed=plant(pattern, replacement)), pytest.raises(EmulationError, match=message):
        flash_attn_func(q, k, v)


def test_it_is_the_ptx_that_computes_the_result(plant):
    x = torch.randn(9, 1024)
    with emulate("sm_80", seed=plant(r"ex2\.approx\.ftz\.f32\s+(%\w+),[^;]*;", r"mov.f32 \1, 0f3F800000;")):
        assert torch.equal(softmax(x), torch.full_like(x, 1 / 1024))  # every exponential is now 1


@pytest.mark.parametrize(
    "opcode", ["frobnicate.f32", "add.f33", "add.sat.s32", "ld.global.mmio.f32", "mul.rz.f64"]
)
def test_an_unknown_opcode_or_modifier_is_an_error(opcode):
    with pytest.raises(EmulationError, match="does not know"):
        decode(opcode)


@pytest.mark.parametrize(
    ("blocks", "words", "message"),
    [(0, 64, "at least 1"), (65536, 64, "a grid is at most"), (1, 50_000, "sm_80 gives a block at most")],
)
def test_a_launch_that_the_driver_would_reject(blocks, words, message):
    @T.prim_func
    def kernel(x: T.Tensor((64,), "float32"), n: T.int32):
        with T.Kernel(1, n, threads=64):
            shared = T.alloc_shared((words,), "float32")
            shared[T.get_thread_binding() * n % words] = 1
            x[T.get_thread_binding()] = shared[n % words]

    with emulate("sm_80"), pytest.raises(EmulationError, match=f"the driver would reject.*{message}"):
        launch(kernel, torch.zeros(64), blocks)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"base": 8}, "address must be a multiple of 16"),
        ({"extents": (64, 0)}, "extents are 1"),
        ({"strides": (2, 136)}, "strides must be multiples of 16"),
        ({"strides": (4, 256)}, "innermost dimension must be contiguous"),
        ({"box": (64, 257)}, "box sides are 1 to 256"),
        ({"box": (128, 8)}, "must fit the swizzle"),
    ],
)
def test_a_tensor_map_that_the_driver_would_reject(change, message):
    def encode(base=1024, extents=(64, 9), strides=(2, 128), box=(64, 8)):
        return encode_tensor_map(TensorMap(6, "x", extents, strides, box, (1, 1), (0, 3, 0, 0)), base)

    assert struct.unpack_from("Q", encode()) == (1024,)
    with pytest.raises(EmulationError, match=message):
        encode(**change)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((torch.zeros(128),), TypeError, r"takes 2 arguments \(x, n\)"),
        ((torch.zeros(128).half(), 0), TypeError, "x must be a tensor of dtype float32"),
        ((torch.zeros(128), 0.5), TypeError, "n must be an int, not float"),
        ((torch.zeros(128), torch.tensor(0)), TypeError, "n must be an int, not Tensor"),
        ((torch.zeros(100), 0), ValueError, r"x has shape \(100,\), but .* requires \(128\)"),
        ((torch.zeros(256)[::2], 0), ValueError, r"x.stride\(0\) is 2"),
    ],
)
def test_arguments_are_checked_against_the_signature(arguments, error, message):
    with emulate("sm_80"), pytest.raises(error, match=message):
        launch(user_kernel(write_at), *arguments)


@pytest.mark.filterwarnings("ignore:.*for checking and for small inputs")
def test_a_fault_is_caught_outside_emulate_too():
    with pytest.raises(EmulationError):
        launch(user_kernel(write_at), torch.zeros(128), 1)
