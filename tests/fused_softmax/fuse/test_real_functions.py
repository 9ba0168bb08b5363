"""The benchmark's functions, with a row in a thread, a warp, a block or a cluster, or in several tiles."""

import pytest
import torch

from benchmarks import row_functions, sass
from benchmarks.row_functions import FUNCTIONS, arguments_for
from fused_softmax import fuse_rows
from fused_softmax.emulator.program import traffic
from fused_softmax.runtime.targets import Gpu
from fused_softmax.tools.precompile import kernels_of
from tests.fused_softmax.fuse.formulas import assert_fuses
from tests.support import BACKENDS, assert_as_promised, emulated, exhaustive, exhaustive_except, quick_for


@pytest.mark.parametrize("shape", [(2, 3, 1000), (40, 7), (2, 33001), (1, 140000)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
@exhaustive_except(
    dict(backend="cpu", name=["jensen_shannon", "min_p"], dtype=torch.float32, shape=(2, 3, 1000)),
    dict(backend="cpu", name="sigmoid_router", dtype=torch.bfloat16, shape=(40, 7)),
    dict(backend="sm_90a", name="grpo", dtype=torch.bfloat16, shape=(2, 33001)),
    dict(backend="sm_80", name="z_loss", dtype=torch.float32, shape=(2, 33001)),
)
@quick_for(backend="cpu", name="jensen_shannon", dtype=torch.float32, shape=(2, 3, 1000))
def test_values_and_gradients_are_the_functions(backend, name, dtype, shape):
    function = FUNCTIONS[name]
    arguments = arguments_for(name, 2 * backend.randn(*shape, dtype=dtype))
    assert_fuses(function, *arguments, judge=assert_as_promised)


def kernels(function, gpu, *shape, dtype=torch.bfloat16):
    def call():
        logits, *others = arguments_for(function.__name__, torch.zeros(shape, dtype=dtype))
        result = fuse_rows(function)(logits.requires_grad_(), *others)
        result.backward(torch.ones_like(result))

    return kernels_of(call, gpu)


@pytest.mark.parametrize(
    ("name", "forward", "backward"),
    [("jensen_shannon", 2, 3), ("z_loss", 1, 2), ("sigmoid_router", 2, 3), ("min_p", 3, 5), ("grpo", 2, 3)],
)
def test_each_direction_is_one_kernel_with_so_many_passes(name, forward, backward):
    specs = kernels(FUNCTIONS[name], Gpu.named("sm_80"), 512, 128256)
    assert [len(spec.task.operation.passes) + spec.task.writes_elements for spec in specs] == [
        forward,
        backward,
    ]


@exhaustive
@pytest.mark.parametrize("columns", [256, 4096, 128256])
@pytest.mark.parametrize("arch", [name for name in BACKENDS if name.startswith("sm_")])
@pytest.mark.parametrize("function", [*FUNCTIONS.values(), row_functions.softmax])
def test_no_kernel_spills(function, arch, columns):
    for spec in kernels(function, Gpu.named(arch), 512, columns):
        assert not sass.assemble(spec, arch).spilled_bytes, spec.tile


@pytest.mark.parametrize(
    ("arch", "columns", "forward", "backward"),
    [("sm_80", 2048, 1, 1), ("sm_90a", 32768, 1, 1), ("sm_80", 65536, 2, 3)],
)
@exhaustive_except(arch="sm_90a")
def test_a_row_that_fits_on_chip_is_read_once_and_a_longer_one_once_per_pass(
    arch, columns, forward, backward
):
    student, teacher = torch.randn(2, 2, columns).bfloat16()
    with emulated(arch):
        traffic.clear()
        loss = fuse_rows(row_functions.jensen_shannon)(student.requires_grad_(), teacher)
        assert traffic["x"] == traffic["input1"] == forward * student.nbytes
        traffic.clear()
        loss.backward(torch.ones_like(loss))
        assert traffic["x"] == traffic["input1"] == backward * student.nbytes
        assert traffic["result0"] == student.nbytes
