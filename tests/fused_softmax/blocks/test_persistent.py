"""The tile scheduler and the conditional softmax, apart from attention."""

import pytest
import tilelang.language as T
import torch

from fused_softmax import launch
from fused_softmax.blocks import ConditionalSoftmax, Fragment, FragmentLayout, Tile, kernel
from fused_softmax.blocks.sm90 import TileScheduler, WarpRoles
from fused_softmax.emulator.machine import ORDERS
from tests.support import INF, NAN, ONE_GPU, emulated, exhaustive_except, on

X, Y, Z, COLS = T.dynamic("x, y, z, cols")


@T.macro
def count_visits(scheduler, visits):
    with scheduler.each_task() as (x, y, z):
        if T.get_thread_binding() % 32 == 0:
            T.atomic_add(visits[z, y, x], 1)


@kernel
def visit_each_task(visits: T.Tensor((Z, Y, X), "int32"), counter: T.Tensor((1,), "int32"), blocks: T.int32):
    with T.Kernel(blocks, threads=256):
        roles = WarpRoles(consumers=1)
        scheduler = TileScheduler(roles, producers=1)
        roles.run(
            lambda: count_visits(scheduler, visits),
            lambda: scheduler.run((X, Y, Z), counter),
            lambda: count_visits(scheduler, visits),
        )


@pytest.mark.parametrize("schedule", ORDERS)
def test_each_reader_gets_each_task_once(schedule):
    for shape, blocks in [((2, 3, 5), 4), ((1, 1, 1), 3), ((3, 1, 2), 6), ((1, 7, 1), 1), ((0, 2, 2), 2)]:
        visits = torch.zeros(shape, dtype=torch.int32)
        with emulated("sm_90a", schedule):
            launch(visit_each_task, visits, torch.zeros(1, dtype=torch.int32), blocks)
        assert torch.equal(visits, torch.full(shape, 4 + 1))  # the consumers' warps and the producer's


LAYOUTS = {
    "contiguous": FragmentLayout.contiguous(32, 8),
    "split rows": FragmentLayout.split_rows(32, 8, 64),
    "tensor cores": FragmentLayout.tensor_core(32, 8, 64),
    "coalesced": FragmentLayout.coalesced(32, 8, 64),
}


@on(*ONE_GPU)
@pytest.mark.parametrize("saves_registers", [False, True])
@pytest.mark.parametrize("name", LAYOUTS)
@exhaustive_except(name="split rows", saves_registers=False)
def test_the_conditional_softmax(backend, name, saves_registers):
    """The accumulator is the sum of the steps' P, so it is wrong unless each rescale is right."""

    @kernel
    def folded(
        x: T.Tensor((32, COLS), "float32"), out: T.Tensor((32, 8), "float32"), lse: T.Tensor((32,), "float32")
    ):
        with T.Kernel(1, threads=LAYOUTS[name].lanes):
            s, total = Fragment(LAYOUTS[name]), Fragment(LAYOUTS[name])
            state = ConditionalSoftmax(s, 0.5, saves_registers=saves_registers)
            total.zero()
            for step in T.serial(COLS // 8):
                s.load(Tile(x, (0, step * 8)))
                state.update(s)
                state.rescale(total)
                total.add(s)
            totals = state.finish()
            total.scale_rows(totals.normaliser)
            total.store(Tile(out))
            total.store_row_values(totals.lse, lse, (0,))

    x = torch.randn(32, 64) + torch.linspace(-2, 4, 32)[:, None] * torch.arange(64)  # falling to steep
    x[0], x[1, :40], x[2], x[3] = -INF, -INF, x[2] + 1e6, x[3] - 1e6
    out, lse = (backend.tensor(torch.full(shape, NAN), torch.float32) for shape in [(32, 8), (32,)])
    launch(folded, x.to(backend.device), out, lse)
    scores = x.double() / 2
    expected = scores.softmax(-1).nan_to_num(0).view(32, 8, 8).sum(1)
    # An exponential's promised error, in the numerator and in the sum.
    torch.testing.assert_close(out.cpu().double(), expected, rtol=2 * 2**-16, atol=1e-30)
    torch.testing.assert_close(lse.cpu().double(), scores.logsumexp(-1), rtol=2**-23, atol=2**-16)
