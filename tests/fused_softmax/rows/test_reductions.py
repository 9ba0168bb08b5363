import itertools
import math
import random
import statistics

import pytest
import torch

from fused_softmax import logsumexp, plan, reduce, scan
from tests.fused_softmax.rows.problems import (
    REDUCTIONS,
    SCANS,
    assert_matches,
    check,
    for_every_dtype,
    on_both,
    ours,
    sample,
)
from tests.support import (
    INF,
    NAN,
    ONE_GPU,
    assert_values,
    exhaustive,
    exhaustive_except,
    on,
    quick,
    quick_for,
    spread_out,
    surrounded_by_nan,
)

OPS = [*REDUCTIONS, *SCANS]
SPECIAL = [0.0, 1.0, -2.0, INF, -INF, NAN]


@for_every_dtype
@pytest.mark.parametrize("op", OPS)
@exhaustive_except(dtype=torch.float32)
def test_every_kind_and_dtype(poisoned, op, dtype):
    check(op, sample(op, (7, 1001), dtype))
    check(op, sample(op, (3, 300, 37), dtype), 1)


@on(*ONE_GPU)
@pytest.mark.parametrize("op", OPS)
@exhaustive_except(op=["sum", "max", "var", "argmax", "logsumexp", "cumsum"])
def test_every_kind_on_a_gpu(backend, op):
    check(op, sample(op, (9, 100), device=backend.device))


@on(*ONE_GPU)
@pytest.mark.parametrize(
    ("op", "dtype"), [("mean", torch.float16), ("cumsum", torch.bfloat16), ("std", torch.float64)]
)
@exhaustive
def test_other_dtypes_on_a_gpu(backend, op, dtype):
    check(op, sample(op, (9, 1000), dtype, backend.device))


@on("avx2", "portable")
@pytest.mark.parametrize(
    ("op", "dtype"), [("sum", torch.float32), ("argmin", torch.float16), ("cumsum", torch.bfloat16)]
)
@exhaustive
def test_other_simd_levels(backend, op, dtype):
    for shape, dim in itertools.product([(3, 77), (21, 13), (50, 130)], [0, 1]):
        check(op, surrounded_by_nan(sample(op, shape, dtype)), dim)


@on_both
@pytest.mark.parametrize("op", OPS)
@exhaustive_except(dict(backend="cpu"), dict(op=["max", "argmax", "var"]))
def test_every_triple_of_special_values(backend, op):
    """They meet in one lane, in neighbouring lanes and in distant ones."""
    triples = backend.tensor(list(itertools.product(SPECIAL, repeat=3)), torch.float32)
    width = 200 if backend.is_cpu else 100  # the CPU would transpose narrower rows
    for columns in ([0, 1, 2], [0, 32, 64], [3, 50, width - 1]):
        x = torch.full((len(triples), width), -INF if op == "logsumexp" else 1.0, device=backend.device)
        x[:, columns] = triples
        for view in [x, x.T.contiguous().T][: 1 + backend.is_cpu]:
            check(op, view)


@on_both
@pytest.mark.parametrize("op", ["max", "argmax", "logsumexp", "var"])
@exhaustive_except(op="argmax")
def test_special_values_in_different_parts_of_a_split_row(backend, op):
    pairs = backend.tensor(list(itertools.product(SPECIAL, repeat=2)), torch.float32)
    x = torch.full((len(pairs), 9000), 1.0 if op == "var" else -INF, device=backend.device)
    x[:, [7, 8999]] = pairs
    assert_matches(plan(op, x.shape, device=x.device, strategy="split").run(x), op, x)


