"""Copies and products in the forms that the attention examples leave out. Small integers make them exact."""

import random

import pytest
import tilelang.language as T
import torch

from fused_softmax import launch
from fused_softmax.blocks import Band, MmaFragment, SharedTile, Tile, gemm, kernel, wait_loads
from fused_softmax.blocks.packed_fragment import PackedFragment
from fused_softmax.blocks.sm90 import (
    Accumulator,
    HalfFragment,
    SwizzledTile,
    TilePipeline,
    WarpRoles,
    start_gemm,
    wait_gemm,
)
from fused_softmax.emulator.banks import bank_conflicts
from tests.support import INF, NAN, emulated, exhaustive_except, quick_for, surrounded_by_nan

ROWS, COLS, STRIDE = T.dynamic("rows, cols, stride")
Strided = T.StridedTensor((ROWS, COLS), (STRIDE, 1), "float16")


def integers(*shape):
    return torch.randint(-3, 4, shape).half()


def nans(*shape, dtype=torch.float32):
    return torch.full(shape, NAN, dtype=dtype)


def test_copies_gather_fill_with_zeros_and_stop_at_the_edge():
    @kernel
    def gather(x: Strided, order: T.Tensor((9,), "int32"), padded: T.Tensor((20, 48), "float16"), y: Strided):
        with T.Kernel(1, threads=64):
            tile = SharedTile(20, 48, "float16")
            tile.start_load(Tile.gathered(x, lambda row: (order[T.min(row, 8)],), 9))
            wait_loads()
            tile.store(Tile(padded))
            tile.store(Tile(y, (5, 8)))

    x, order = surrounded_by_nan(integers(11, 24)), torch.randperm(11)[:9].int()
    padded, around_y = nans(20, 48, dtype=torch.half), nans(13, 40, dtype=torch.half)
    with emulated("sm_80"):
        launch(gather, x, order, padded, around_y[1:-1, 8:-8])
    assert torch.equal(padded, torch.nn.functional.pad(x[order], (0, 24, 0, 11)))
    expected = nans(13, 40, dtype=torch.half)
    expected[6:12, 16:32] = padded[:6, :16]
    torch.testing.assert_close(around_y, expected, rtol=0, atol=0, equal_nan=True)


def random_product(seed):
    """Rows of any whole number of 32 bytes, so that lines of each length and strips of each width occur."""
    rng = random.Random(seed)
    m, n, depth = 32 * rng.randint(1, 3), 16 * rng.randint(1, 7), 16 * rng.randint(1, 5)
    return m, n, depth, rng.random() < 0.5, rng.random() < 0.5


@pytest.mark.parametrize("seed", range(12))
@exhaustive_except(seed=[0, 1, 2])
@quick_for(seed=0)
def test_a_product_of_swizzled_tiles_is_exact_and_has_no_bank_conflict(seed):
    m, n, depth, transpose_a, transpose_b = random_product(seed)
    a_shape, b_shape = (m, depth)[:: -1 if transpose_a else 1], (depth, n)[:: -1 if transpose_b else 1]

    @kernel
    def multiply(
        a: T.Tensor(a_shape, "float16"), b: T.Tensor(b_shape, "float16"), out: T.Tensor((m, n), "float16")
    ):
        with T.Kernel(1, threads=128):
            left, right = SharedTile(*a_shape, "float16"), SharedTile(*b_shape, "float16", stages=2).stage(1)
            result, staged = MmaFragment.squarest(m, n), SharedTile(m, n, "float16")
            left.start_load(Tile(a))
            right.start_load(Tile(b))
            wait_loads()
            gemm(result, left, right, transpose_a=transpose_a, transpose_b=transpose_b, clear=True)
            PackedFragment(result, "float16").store(staged)
            T.sync_threads()
            staged.store(Tile(out))

    a, b, out = integers(*a_shape), integers(*b_shape), nans(m, n, dtype=torch.half)
    with emulated("sm_80"), bank_conflicts() as conflicts:
        launch(multiply, a, b, out)
    assert torch.equal(out.float(), (a.T if transpose_a else a).float() @ (b.T if transpose_b else b).float())
    in_products = [count for line, count in conflicts.items() if "shared_tile.py" not in line]
    assert in_products and not any(in_products)


