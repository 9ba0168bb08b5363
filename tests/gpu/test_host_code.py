"""Users' kernels whose host code does more than ours: all take the one launch path, or are refused."""

import weakref
from contextlib import suppress

import pytest
import tilelang.language as T
import torch

from fused_softmax import launch
from fused_softmax.runtime.language.tracing import program
from fused_softmax.runtime.launching.cuda import driver
from fused_softmax.runtime.launching.cuda.host import Geometry

SIZE = T.dynamic("size")


def test_a_users_launch_follows_its_arguments_and_keeps_no_tensor_alive():
    @program({"x": T.Tensor((SIZE,), "float32"), "value": T.float32()})
    def fill(args):
        with T.Kernel(SIZE, threads=1) as block:
            args.x[block] = args.value

    for count, value in [(3, 0.0), (3, -0.0), (5, -0.0), (3, 0.0), (3, 1e39)]:
        x = torch.ones(count, device="cuda")
        launch(fill, x, value)
        assert repr(x.cpu()) == repr(torch.tensor([value] * count))
    x = weakref.ref(x)
    assert x() is None


def test_launches_in_a_loop_and_a_branch():
    @program({"x": T.Tensor((SIZE,), "int32"), "steps": T.int32()})
    def alternate(args):
        for step in T.serial(1, 2 * args.steps + 1):
            if step % 2 == 1:
                with T.Kernel(SIZE, threads=1) as block:
                    args.x[block] += step
            else:
                with T.Kernel(SIZE - 1, threads=1) as block:
                    args.x[block] *= 2

    for steps, expected in [(0, [0, 0]), (1, [2, 1]), (3, [30, 9])]:
        x = torch.zeros(2, dtype=torch.int32, device="cuda")
        launch(alternate, x, steps)
        assert x.tolist() == expected


def test_a_cooperative_launch_reaches_the_driver(launched):
    @program({"x": T.Tensor((64,), "float32")})
    def fill(args):
        with T.Kernel(2, threads=32) as block:
            args.x[32 * block + T.get_thread_binding()] = 1
            T.sync_grid()

    with suppress(RuntimeError):  # the emulator cannot run it
        launch(fill, torch.zeros(64, device="cuda"))
    assert [each.geometry for each in launched] == [Geometry((2, 1, 1), (32, 1, 1), 0, cooperative=True)]


def test_a_cluster_along_y_and_z_reaches_the_driver(launched):
    @program({"x": T.Tensor((4, 3), "float32")})
    def fill(args):
        with T.Kernel(1, 4, 3, threads=1, cluster_dims=(1, 2, 3)) as (_, y, z):
            args.x[y, z] = 1

    with suppress(RuntimeError):  # the emulator cannot run it
        launch(fill, torch.zeros(4, 3, device="cuda"))
    assert [each.geometry for each in launched] == [Geometry((1, 4, 3), (1, 1, 1), 0, (1, 2, 3))]


def test_other_host_code_is_refused():
    @program({"x": T.Tensor((4,), "int32")})
    def by_value(args):
        with T.Kernel(args.x[0], threads=1) as block:
            args.x[block] = 1

    with pytest.raises(NotImplementedError, match=r"kernel has BufferLoad .* run it with tilelang\.compile"):
        launch(by_value, torch.ones(4, dtype=torch.int32, device="cuda"))


def test_a_grid_that_would_wrap_around_is_refused():
    with pytest.raises(ValueError, match="cannot be launched"):
        driver.launch_config(Geometry((2**32 + 1, 1, 1), (32, 1, 1), 0))
