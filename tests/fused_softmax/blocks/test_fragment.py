"""Each test builds a small kernel from the blocks, and runs it as PTX."""

import pytest
import tilelang.language as T
import torch

from fused_softmax import launch
from fused_softmax.blocks import (
    Band,
    BooleanTile,
    Bounds,
    Fragment,
    FragmentLayout,
    Lanes,
    MmaFragment,
    OnlineSoftmax,
    Predicate,
    Tile,
)
from fused_softmax.runtime.compiling.lowering import lower_for_cuda
from tests.support import INF, NAN, assert_values, quick, quick_for, surrounded_by_nan


def nans(gpu, *shape):
    return torch.full(shape, NAN, device=gpu.device)


@T.macro
def reduce_rows(layout, x, out, index):
    with T.Kernel(1, threads=layout.lanes):
        values = Fragment(layout)
        values.load(Tile(x))
        sums, maxima = values.row_sum(), values.row_max()
        for slot in values.each_slot():
            out[index, 0, values.lane, slot] = sums[slot]
            out[index, 1, values.lane, slot] = maxima[slot]


def check_reductions(gpu, layouts):
    """Every lane must end up with the totals of its own rows."""

    @T.prim_func
    def kernel(x: T.Tensor((64, 512), "float32"), out: T.Tensor((len(layouts), 2, 512, 4), "float32")):
        for index, layout in list(enumerate(layouts)):
            reduce_rows(layout, x, out, index)

    x, out = torch.randint(-999, 999, (64, 512)).float(), nans(gpu, len(layouts), 2, 512, 4)
    x[0] = torch.arange(1, 513)
    launch(kernel, x.to(gpu.device), out)
    for layout, results in zip(layouts, out.cpu(), strict=True):
        rows = torch.tensor(
            [[layout.row(lane, s) for s in range(layout.rows_per_lane)] for lane in range(layout.lanes)]
        )
        expected = torch.stack([x[rows, : layout.cols].sum(-1), x[rows, : layout.cols].amax(-1)])
        assert torch.equal(results[:, : layout.lanes, : layout.rows_per_lane], expected), repr(layout)
    return out


