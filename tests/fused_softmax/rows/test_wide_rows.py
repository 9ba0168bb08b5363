"""On a GPU, a row is read once and in vectors, however it lies in memory and however wide it is."""

import random

import pytest
import torch

import fused_softmax
from fused_softmax import emulate, plan, reference
from fused_softmax.emulator.program import traffic
from fused_softmax.reference import PYTORCH
from tests.fused_softmax.rows.problems import check, sample
from tests.support import INF, NAN, ONE_GPU, REAL_GPU, assert_accurate, exhaustive_except, on, quick

with_clusters = on("sm_90a", *REAL_GPU)


@pytest.mark.parametrize(
    ("op", "width", "dtype", "schedule"),
    [
        ("softmax", 1024, torch.bfloat16, "forward"),
        ("softmax", 50257, torch.bfloat16, "forward"),
        ("softmax", 50257, torch.bfloat16, "reverse"),
        ("softmax", 50257, torch.bfloat16, "random"),
        ("log_softmax", 128256, torch.float32, "random"),
        *(
            (op, width, torch.bfloat16, schedule)
            for op in ("softmax", "log_softmax")
            for width in (32768, 262144)
            for schedule in ("forward", "reverse", "random")
        ),
        *(("softmax", width, torch.bfloat16, "random") for width in (64, 2048, 4096, 6000, 10001, 14336)),
        ("softmax", 128256, torch.float16, "reverse"),
    ],
    ids=str,
)
@exhaustive_except(width=[1024, 50257])
def test_forward_and_backward_move_each_byte_once(poisoned, op, width, dtype, schedule):
    x, grad = sample(op, (3, width), dtype).requires_grad_(), torch.randn(3, width).to(dtype)
    with emulate("sm_90a", schedule=schedule):
        traffic.clear()
        out = getattr(fused_softmax, op)(x)
        assert traffic == dict.fromkeys(("x", "out"), x.nbytes)
        traffic.clear()
        (dx,) = torch.autograd.grad(out, x, grad)
        assert traffic == dict.fromkeys(("x", "grad", "out"), x.nbytes)
    exact, plain = (PYTORCH[op](x.to(to), 1) for to in (torch.float64, dtype))
    assert_accurate(out, exact, plain)
    leaf = x.detach().double().requires_grad_()
    exact_dx = torch.autograd.grad(PYTORCH[op](leaf, 1), leaf, grad.double())[0]
    assert_accurate(dx, exact_dx, torch.autograd.grad(plain, x, grad)[0], 3)


def test_without_clusters_a_wide_row_is_read_twice():
    x = torch.randn(2, 49152)
    with emulate("sm_80"):
        traffic.clear()
        plan("softmax", x.shape, strategy="block").run(x)
    assert traffic["x"] == 2 * x.nbytes


@with_clusters
@quick
def test_blocks_of_a_cluster_that_hold_nothing_or_a_nan(backend):
    x = backend.randn(4, 50257)
    x[0, :40000], x[1], x[2, -1], x[3, 20000] = -INF, -INF, NAN, 1e4
    check("softmax", x)


@on(*ONE_GPU)
@pytest.mark.parametrize("op", ["softmax", "log_softmax"])
@exhaustive_except(op="softmax")
def test_warps_of_a_row_whose_maxima_differ_by_much(backend, op):
    """Each warp exponentiates before it knows the others' maxima. Three warps take turns of 128 columns."""
    x = backend.randn(6, 6000)
    first_warps = torch.arange(6000, device=x.device) // 128 % 3 == 0
    x[0, first_warps], x[1, ~first_warps], x[2, 200], x[3] = -INF, -INF, 3e38, x[3] * 30 - 1e4
    x[4, first_warps], x[4, 0], x[5, 200] = -INF, NAN, INF
    for row in x:
        check(op, row[None])


@with_clusters
def test_a_cluster_with_a_mask_and_a_diagonal(backend):
    x = backend.randn(3, 20001, dtype=torch.float64)
    options = {"mask": x[0] > 0, "causal": True, "scale": 0.5}
    torch.testing.assert_close(fused_softmax.softmax(x, **options), reference.softmax(x, **options))


@on(*ONE_GPU)
@pytest.mark.parametrize(
    ("op", "widths"), [("softmax", (257, 512)), ("argmax", (4097, 12300)), ("var", (257, 512))]
)
@exhaustive_except(op="softmax")
def test_rows_that_begin_and_end_inside_a_vector(backend, op, widths):
    rng = random.Random(0)
    for width in [widths[0], *(rng.randrange(*widths) | 1 for _ in range(6))]:
        x = backend.randn(11, width + rng.choice([0, 0, 1, 7]))
        x[:, width:] = NAN
        x[range(8), [0, 1, 6, 7, width - 1, width - 2, width - 7, width - 8]] = 9
        check(op, x[:, :width])


@quick
def test_every_width_up_to_262144_is_held_whole():
    rng = random.Random(0)
    with emulate("sm_90a"):
        for width in [262143, *(rng.randrange(1024, 262144) for _ in range(300))]:
            chosen = plan("softmax", (999, width), rng.choice([torch.bfloat16, torch.float32]))
            assert chosen.tile[1] >= width and chosen._spec.aligned == ("x", "out")
