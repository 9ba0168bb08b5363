"""The kernels from which the blocks' docstrings take the snippets that the tutorial and examples/ lack."""

import tilelang.language as T
import torch

from fused_softmax import emulate, launch
from fused_softmax.blocks import (
    BooleanTile,
    Fragment,
    FragmentLayout,
    MmaFragment,
    OnlineSoftmax,
    SharedTile,
    Span,
    Tile,
    gemm,
    kernel,
    wait_loads,
    when,
)
from fused_softmax.blocks.sm90 import (
    Accumulator,
    HalfFragment,
    SwizzledTile,
    WarpRoles,
    start_gemm,
    wait_gemm,
)
from tests.support import INF, NAN

LAYOUT = FragmentLayout.split_rows(rows=8, cols=32)
PerRow = T.Tensor((8,), "float32")


def test_masked_maxima_of_gathered_rows():
    @kernel
    def masked_maxima(
        x: T.Tensor((16, 32), "float32"),
        order: T.Tensor((8,), "int32"),
        flags: T.Tensor((8, 32), "bool"),
        maxima: PerRow,
    ):
        with T.Kernel(1, threads=32):
            scores = Fragment(LAYOUT)
            scores.load(Tile.gathered(x, lambda row: (order[T.min(row, 7)],), rows=8))
            scores.apply(lambda value, row, column: value + 0.5 * column)
            scores.scale_and_mask(mask=BooleanTile(Tile(flags)))
            scores.keep_spans(lambda row: Span(row, row + 20))
            row_max = scores.row_max()
            for slot in scores.each_slot():
                with when(scores.leads_its_rows):
                    maxima[scores.row(slot)] = row_max[slot]

    x = torch.randn(16, 32)
    order = torch.randperm(16, dtype=torch.int32)[:8]
    flags = torch.rand(8, 32) < 0.5
    maxima = torch.full((8,), NAN)
    with emulate("sm_80"):
        launch(masked_maxima, x, order, flags, maxima)
    scores = x[order] + 0.5 * torch.arange(32)
    torch.testing.assert_close(maxima, scores.masked_fill(~flags.triu().tril(19), -INF).amax(-1))


def test_the_rows_that_each_column_wins():
    @kernel
    def count_wins(
        x: T.Tensor((8, 32), "float32"),
        is_token: T.Tensor((8,), "bool"),
        winners: T.Tensor((8,), "int32"),
        totals: T.Tensor((2, 32), "float32"),
    ):
        with T.Kernel(1, threads=32):
            scores = Fragment(LAYOUT)
            scores.load(Tile(x))
            best = scores.row_argmax()
            scores.store_row_values(best.columns, winners, (0,))
            scores.apply_with_rows(lambda x, row, column, at: T.Select(column == at, 1.0, 0.0), best.columns)
            scores.scale_and_mask(mask=BooleanTile(Tile.column_vector(is_token)))
            scores.apply(lambda value, row, column: T.max(value, 0.0))
            scores.column_sum().store(Tile(totals, (1, 0)))

    x = torch.randn(8, 32)
    is_token = torch.arange(8) % 3 > 0
    winners = torch.full((8,), -9, dtype=torch.int32)
    totals = torch.full((2, 32), NAN)
    with emulate("sm_80"):
        launch(count_wins, x, is_token, winners, totals)
    assert torch.equal(winners, x.argmax(-1))
    assert torch.equal(totals[1], x[is_token].argmax(-1).bincount(minlength=32))
    assert totals[0].isnan().all()


def test_a_softmax_in_two_halves_with_a_sink():
    @kernel
    def with_sink(x: T.Tensor((8, 64), "float32"), sinks: PerRow, y: T.Tensor((8, 64), "float32")):
        with T.Kernel(1, threads=32):
            left, right = Fragment(LAYOUT), Fragment(LAYOUT)
            state, other = OnlineSoftmax(left), OnlineSoftmax(right)
            left.load(Tile(x))
            right.load(Tile(x, (0, 32)))
            state.update_max(left)
            state.exponentiate(left)
            other.update(right)
            own_factor, other_factor = state.merge(other)
            left.scale_rows(own_factor)
            right.scale_rows(other_factor)
            state.include(left.load_row_values(sinks, (0,)))
            state.rescale(left)
            state.rescale(right)
            normaliser = state.finish().normaliser
            left.scale_rows(normaliser)
            right.scale_rows(normaliser)
            left.store(Tile(y))
            right.store(Tile(y, (0, 32)))

    x = torch.randn(8, 64)
    sinks = torch.linspace(-4, 4, 8)
    y = torch.full_like(x, NAN)
    with emulate("sm_80"):
        launch(with_sink, x, sinks, y)
    torch.testing.assert_close(y, torch.cat([x, sinks[:, None]], -1).softmax(-1)[:, :64])


def test_a_product_of_two_stages():
    Square = T.Tensor((32, 32), "float16")

    @kernel
    def product(a: Square, b: Square, out: Square):
        with T.Kernel(1, threads=128):
            staging = SharedTile(32, 32, "float16")
            operands = SharedTile(32, 32, "float16", stages=2)
            operands.stage(0).start_load(Tile(a))
            operands.stage(1).start_load(Tile(b))
            wait_loads()
            result = MmaFragment.squarest(32, 32)
            gemm(result, operands.stage(0), operands.stage(1), clear=True)
            result.store(staging)
            T.sync_threads()
            staging.store(Tile(out))

    a, b = torch.randint(-3, 4, (2, 32, 32)).half()  # so that the product is exact
    out = torch.full_like(a, NAN)
    with emulate("sm_80"):
        launch(product, a, b, out)
    assert torch.equal(out.float(), a.float() @ b.float())


def test_a_product_of_tiles_that_the_consumers_store():
    Square = T.Tensor((64, 64), "float32")

    def consume(roles, a_tile, b_tile, a, b, out):
        values = Accumulator(roles, 64, 64)
        values.load(Tile(a))
        half = HalfFragment(values, "float16")
        half.store(a_tile)
        values.load(Tile(b))
        half.update()
        half.store(b_tile)
        roles.sync_consumers()
        start_gemm(values, a_tile, b_tile, clear=True)
        wait_gemm(values)
        values.store(Tile(out))

    @kernel
    def product(a: Square, b: Square, out: Square):
        with T.Kernel(1, threads=2 * 128):
            roles = WarpRoles(consumers=1)
            a_tile = SwizzledTile(roles, 64, 64, "float16")
            b_tile = SwizzledTile(roles, 64, 64, "float16")
            roles.run(lambda: consume(roles, a_tile, b_tile, a, b, out))

    a, b = torch.randint(-3, 4, (2, 64, 64)).float()
    out = torch.full_like(a, NAN)
    with emulate("sm_90a"):
        launch(product, a, b, out)
    assert torch.equal(out, a @ b)
