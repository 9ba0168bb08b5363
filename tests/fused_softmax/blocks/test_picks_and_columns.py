"""Picks, column sums, vectors and `apply_with_rows` in every layout, on seeded data full of ties and NaNs."""

import random

import pytest
import tilelang.language as T
import torch

from benchmarks import sass
from examples.router import route, router_kernel
from fused_softmax import launch
from fused_softmax.blocks import BooleanTile, Bounds, Fragment, FragmentLayout, MmaFragment, Tile, kernel
from fused_softmax.blocks.sm90 import Accumulator, WarpRoles
from fused_softmax.runtime.spec import Prebuilt
from tests.support import INF, NAN, ONE_GPU, assert_accurate, emulated, exhaustive, exhaustive_except, on

K = 3
LEFT = 2  # the tile's first column in the tensor
UNWRITTEN = -9
ROWS, COLS = T.dynamic("rows, cols")

LAYOUTS = {
    "a row in a thread": FragmentLayout.contiguous(64, 4, 64),
    "a row on three lanes": FragmentLayout.contiguous(10, 6, 30),
    "rows across a warp's edge": FragmentLayout.contiguous(8, 12, 48),
    "split rows": FragmentLayout.split_rows(8, 16),
    "split rows on two warps": FragmentLayout.split_rows(4, 128, 128),
    "tensor cores": FragmentLayout.tensor_core(64, 16, 64),
    "coalesced": FragmentLayout.coalesced(4, 64),
    "coalesced on a warp": FragmentLayout.coalesced(2, 128, 64),
    "one row on three warps": FragmentLayout.coalesced(1, 384, 96),
}


def random_layout(seed):
    draw = random.Random(seed).choice
    slots, jump, run = draw([1, 2, 4]), draw([1, 2, 3]), draw([1, 2, 3])
    groups, per_row = jump * draw([1, 2, 4]), draw([1, 2, 3, 4, 5, 8, 16, 24, 32, 40])
    return FragmentLayout(groups * slots, per_row * run * draw([3, 4]), groups * per_row, slots, jump, run)


LAYOUTS |= {f"seed {seed}": random_layout(seed) for seed in range(8)}


@T.macro
def pick_and_sum(tile, t, top):
    """`t` has the kernel's tensors. The tile must be unchanged by the picks."""
    corner = (top, LEFT)
    mask = BooleanTile(Tile(t["keeps"])) & Bounds(ROWS, COLS)
    tile.load(Tile(t["x"], corner), fill=T.infinity("float32"))  # which would win
    picks = tile.row_top_k(K, mask, corner)
    for rank, pick in list(enumerate(picks)):
        tile.store_row_values(pick.values, t["values"], (top, rank), axis=0)
        tile.store_row_values(pick.columns, t["columns"], (top, rank), axis=0)
    tile.column_sum(mask, corner).atomic_add(Tile.row_vector(t["sums"], (LEFT,)))
    tile.apply_with_rows(
        lambda x, row, column, first, second: T.Select(column + LEFT == first, T.cast(second, x.dtype), x),
        picks[0].columns,
        picks[1].columns,
    )
    tile.store(Tile(t["marked"], corner))


def picking_kernel(rows, threads, run, dtype="float32"):
    @kernel
    def picking(
        x: T.Tensor((ROWS, COLS), dtype),
        keeps: T.Tensor((ROWS, COLS), "bool"),
        values: T.Tensor((ROWS, K), dtype),
        columns: T.Tensor((ROWS, K), "int32"),
        sums: T.Tensor((COLS,), "float32"),
        marked: T.Tensor((ROWS, COLS), dtype),
    ):
        with T.Kernel(T.ceildiv(ROWS, rows), threads=threads) as block:
            run(
                dict(x=x, keeps=keeps, values=values, columns=columns, sums=sums, marked=marked), block * rows
            )

    return picking


