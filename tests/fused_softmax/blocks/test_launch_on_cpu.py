"""`launch` on CPU tensors outside `emulate`: a GPU's kernel is emulated, and a CPU's runs natively."""

import warnings

import pytest
import tilelang.language as T
import torch
from tilelang.cpu.language import Kernel as CpuKernel
from torch import Tensor

from fused_softmax import custom_op, emulate, launch
from fused_softmax.blocks import SharedTile, kernel
from fused_softmax.blocks.sm90 import WarpRoles
from fused_softmax.custom import launching
from tests.support import NAN, exhaustive, exhaustive_except

ROWS, COLS = T.dynamic("rows, cols")
Four = T.Tensor((4,), "float32")


@kernel
def double(x: Four, y: Four):
    with T.Kernel(1, threads=4):
        y[T.get_thread_binding()] = 2 * x[T.get_thread_binding()]


@pytest.fixture
def heard():
    """The warnings of a process that has not launched before."""
    launching._warn_of_emulation.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield caught


def test_a_gpu_kernel_is_emulated_and_says_so_once(heard):
    x, y = torch.randn(4), torch.full((4,), NAN)
    with emulate("sm_80"):
        launch(double, x, y)
    assert heard == []
    launch(double, y.clone(), y)
    launch(double, y.clone(), y)
    assert torch.equal(y, 8 * x)
    (warning,) = heard
    assert "for checking and for small inputs" in str(warning.message) and warning.filename == __file__


def test_a_custom_op_and_its_gradient(heard):
    def forward(x: Tensor) -> Tensor:
        y = x.new_empty(4)
        launch(double, x.contiguous(), y)
        return y

    def backward(dy: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return forward(dy)

    doubled = custom_op("tests::doubled", forward, backward)
    assert torch.equal(torch.func.jacrev(doubled)(torch.randn(4)), 2 * torch.eye(4))
    assert len(heard) == 1


@kernel
def with_roles(x: Four):
    with T.Kernel(1, threads=256):
        _ = WarpRoles(1)


@kernel
def with_much_shared_memory(x: Four):
    with T.Kernel(1, threads=32):
        _ = SharedTile(384, 256, "float16")


@kernel
def with_clusters(x: Four):
    with T.ClusterKernel(2, threads=1, cluster_dims=2) as block:
        x[block] = 1


@kernel
def with_default_threads(x: Four):
    with T.Kernel(1):
        x[T.get_thread_binding() % 4] = 1


@kernel
def with_a_fragment(x: Four):
    with T.Kernel(1):
        values = T.alloc_fragment((4,), "float32")
        T.copy(values, x)


@pytest.mark.parametrize(
    ("program", "arch"),
    [
        (double, "sm_80"),
        (with_default_threads, "sm_80"),
        (with_a_fragment, "sm_80"),
        (with_roles, "sm_90a"),
        (with_much_shared_memory, "sm_90a"),
        (with_clusters, "sm_90a"),
    ],
)
def test_the_emulated_gpu_is_one_that_can_run_the_kernel(heard, program, arch):
    assert launching._target_for(torch.device("cpu"), *launching._inspect(program)).arch == arch


def scaled_exp(threads):
    @kernel
    def program(x: T.Tensor((ROWS, COLS), "float32"), y: T.Tensor((ROWS, COLS), "float64"), scale: T.float32):
        with CpuKernel(T.ceildiv(ROWS, 4), T.ceildiv(COLS, 8), cpu_num_threads=threads) as (down, across):
            for i, j in T.grid(4, 8):
                y[down * 4 + i, across * 8 + j] = T.exp(x[down * 4 + i, across * 8 + j]) * scale

    return program


@pytest.mark.parametrize("threads", [None, 2])
@exhaustive_except(threads=2)
def test_a_cpu_program_runs_natively(heard, threads):
    program = scaled_exp(threads)
    for shape in [(8, 16), (400, 24)]:
        x, y = torch.randn(shape), torch.full(shape, NAN, dtype=torch.float64)
        launch(program, x, y, 3.0)
        torch.testing.assert_close(y.float(), 3 * x.exp())
    assert heard == []


def test_a_cpu_programs_arguments_are_checked():
    program, x, y = scaled_exp(None), torch.ones(4, 8), torch.ones(4, 8, dtype=torch.float64)
    with pytest.raises(TypeError, match="y must be a tensor of dtype float64"):
        launch(program, x, x, 1.0)
    with pytest.raises(ValueError, match=r"y has shape \(2, 8\)"):
        launch(program, x, y[:2], 1.0)
    with pytest.raises(ValueError, match=r"x.stride\(0\) is 1"):
        launch(program, torch.ones(8, 4).T, y, 1.0)


def test_a_plain_cpu_program_keeps_tilelangs_bounds_checks_and_order():
    @T.prim_func
    def running_sums(x: T.Tensor((ROWS,), "float32")):
        with CpuKernel(T.ceildiv(ROWS, 8)) as block:
            for i in T.serial(8):
                x[block * 8 + i + 1] += x[block * 8 + i]

    memory = torch.ones(5000)
    launch(running_sums, memory[:4093])
    assert torch.equal(memory[:4093], torch.arange(1, 4094)) and (memory[4093:] == 1).all()


@exhaustive
def test_threads_do_not_share_a_loop_inside_a_grid_of_one():
    @T.prim_func
    def running_sums(x: T.Tensor((ROWS,), "float32")):
        with CpuKernel(1, cpu_num_threads=2):
            for i in T.serial(1, ROWS):
                x[i] += x[i - 1]

    x = torch.ones(10**6)
    launch(running_sums, x)
    assert torch.equal(x, torch.arange(1, 10**6 + 1))


@exhaustive
def test_a_cpu_program_of_tile_operations():
    @T.prim_func
    def squares(x: T.Tensor((ROWS, 8), "float32"), y: T.Tensor((ROWS, 8), "float32")):
        with CpuKernel(T.ceildiv(ROWS, 8)) as block:
            tile = T.alloc_local((8, 8), "float32")
            product = T.alloc_local((8, 8), "float32")
            T.copy(x[block * 8, 0], tile)
            T.clear(product)
            T.gemm(tile, tile, product)
            T.copy(product, y[block * 8, 0])

    x, y = torch.randn(16, 8), torch.full((16, 8), NAN)
    x[13:] = 0
    launch(squares, x[:13], y[:13])
    torch.testing.assert_close(y[:13], (x.view(2, 8, 8) @ x.view(2, 8, 8)).view(16, 8)[:13])
    assert y[13:].isnan().all()


def test_a_cpu_program_of_16_bit_floats_is_refused():
    @kernel
    def halves(x: T.Tensor((4,), "float16")):
        with CpuKernel(4) as block:
            x[block] = 1

    with pytest.raises(NotImplementedError, match="float16: use float32"):
        launch(halves, torch.ones(4).half())