def test_a_row_on_any_number_of_lanes_of_a_warp(gpu):
    out = check_reductions(gpu, [FragmentLayout.contiguous(32 // n, n, 32 // n * n) for n in range(1, 33)])
    assert out[2, :, 0, 0].tolist() == [6, 3]  # [1, 2, 3] on three lanes


def test_rows_that_span_warps(gpu):
    layouts = [FragmentLayout.contiguous(1, 48, 48), FragmentLayout.contiguous(32, 6, 96)]
    layouts += [FragmentLayout.split_rows(4, 200, 200), FragmentLayout.coalesced(2, 512, 256)]
    out = check_reductions(
        gpu, [*layouts, FragmentLayout.contiguous(1, 512, 512), FragmentLayout.tensor_core(64, 16, 64)]
    )
    assert out[0, 0, 47, 0] == 1176


def reduce_under(condition, layout):
    @T.prim_func
    def kernel(x: T.Tensor((layout.rows, layout.cols), "float32"), out: T.Tensor((layout.lanes,), "float32")):
        with T.Kernel(1, threads=layout.lanes):
            values = Fragment(layout)
            values.load(Tile(x))
            thread = T.get_thread_binding()
            if condition(thread):
                sums = values.row_sum()
                out[thread] = sums[0]

    return kernel


@pytest.mark.parametrize(
    ("active", "rows", "lanes"),
    [
        (Lanes(32).within(0, 12), 4, 32),
        (Lanes(32).congruent(0, 2), 4, 32),
        (Lanes(32), 1, 64),
        (Lanes(48), 2, 96),
    ],
)
@quick
def test_a_collective_that_part_of_its_group_would_miss_is_refused(active, rows, lanes):
    with pytest.raises(ValueError, match="only some of threads"):
        reduce_under(active.contains, FragmentLayout.contiguous(rows, 192, lanes))


@pytest.mark.parametrize(
    ("active", "rows", "lanes"), [(Lanes(32).within(8, 24), 4, 32), (Lanes(64, 64), 2, 128)]
)
def test_a_collective_that_whole_groups_reach_runs(gpu, active, rows, lanes):
    x, out = gpu.tensor(torch.randint(99, (rows, 64)), torch.float32), nans(gpu, lanes)
    launch(reduce_under(active.contains, FragmentLayout.contiguous(rows, 64, lanes)), x, out)
    expected = nans(gpu, lanes)
    expected[list(active)] = x.sum(1).repeat_interleave(lanes // rows)[list(active)]
    assert_values(out, expected.cpu())


def test_handing_over_keeps_each_element_in_its_place(gpu):
    layouts = [
        FragmentLayout.contiguous(16, 16),
        FragmentLayout.split_rows(16, 16),
        FragmentLayout.tensor_core(16, 16),
    ]

    @T.prim_func
    def kernel(x: T.StridedTensor((13, 11), (27, 1), "float32"), out: T.Tensor((2, 16, 16), "float32")):
        with T.Kernel(1, threads=32):
            first, second, third = [Fragment(layout) for layout in layouts]
            first.load(Tile(x), fill=-1)
            first.copy_to(second)
            second.copy_to(third)
            third.store(Tile(out, (0, 0, 0), axes=(2, 1)))
            third.zero()
            third.store(Tile(out, (1, 2, 3), shape=(4, 5)))

    x, out = surrounded_by_nan(gpu.randn(13, 11, dtype=torch.float32)), nans(gpu, 2, 16, 16)
    launch(kernel, x, out)
    expected = nans(gpu, 2, 16, 16)
    expected[0], expected[1, 2:6, 3:8] = torch.nn.functional.pad(x, (0, 5, 0, 3), value=-1).T, 0
    assert_values(out, expected.cpu())


def weighted_values(layout):
    @T.prim_func
    def kernel(
        x: T.Tensor((64, 32), "float32"), v: T.Tensor((32, 32), "float16"), out: T.Tensor((64, 32), "float32")
    ):
        with T.Kernel(1, threads=128):
            values = T.alloc_shared((32, 32), "float16")
            T.copy(v, values, disable_tma=True)
            scores, weights, result = Fragment(layout), MmaFragment(64, 32, "float16"), MmaFragment(64, 32)
            scores.load(Tile(x))
            state = OnlineSoftmax(scores)
            state.update(scores)
            scores.scale_rows(state.finish().normaliser)
            scores.copy_to(weights)
            T.gemm(weights.buffer, values, result.buffer, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
            result.store(Tile(out))

    return kernel


@pytest.mark.parametrize(("kind", "barriers"), [("tensor_core", 1), ("split_rows", 2)])
def test_probabilities_reach_the_next_product(gpu, kind, barriers):
    kernel = weighted_values(getattr(FragmentLayout, kind)(64, 32, 128))
    x, v, out = (
        gpu.randn(64, 32, dtype=torch.float32),
        gpu.randn(32, 32, dtype=torch.float16),
        nans(gpu, 64, 32),
    )
    launch(kernel, x, v, out)
    torch.testing.assert_close(out, x.softmax(1) @ v.float(), rtol=0, atol=1e-3)
    # Where the layouts agree, the only barrier is the one for v.
    assert lower_for_cuda(kernel, "sm_80", {}).kernel_source.count("__syncthreads") == barriers


def test_masks_combine_and_hide_nan(gpu):
    @T.prim_func
    def kernel(
        x: T.Tensor((8, 16), "float32"), flags: T.Tensor((8, 16), "bool"), out: T.Tensor((8, 16), "float32")
    ):
        with T.Kernel(1, threads=32):
            scores = Fragment(FragmentLayout.split_rows(8, 16))
            scores.load(Tile(x))
            mask = (
                Bounds(8, 12)
                & Band(3, 6)
                & BooleanTile(Tile(flags))
                & Predicate(lambda i, j: (i + j) % 5 != 0)
            )
            scores.scale_and_mask(-2.0, mask, origin=(1, 0))
            scores.store(Tile(out))

    x, flags, out = torch.randn(8, 16), torch.rand(8, 16) < 0.8, nans(gpu, 8, 16)
    i, j = torch.arange(1, 9)[:, None], torch.arange(16)
    keeps = (i < 8) & (j < 12) & (j >= i - 3) & (j <= i + 6) & flags.roll(-1, 0) & ((i + j) % 5 != 0)
    launch(kernel, x.masked_fill(~keeps, NAN).to(gpu.device), flags.to(gpu.device), out)
    assert_values(out, (-2 * x).masked_fill(~keeps, -INF))


@quick_for(gpu="sm_80")
def test_merged_states_equal_one_over_both_halves(gpu):
    @T.prim_func
    def kernel(
        x: T.Tensor((8, 32), "float32"), out: T.Tensor((8, 32), "float32"), lse: T.Tensor((8,), "float32")
    ):
        with T.Kernel(1, threads=32):
            left, right = [Fragment(FragmentLayout.split_rows(8, 16)) for _ in range(2)]
            state, other = OnlineSoftmax(left, 0.5), OnlineSoftmax(right, 0.5)
            left.load(Tile(x))
            right.load(Tile(x, (0, 16)))
            state.update(left)
            other.update_max(right)
            other.exponentiate(right)
            _, theirs = state.merge(other)
            state.rescale(left)
            right.scale_rows(theirs)
            totals = state.finish()
            for half, start in [(left, 0), (right, 16)]:
                half.scale_rows(totals.normaliser)
                half.store(Tile(out, (0, start)))
            for slot in left.each_slot():
                lse[left.row(slot)] = totals.lse[slot]

    x, out, lse = torch.randn(8, 32), nans(gpu, 8, 32), nans(gpu, 8)
    x[0], x[1, :16], x[2, 16:], x[3], x[4, 16:] = -INF, -INF, -INF, -2e5, 500
    launch(kernel, x.to(gpu.device), out, lse)
    torch.testing.assert_close(out.cpu(), (x / 2).softmax(1).nan_to_num(0), rtol=1e-6, atol=0)
    assert_values(lse, (x.double() / 2).logsumexp(1))