def hostile(rows, cols, dtype, special):
    """Small integers, whose sums are exact in any order, and rows that keep from nothing to everything."""
    x = torch.randint(-3, 4, (rows, cols)).to(dtype)
    if dtype == torch.float64:
        x += torch.randint(3, x.shape) * 2.0**-40  # which float32 would round away
    for value in special:
        x[torch.rand(rows, cols) < torch.rand(rows, 1) ** 4] = value
    keeps = torch.rand(rows, cols) < 1.4 * torch.rand(rows, 1) ** 3 - 0.05
    return x.masked_fill(~keeps & (torch.rand(rows, cols) < 0.3), NAN), keeps


def expected_picks(x, keeps):
    values = torch.full((len(x), K), -INF, dtype=x.dtype)
    columns = torch.full((len(x), K), -1, dtype=torch.int32)
    for row in range(len(x)):
        kept = keeps[row].nonzero()[:, 0]
        best = kept[x[row, kept].sort(descending=True, stable=True).indices[:K]]
        values[row, : len(best)], columns[row, : len(best)] = x[row, best], best
    return values, columns


def check_picking(picking, shape, device="cpu", dtype=torch.float32):
    for cols, special in [(shape[1], ()), (shape[1] - 1, (-INF, INF, NAN)), (shape[1], (-INF,)), (2, (NAN,))]:
        rows = max(2 * shape[0], 24) + 1
        x, keeps = hostile(rows, LEFT + cols, dtype, special)
        results = [
            x.new_full((rows, K), UNWRITTEN),
            torch.full((rows, K), UNWRITTEN, dtype=torch.int32),
            torch.ones(LEFT + cols),
            x.clone(),
        ]
        results = [each.to(device) for each in results]
        launch(picking, x.to(device), keeps.to(device), *results)

        keeps[:, :LEFT] = False
        values, columns = expected_picks(x, keeps)
        sums = 1 + x.where(keeps, 0).double().sum(0).float()
        marked = torch.where(torch.arange(LEFT + cols) == columns[:, :1], columns[:, 1:2].to(dtype), x)
        results = [each.cpu() for each in results]
        torch.testing.assert_close(results.pop(2), sums, rtol=0, atol=1e-6, equal_nan=True)
        torch.testing.assert_close(results, [values, columns, marked], rtol=0, atol=0, equal_nan=True)


@on(*ONE_GPU)
@pytest.mark.parametrize("name", LAYOUTS)
@exhaustive_except(name=["a row on three lanes", "split rows on two warps"])
def test_every_layout(backend, name):
    layout = LAYOUTS[name]
    picking = picking_kernel(layout.rows, layout.lanes, lambda *at: pick_and_sum(Fragment(layout), *at))
    check_picking(picking, (layout.rows, layout.cols), backend.device)


@exhaustive
@on(*ONE_GPU)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_other_dtypes(backend, dtype):
    layout = LAYOUTS["split rows"]
    picking = picking_kernel(8, 32, lambda *at: pick_and_sum(Fragment(layout, dtype), *at), dtype)
    check_picking(picking, (8, 16), backend.device, getattr(torch, dtype))


@exhaustive
@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_an_mma_fragment(arch):
    with emulated(arch):
        check_picking(picking_kernel(32, 64, lambda *at: pick_and_sum(MmaFragment(32, 16), *at)), (32, 16))


@pytest.mark.parametrize("unroll", [True, False])
@exhaustive_except(unroll=False)
def test_a_hopper_accumulator(unroll):
    def run(*at):
        roles = WarpRoles(2)
        roles.run(lambda: pick_and_sum(Accumulator(roles, 128, 32, unroll=unroll), *at))

    with emulated("sm_90a"):
        check_picking(picking_kernel(128, 384, run), (128, 32))


