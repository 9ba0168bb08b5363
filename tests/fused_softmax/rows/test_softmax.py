import math
import random

import pytest
import torch

import fused_softmax
from fused_softmax import log_softmax, reference, softmax
from tests.fused_softmax.rows.problems import DTYPES, assert_matches, on_both
from tests.support import (
    INF,
    NAN,
    ONE_GPU,
    assert_values,
    exhaustive_except,
    on,
    quick_for,
    spread_out,
    surrounded_by_nan,
)

OPS = ["softmax", "log_softmax"]


def check(op, x, dim=-1, actual=None):
    actual = getattr(fused_softmax, op)(x, dim) if actual is None else actual
    assert (actual.dtype, actual.device) == (x.dtype, x.device)
    assert_matches(actual, op, x, dim)
    # The small probabilities too, each against its own size: rounding x - max costs up to |x - max| units.
    if op == "softmax" and x.numel():
        exact, info = reference.softmax(x, dim), torch.finfo(x.dtype)
        torch.testing.assert_close(actual.double(), exact, rtol=info.eps + 4e-6, atol=info.smallest_normal)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", OPS)
@exhaustive_except(
    dict(backend="cpu"), dict(backend="sm_80", op="softmax", dtype=[torch.float32, torch.bfloat16])
)
@quick_for(backend=["cpu", "sm_80"], op="softmax", dtype=torch.bfloat16)
def test_every_dtype(backend, op, dtype):
    check(op, 3 * backend.randn(9, 1000, dtype=dtype))


@pytest.mark.parametrize("width", [1, 5, 24, 96, 100, 127, 256, 300, 2048, 4096, 5000, 16384, 32768, 50257])
@on_both
@exhaustive_except(dict(backend="cpu"), dict(width=[5, 100, 2048, 50257]))
def test_every_width_class(backend, width):
    check("softmax", 3 * backend.randn(131 if width < 200 else 5, width, dtype=torch.float32))


@pytest.mark.parametrize("op", OPS)
@on_both
def test_rows_of_millions_stream(backend, op):
    x = backend.randn(2, 2_000_003, dtype=torch.float32) + torch.linspace(
        0, 9, 2_000_003, device=backend.device
    )
    assert fused_softmax.plan(op, x.shape, x.dtype, x.device).tile[1] < x.shape[1]
    check(op, x)


@on("avx512", "avx2", "portable")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", OPS)
@exhaustive_except(backend=["avx2", "portable"], op="softmax", dtype=[torch.float32, torch.bfloat16])
def test_other_simd_levels(backend, op, dtype):
    for width in [*range(1, 70), 1000, 140_001]:
        check(op, surrounded_by_nan(3 * backend.randn(3, width, dtype=dtype)))
    special = backend.tensor([[0, -INF, -200], [-INF] * 3, [0, NAN, 1], [INF, 0, 1], [-6e4, 6e4, 0]], dtype)
    assert_values(getattr(fused_softmax, op)(special), getattr(reference, op)(special).to(dtype))


@on("cpu", "avx2", "portable")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@exhaustive_except(backend="cpu")
def test_every_16_bit_value_is_read_and_written_exactly(backend, dtype):
    values = torch.arange(2**15, 2**16).to(torch.uint16).view(dtype)
    values = values[values < -20]  # next to 0, such a value is its own log-probability
    x = torch.stack([torch.zeros_like(values), values], 1)
    assert torch.equal(log_softmax(x)[:, 1], values)
    tiny = torch.stack([torch.zeros(200), torch.linspace(-18, -9, 200)], 1).to(dtype)  # float16 denormals
    assert torch.equal(softmax(tiny), reference.softmax(tiny).to(dtype))


@on(*ONE_GPU)
@pytest.mark.parametrize("layout", ["contiguous", "split_rows", "coalesced"])
@pytest.mark.parametrize(("op", "shape"), [("softmax", (37, 100)), ("log_softmax", (3, 3001))])
@exhaustive_except(dict(op="softmax"), dict(layout="split_rows"))
def test_a_plan_runs_the_layout_it_is_given(backend, layout, op, shape):
    x = backend.randn(*shape, dtype=torch.float32)
    plan = fused_softmax.plan(op, x.shape, x.dtype, x.device, layout=layout)
    assert plan.layout == layout
    check(op, x, actual=plan.run(x))