@T.macro
def use_every_method(result, other, bias, rows, out):
    """What `expected_of` computes. Each step needs the place of the thread's part in the whole tile."""
    other.load(Tile(bias))
    result.add(other)
    result.apply(lambda value, row, column: value + 100 * row + column)
    values = result.load_row_values(rows, (0, 0))
    result.shift_rows(values)
    result.store_row_values(values, rows, (1, 0))
    result.atomic_add(Tile(out, (1, 0, 0), vector=2))
    result.scale_and_mask(mask=Band(right=9))
    result.store(Tile(out, (0, 0, 0), vector=2))


def check_every_method(product, bias, rows, out):
    i, j = torch.arange(len(product))[:, None], torch.arange(product.shape[1])
    expected = product + bias + 100 * i + j - rows[0, :, None]
    assert torch.equal(out[0], expected.masked_fill(j > i + 9, -INF)) and torch.equal(out[1], expected + 1)
    assert torch.equal(rows[0], rows[1])


def extras(m, n):
    return integers(m, n).float(), torch.stack([integers(m).float(), nans(m)]), torch.ones(2, m, n)


@pytest.mark.parametrize(("m", "n"), [(32, 64), (16, 64), (128, 24)], ids=str)
@exhaustive_except(m=32)
def test_gemm_of_two_transposes_in_strips_and_in_whole_rows(m, n):
    @kernel
    def multiply(
        a: T.Tensor((48, m), "float16"),
        b: T.Tensor((n, 48), "float16"),
        bias: T.Tensor((m, n), "float32"),
        rows: T.Tensor((2, m), "float32"),
        out: T.Tensor((2, m, n), "float32"),
    ):
        with T.Kernel(1, threads=128):
            left, right, result = (
                SharedTile(48, m, "float16"),
                SharedTile(n, 48, "float16"),
                MmaFragment(m, n),
            )
            left.start_load(Tile(a))
            right.start_load(Tile(b))
            wait_loads()
            gemm(result, left, right, transpose_a=True, transpose_b=True, clear=True)
            use_every_method(result, MmaFragment(m, n), bias, rows, out)

    a, b, rest = integers(48, m), integers(n, 48), extras(m, n)
    with emulated("sm_80"):
        launch(multiply, a, b, *rest)
    check_every_method(a.float().T @ b.float().T, *rest)


@pytest.mark.parametrize(("consumers", "m"), [(2, 64), (2, 128), (1, 64), (3, 192)])
@exhaustive_except(consumers=2)
@quick_for(consumers=2, m=64)
def test_wgmma_of_a_transposed_result_in_strips_and_in_whole_rows(consumers, m):
    """(a @ b^T)^T @ b, where the first product goes through shared memory and b is gathered."""
    n, depth = 64, 64

    @T.macro
    def consume(roles, a, b, between, bias, rows, out):
        first, result = Accumulator(roles, m, m), Accumulator(roles, m, n, unroll=False)
        start_gemm(first, a.arrived(0), b.arrived(0), transpose_b=True, clear=True)
        wait_gemm(first)
        HalfFragment(first, "float16").store(between)
        roles.sync_consumers()
        start_gemm(result, between, b[0], transpose_a=True, clear=True)
        wait_gemm(result)
        use_every_method(result, Accumulator(roles, m, n), bias, rows, out)

    @kernel
    def multiply(
        a: T.Tensor((m, depth), "float16"),
        b: Strided,
        bias: T.Tensor((m, n), "float32"),
        rows: T.Tensor((2, m), "float32"),
        out: T.Tensor((2, m, n), "float32"),
    ):
        with T.Kernel(1, threads=128 * (consumers + 1)):
            roles = WarpRoles(consumers)
            left, right = [TilePipeline(roles, m, depth, "float16", swizzle=size) for size in (128, 64)]
            between = SwizzledTile(roles, m, m, "float16")
            roles.run(
                lambda: consume(roles, left, right, between, bias, rows, out),
                lambda: left.load(0, Tile(a)),
                lambda: right.load(0, Tile(b, (1, 8), shape=(m - 5, 40))),
            )

    a, b, rest = integers(m, depth), surrounded_by_nan(integers(m, 56)), extras(m, n)
    with emulated("sm_90a"):
        launch(multiply, a, b, *rest)
    used = torch.nn.functional.pad(b[1 : m - 4, 8:48], (0, 24, 0, 5)).float()
    check_every_method((a.float() @ used.T).T @ used, *rest)