@on_both
@pytest.mark.parametrize(
    ("op", "row", "expected"),
    [
        ("logsumexp", [-INF, -INF], -INF),
        ("logsumexp", [1e8, 1e8], 1e8),
        ("max", [-INF], -INF),
        ("mean", [1, 3], 2),
        ("var", [1, 3], 2),
        ("var", [1e4, 1e4 + 1], 0.5),
        ("argmax", [1, 7, 7, 2], 1),
        ("argmax", [1, INF, NAN, NAN], 2),
        ("argmax", [-INF, -INF], 0),
    ],
)
@quick_for(op=["var", "argmax"])
def test_known_rows(backend, op, row, expected):
    assert_values(reduce(backend.tensor(row, torch.float32), op).float(), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_a_large_mean_costs_the_variance_nothing(dtype):
    assert torch.equal(
        reduce(torch.full((3, 10001), 1e6 / 3, dtype=dtype), "std"), torch.zeros(3, dtype=dtype)
    )
    x = (torch.randn(1000, dtype=torch.float64) + 0.1 / torch.finfo(dtype).eps).to(dtype)
    assert_values(reduce(x, "var"), statistics.variance(x.tolist()))


def test_a_float32_sum_is_correctly_rounded_despite_cancellation():
    x = torch.randn(20, 10000)
    x -= x.mean(-1, keepdim=True)
    torch.testing.assert_close(
        reduce(x, "sum"), torch.tensor([math.fsum(row) for row in x.tolist()]), rtol=1e-6, atol=0
    )


@quick
def test_a_long_running_product_stays_zero():
    x = torch.full((2**18,), 2.0)
    x[5] = 0
    assert torch.equal(scan(x, "prod"), x.cumprod(0))


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("op", ["var", "std"])
@pytest.mark.parametrize("correction", [0, 1, 2.5, 60, 61, -1])
def test_correction(op, correction):
    check(op, torch.randn(4, 60), correction=correction)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("shape", [(), (1,), (0, 5), (5, 0), (2, 0, 0)])
def test_scalars_and_empty_tensors(poisoned, op, shape):
    x = torch.randn(shape)
    if op in ("max", "min", "argmax", "argmin") and shape[-1:] == (0,):
        with pytest.raises(IndexError, match="has size 0"):
            ours(op, x)
    else:
        check(op, x)


def test_empty_rows_whose_strides_need_more_axes_than_a_kernel_has():
    x = torch.empty_strided((2, 2, 2, 2, 0), (1, 3, 7, 17, 41))
    assert torch.equal(ours("prod", x), torch.ones(2, 2, 2, 2))


def test_keepdim_and_integer_logsumexp():
    x = torch.randn(3, 4, 5)
    for dim in range(-3, 3):
        check("sum", x, dim, keepdim=True)
        assert torch.equal(logsumexp(x, dim, True), logsumexp(x, dim).unsqueeze(dim))
    check("sum", x[0, 0, 0], keepdim=True)
    assert torch.equal(logsumexp(x.long()), logsumexp(x.long().float()))


@on_both
def test_offsets_past_2_to_the_31(backend):
    x = backend.randn(9, 1000, dtype=torch.bfloat16)
    assert torch.equal(scan(spread_out(x, 0), "sum"), scan(x, "sum"))
    check("cumsum", spread_out(x, 0), 0)


def test_a_row_of_more_than_2_to_the_31():
    x = torch.empty(2**31 + 100, dtype=torch.bfloat16)  # untouched pages read as 0, and take no memory
    x[-7] = 3
    assert reduce(x, "argmax") == 2**31 + 93


def test_random_shapes_strides_and_dimensions(poisoned):
    rng = random.Random(0)
    for _ in range(600):
        op = rng.choice(["sum", "max", "logsumexp", "argmin", "cumsum", "log_softmax"])
        shape = [rng.choice([1, 2, 3, 5]) for _ in range(rng.randint(0, 4))]
        shape += [rng.choice([1, 4, 17, 40]), rng.randint(1, 300)]
        x = (
            surrounded_by_nan(sample(op, shape), rng.randint(1, 9))
            if rng.random() < 0.6
            else sample(op, shape)
        )
        x = x[..., :: rng.choice([1, 1, 3])] if rng.random() < 0.9 else x[..., :1].expand(shape)
        check(op, x.permute(rng.sample(range(x.dim()), x.dim())), rng.randrange(x.dim()))