@pytest.mark.parametrize(
    ("op", "row", "expected"),
    [
        (log_softmax, [0, -200], [0, -200]),
        (log_softmax, [-1e7] * 3, [-math.log(3)] * 3),
        (softmax, [1e8, 1e8], [0.5, 0.5]),
        (softmax, [-70000, -70000], [0.5, 0.5]),
        (softmax, [torch.finfo().min] * 5, [0.2] * 5),
        (softmax, [torch.finfo().max, torch.finfo().min], [1, 0]),
        (softmax, [-INF, -INF], [NAN, NAN]),
        (log_softmax, [-INF, -INF], [NAN, NAN]),
        (log_softmax, [-INF, 3], [-INF, 0]),
        (softmax, [0, NAN], [NAN, NAN]),
        (softmax, [NAN, -INF], [NAN, NAN]),
        (log_softmax, [INF, 0], [NAN, NAN]),
    ],
)
@quick_for(backend=["cpu", "sm_80"])
def test_extreme_rows(backend, op, row, expected):
    assert_values(op(backend.tensor(row, torch.float32)), expected)


@pytest.mark.parametrize("width", [100_001, 400_001])
@on_both
def test_one_finite_logit_among_many(backend, width):
    x = backend.tensor([-INF], torch.float32).repeat(width)
    x[width // 2] = -3
    assert torch.equal(softmax(x), (x > -INF).float())
    assert torch.equal(log_softmax(x), x + 3)


@on_both
def test_any_strides(backend):
    x = backend.randn(6, 5, 100, dtype=torch.float32)
    unaligned = backend.randn(3001, dtype=torch.float32)[1:].view(6, 5, 100)
    views = [unaligned, surrounded_by_nan(x[0]), surrounded_by_nan(x[0], 3), x.transpose(0, 1), x[:, 1]]
    views += [
        x[0, 0].expand(4, 100),
        x[0, :, :1].expand(5, 100),
        x.repeat(1, 1, 2)[..., ::2],
        torch._neg_view(x),
    ]
    for view in views:
        before = view.clone()
        check("softmax", view)
        assert torch.equal(view, before)


@on_both
def test_any_dimension(backend):
    x = backend.randn(3, 5, 7, dtype=torch.float32)
    for dim in range(-3, 3):
        assert softmax(x, dim).is_contiguous()
        check("softmax", x, dim)


@pytest.mark.parametrize("shape", [(), (0,), (0, 5), (5, 0), (2, 0, 3)])
def test_scalars_and_empty_tensors(backend, shape):
    check("softmax", backend.randn(*shape, dtype=torch.float32))


@on_both
def test_offsets_past_2_to_the_31(backend):
    x = backend.randn(3, 1000, dtype=torch.bfloat16)
    assert torch.equal(softmax(spread_out(x, 0)), softmax(x))


@on_both
def test_more_than_65535_blocks(backend):
    rows = 65536 * fused_softmax.plan("softmax", (1, 5), device=backend.device).tile[0] + 1
    with backend.sampling():
        x = backend.randn(rows, 5, dtype=torch.float32)
        check("softmax", x[-3:], actual=softmax(x)[-3:])


@on_both
@exhaustive_except(backend="cpu")
def test_dtype_converts_first(backend):
    x = 3 * backend.randn(4, 1000, dtype=torch.bfloat16)
    check("softmax", x.float(), actual=softmax(x, dtype=torch.float32))
    assert torch.equal(
        softmax(x.float() * 1.001, dtype=torch.bfloat16), softmax((x.float() * 1.001).bfloat16())
    )
    check("softmax", x.double(), actual=softmax(x, dtype=torch.float64))
    assert torch.equal(softmax(x.long(), dtype=torch.float32), softmax(x.long().float()))


@pytest.mark.parametrize("source", [torch.float32, torch.float64])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@exhaustive_except(source=torch.float32, dtype=torch.float16)
def test_narrowing_rounds_as_pytorch_does(source, dtype):
    values = -torch.cat(
        [torch.logspace(1.4, 5, 20000), torch.arange(256, 9000.0), torch.tensor([65519, 65520, INF, NAN])]
    )
    x = torch.stack([torch.zeros_like(values), values], 1).to(source)
    assert_values(log_softmax(x, dtype=dtype)[:, 1], values.to(dtype))
    small = torch.randn(50, 100, dtype=source) * 1e-6  # float16 denormals
    assert torch.equal(softmax(small, dtype=dtype, scale=1e6), softmax(small.to(dtype), scale=1e6))


def test_small_float64_probabilities_are_accurate():
    x = torch.stack([torch.zeros(5000), torch.linspace(-707, -40, 5000)], 1).double()
    assert_values(softmax(x)[:, 1], x[:, 1].exp())


def test_random_shapes_and_views():
    rng = random.Random(0)
    for _ in range(200):
        shape = [rng.choice([1, 2, 3, 17, 64]) for _ in range(rng.randint(0, 2))] + [rng.randint(1, 300)]
        x = surrounded_by_nan((3 * torch.randn(shape)).to(rng.choice(DTYPES)), rng.randint(1, 9))
        check(rng.choice(OPS), x.permute(rng.sample(range(x.dim()), x.dim())), rng.randrange(x.dim()))