@on(*ONE_GPU)
@pytest.mark.parametrize("name", [*(name for name in LAYOUTS if "seed" not in name), "strips"])
@exhaustive_except(name=["rows across a warp's edge", "strips"])
def test_vectors_broadcast_and_column_sums_are_stored(backend, name):
    layout = LAYOUTS.get(name, FragmentLayout.tensor_core(16, 32))

    def new_tile():
        return MmaFragment(16, 32) if name == "strips" else Fragment(layout)

    @kernel
    def outer(
        left: T.Tensor((2, ROWS), "float32"),
        right: T.Tensor((COLS,), "float16"),
        out: T.Tensor((layout.rows, layout.cols), "float32"),
        sums: T.Tensor((2, COLS), "float64"),
    ):
        with T.Kernel(1, threads=128 if name == "strips" else layout.lanes):
            a, b = new_tile(), new_tile()
            a.load(Tile.column_vector(left, (1, 1)), fill=7)
            b.load(Tile.row_vector(right, vector=2), fill=5)
            a.multiply(b)
            a.store(Tile(out))
            a.column_sum().store(Tile(sums, (1, 0)))

    left = torch.randint(-99, 99, (2, layout.rows)).float()  # from its second entry on, one too few
    right = torch.randint(-99, 99, (layout.cols - 2,)).half()
    out = backend.tensor(torch.full((layout.rows, layout.cols), NAN), torch.float32)
    sums = backend.tensor(torch.full((2, len(right)), NAN), torch.float64)
    launch(outer, left.to(backend.device), right.to(backend.device), out, sums)
    pad = torch.nn.functional.pad
    expected = torch.outer(pad(left[1, 1:], (0, 1), value=7), pad(right.float(), (0, 2), value=5))
    assert torch.equal(out.cpu(), expected)
    assert torch.equal(sums[1].cpu(), expected.sum(0)[:-2]) and sums[0].isnan().all()


@on(*ONE_GPU)
@exhaustive
def test_integer_column_sums_are_exact_in_each_of_a_blocks_tiles(backend):
    @kernel
    def totals(x: T.Tensor((24, 16), "int32"), sums: T.Tensor((3, 16), "int64")):
        with T.Kernel(1, threads=3 * 64):
            own = T.get_thread_binding() // 64
            tile = Fragment(FragmentLayout.split_rows(8, 16, 64), "int32")
            tile.load(Tile(x, (8 * own, 0)))
            tile.column_sum().store(Tile.row_vector(sums, (own, 0)))

    x = torch.randint(2**30, 2**31, (24, 16), dtype=torch.int32, device=backend.device)
    sums = x.new_zeros((3, 16), dtype=torch.int64)
    launch(totals, x, sums)
    assert torch.equal(sums, x.view(3, 8, 16).sum(1))


def routed(logits, bias, dtype):
    p = (logits.to(dtype) + bias.to(dtype)).softmax(-1)
    best = p.topk(2)
    return best.indices, best.values / best.values.sum(-1, keepdim=True), p.sum(0)


def test_the_router(gpu):
    for tokens, experts in [(100, 60), (64, 64), (33, 8), (1, 2)]:
        logits, bias = 3 * torch.randn(tokens, experts), torch.randn(experts)
        choices, weights, load = route(logits.to(gpu.device), bias.to(gpu.device))
        exact, plain = (routed(logits, bias, dtype) for dtype in (torch.float64, torch.float32))
        assert torch.equal(choices.cpu(), exact[0])
        assert_accurate(weights.cpu(), exact[1], plain[1], what="the weights")
        assert_accurate(load.cpu(), exact[2], plain[2], what="the load")


def test_the_router_on_ties_and_on_a_single_possible_expert(gpu):
    logits = gpu.tensor([[1, 1, 1], [-INF, -INF, 0], [-900, 0, -800]], torch.float32)
    choices, weights, _ = route(logits, logits.new_zeros(3))
    assert choices.tolist() == [[0, 1], [2, 0], [1, 2]]
    assert weights.tolist() == [[0.5, 0.5], [1, 0], [1, 0]]


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@exhaustive_except(arch="sm_90a")
def test_the_router_does_not_spill(arch):
    assert sass.assemble(Prebuilt(router_kernel), arch).spilled_bytes == 0
