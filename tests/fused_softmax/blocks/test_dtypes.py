"""Users' kernels with scalar parameters, and with fragments that float32 cannot hold."""

import pytest
import tilelang.language as T
import torch

from fused_softmax import launch
from fused_softmax.blocks import Fragment, FragmentLayout, OnlineSoftmax, Tile, kernel
from tests.support import INF, NAN, ONE_GPU, assert_values, exhaustive, exhaustive_except, on

LAYOUTS = {
    "shuffles": FragmentLayout.split_rows(8, 64),
    "shared": FragmentLayout.split_rows(2, 64, 64),
}


@on(*ONE_GPU)
def test_scalar_parameters(backend):
    @kernel
    def echo(
        out: T.Tensor((5,), "float64"), s: T.float32, t: T.float32, n: T.int32, m: T.int64, d: T.float64
    ):
        with T.Kernel(1, threads=1):
            for index, value in list(enumerate([s, t, n, m, d])):
                out[index] = value

    out = backend.tensor([0] * 5, torch.float64)
    for scalars in ([0.5, -2.0, 2**24 + 1, 2**40 + 1, 0.1], [3, 4.0, -1, -2, 1e300]):
        launch(echo, out, *scalars)
        assert out.tolist() == scalars


def test_postponed_annotations_may_name_locals():
    Vector = T.Tensor((1,), "float32")

    @kernel
    def postponed(out: "Vector", s: "T.float32"):
        with T.Kernel(1, threads=1):
            out[0] = s

    assert str(postponed.params[1].dtype) == "float32"


@on(*ONE_GPU)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("dtype", "centre"),
    [("int32", 2**24), ("int32", -(2**30)), ("uint32", 2**31), ("int64", -(2**55)), ("float64", 2**40)],
)
@exhaustive_except(centre=2**24, layout="shuffles")
def test_row_values_are_exact(backend, dtype, centre, layout):
    layout, wide = LAYOUTS[layout], "float64" if dtype == "float64" else "int64"
    Matrix = T.Tensor((layout.rows, layout.cols), dtype)

    @kernel
    def reduce(x: Matrix, totals: T.Tensor((3, layout.rows), wide), out: Matrix):
        with T.Kernel(1, threads=layout.lanes):
            values = Fragment(layout, dtype)
            values.load(Tile(x))
            values.store_row_values(values.row_max(), totals, (0, 0))
            values.store_row_values(values.row_sum(), totals, (1, 0))
            values.shift_rows(values.load_row_values(totals, (2, 0)))
            values.store(Tile(out))

    exact = centre + 2 * torch.randint(1, 999, (layout.rows, layout.cols)) + 1
    x = exact.to(backend.device, getattr(torch, dtype))
    totals, out = backend.tensor([[centre + 1] * layout.rows] * 3, getattr(torch, wide)), torch.empty_like(x)
    launch(reduce, x, totals, out)
    assert totals[:2].tolist() == [exact.amax(1).tolist(), exact.sum(1).tolist()]
    assert out.tolist() == (exact - centre - 1).tolist()


@on(*ONE_GPU)
@exhaustive
@pytest.mark.parametrize("fill", [-INF, 0.5])
def test_integers_are_padded_with_a_float(backend, fill):
    @kernel
    def pad(x: T.Tensor((7, 5), "int32"), out: T.Tensor((8, 64), "float32")):
        with T.Kernel(1, threads=32):
            values = Fragment(LAYOUTS["shuffles"])
            values.load(Tile(x), fill)
            values.store(Tile(out))

    x = torch.randint(99, (7, 5), dtype=torch.int32, device=backend.device)
    out = torch.zeros(8, 64, device=backend.device)
    launch(pad, x, out)
    assert torch.equal(out, torch.nn.functional.pad(x.float(), (0, 59, 0, 1), value=fill))


@on(*ONE_GPU)
@exhaustive
def test_a_softmax_in_float64(backend):
    Matrix = T.Tensor((8, 64), "float64")

    @kernel
    def softmax(x: Matrix, out: Matrix):
        with T.Kernel(1, threads=32):
            scores = Fragment(LAYOUTS["shuffles"], "float64")
            scores.load(Tile(x))
            scores.scale_and_mask(2.0)
            state = OnlineSoftmax(scores)
            state.update(scores)
            scores.scale_rows(state.finish().normaliser)
            scores.store(Tile(out))

    x = torch.randn(8, 64, dtype=torch.float64, device=backend.device)
    out = torch.empty_like(x)
    launch(softmax, x, out)
    torch.testing.assert_close(out, (2 * x).softmax(1), rtol=1e-14, atol=0)


@on(*ONE_GPU)
def test_16_bit_tensors_are_filled_with_infinities_and_nans(backend):
    @kernel
    def pad(
        a: T.Tensor((1, 1), "float16"), b: T.Tensor((1, 1), "bfloat16"), out: T.Tensor((4, 2), "float32")
    ):
        with T.Kernel(1, threads=1):
            values = Fragment(FragmentLayout.contiguous(1, 2, lanes=1))
            for row, (source, fill) in list(enumerate([(a, -INF), (b, -INF), (a, NAN), (b, NAN)])):
                values.load(Tile(source), fill=T.float32(fill))
                values.store(Tile(out, (row, 0)))

    out = backend.tensor([[0, 0]] * 4, torch.float32)
    launch(pad, backend.tensor([[1]], torch.float16), backend.tensor([[2]], torch.bfloat16), out)
    assert_values(out, [[1, -INF], [2, -INF], [1, NAN], [2, NAN]])
