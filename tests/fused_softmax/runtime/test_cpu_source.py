"""The C++ that is printed for a CPU program. Each program here runs on x = [1, 5, 3, 0]."""

import pytest
import tilelang.language as T
import torch
from tilelang.cpu.language import Kernel

from fused_softmax.runtime.compiling.cpu_source import translate
from fused_softmax.runtime.language.tracing import each_lane, program
from fused_softmax.runtime.spec import Prebuilt
from fused_softmax.runtime.targets import native_cpu

SIZE = T.dynamic("size")


def spec_of(body):
    """The program's one task runs `body(x)`."""

    @program({"x": T.Tensor((SIZE,), "float32"), "tasks": T.int32()})
    def kernel(args):
        with Kernel(args.tasks):
            T.macro(body)(args.x)

    return Prebuilt(kernel)


def result_of(body):
    tensors = {"x": torch.tensor([1.0, 5.0, 3.0, 0.0])}
    native_cpu().load(spec_of(body))(tensors | {"tasks": 1, "threads": 2})(tensors)
    return tensors["x"].tolist()


def test_a_maximum_sees_every_store_to_its_operand():
    """TileLang's own printer would reuse its first copy of `best[0]`, in the loop too."""

    def body(x):
        best = T.alloc_local((1,), "float32")
        best[0] = x[0]
        x[3] = T.max(best[0], x[3])
        for step in T.serial(1, 3):
            best[0] = T.max(best[0], x[step])
        x[0] = T.max(best[0], x[3])
        best[0] = 7.0
        x[1] = T.max(best[0], x[3])

    assert result_of(body) == [5.0, 7.0, 3.0, 1.0]


def test_a_guarded_value_is_computed_only_where_it_is_chosen():
    def body(x):
        far = T.cast(x[1], "int64") << 44  # reading there would crash
        x[3] = T.Select(x[0] > 2, T.Select(x[1] > 2, T.if_then_else(x[2] > 2, x[far], 1.0), 2.0), 9.0)

    assert result_of(body)[3] == 9.0


def test_lanes_and_large_arrays_are_declared_as_such():
    def body(x):
        small = T.alloc_local((256,), "float32")
        large = T.alloc_local((257,), "float32")
        for lane in each_lane(4):
            small[lane] = x[lane]
        for step in T.serial(4):
            large[step] = small[3 - step]
        x[0] = large[0]

    source = translate(spec_of(body)).source
    assert "alignas(64) float small[256];" in source and "SCRATCH(float, large, 257);" in source
    assert source.count("#pragma omp simd") == source.count("#pragma omp for") == 1
    assert source.partition("#pragma omp simd")[2].split()[:3] == ["for", "(int32_t", "lane"]


def test_a_program_that_threads_cannot_share_is_refused():
    @program({"x": T.Tensor((4,), "float32")})
    def kernel(args):
        with Kernel(1):
            args.x[0] = 1.0

    with pytest.raises(RuntimeError, match="one Kernel with a one-dimensional, run-time grid"):
        translate(Prebuilt(kernel))
