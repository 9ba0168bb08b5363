"""Each rule of clusters and of launch attributes is broken on purpose, and must be caught."""

import pytest
import tilelang.language as T
import torch

from fused_softmax import EmulationError, emulate, launch
from fused_softmax.rows.kernels.cuda.exchange import await_bytes, expect_bytes, send_to_peer
from fused_softmax.runtime.language.tracing import program
from tests.fused_softmax.emulator.test_faults import UNGUARDED

UNREUSED = {"tl.disable_shared_memory_reuse": True}
PEER = (
    "TL_DEVICE float* peer(float* own, int rank) { return (float*)__cluster_map_shared_rank(own, rank); }\n"
)
PEER += "TL_DEVICE float get(float* own, int rank) { return *peer(own, rank); }\n"
PEER += "TL_DEVICE void put(float* own, int rank, float value) { *peer(own, rank) = value; }\n"


@program({"x": T.Tensor((256,), "float32"), "blocks": T.int32(), "bug": T.int32()}, UNGUARDED)
def pass_around(args):
    """Each block reads from the next one, then writes to it. Bug n leaves out the nth barrier."""
    with T.Kernel(args.blocks, threads=64, cluster_dims=2) as block:
        T.import_source(PEER)
        thread, shared = T.get_thread_binding(), T.alloc_shared((2, 64), "float32")
        other, value = 1 - T.block_rank_in_cluster() + 2 * (args.bug == 4), T.alloc_var("float32")
        if args.bug != 6:
            T.pdl_sync()
        shared[0, thread] = args.x[block * 64 + thread]
        if args.bug != 0:
            T.cluster_sync()
        value = T.call_extern("float32", "get", T.access_ptr(shared[0, thread], "r"), other)
        if args.bug != 1:
            T.cluster_sync()
        shared[0, thread] = 0
        T.call_extern("handle", "put", T.access_ptr(shared[1, thread], "w"), other, value + block)
        if args.bug == 5:
            T.cluster_arrive()
        if args.bug != 2 and (args.bug != 3 or block % 2 == 0):
            T.cluster_sync()
        if args.bug != 3:
            args.x[block * 64 + thread] = shared[1, thread]


@pytest.mark.parametrize("schedule", ["forward", "reverse", "random"])
def test_blocks_reach_their_own_clusters_memory(schedule):
    x = torch.arange(256.0)
    with emulate("sm_90a", schedule=schedule):
        launch(pass_around, x, 4, -1)
    assert torch.equal(x, torch.arange(256.0) + torch.tensor([1, 0, 3, 2]).repeat_interleave(64))


@pytest.mark.parametrize(
    ("blocks", "bug", "message"),
    [
        (4, 0, "before a cluster barrier shows that it has started"),
        (4, 1, "still reads it|race"),
        (4, 2, "uninitialised|before its wait"),
        (4, 3, "exits while a peer uses its shared memory"),
        (4, 4, "the cluster has no block"),
        (4, 5, "twice, with no wait between"),
        (4, 6, "race with the previous kernel"),
        (3, -1, "the grid must be whole clusters"),
    ],
)
def test_a_bug_is_caught_under_every_schedule(blocks, bug, message):
    for schedule in ("forward", "reverse", "random"):
        with emulate("sm_90a", schedule=schedule), pytest.raises(EmulationError, match=message):
            launch(pass_around, torch.zeros(256), blocks, bug)


@program({"x": T.Tensor((64,), "float32"), "bytes": T.int32(), "bug": T.int32()}, UNGUARDED | UNREUSED)
def swap(args):
    """Two blocks trade values with st.async. Bug n leaves out the nth wait."""
    with T.Kernel(2, threads=32, cluster_dims=2) as block:
        thread, inbox = T.get_thread_binding(), T.alloc_shared((32,), "float32")
        barrier = T.alloc_shared((1,), "uint64")
        if thread == 0:
            expect_bytes([barrier[0]], [args.bytes])
        T.pdl_sync()
        if args.bug != 0:
            T.cluster_sync()
        send_to_peer(inbox[thread], barrier[0], 1 - block, args.x[block * 32 + thread])
        if args.bug != 1:
            await_bytes(barrier[0])
        args.x[block * 32 + thread] = inbox[thread]


@pytest.mark.parametrize("schedule", ["forward", "reverse", "random"])
def test_an_asynchronous_store_is_seen_through_its_mbarrier_alone(schedule):
    with emulate("sm_90a", schedule=schedule):
        x = torch.arange(64.0)
        launch(swap, x, 128, -1)
        assert torch.equal(x, torch.arange(64.0).roll(32))
        for expected_bytes, bug, message in [
            (128, 0, "before a cluster barrier shows that it has started"),
            (128, 1, "uninitialised|before its wait"),
            (132, -1, "deadlock"),
        ]:
            with pytest.raises(EmulationError, match=message):
                launch(swap, x, expected_bytes, bug)


@program({"x": T.Tensor((64,), "float32"), "bug": T.int32()}, UNGUARDED)
def add_one(args):
    """It has no cluster, and the wait alone makes its launch programmatic."""
    with T.Kernel(1, threads=64):
        thread, step = T.get_thread_binding(), T.alloc_var("float32", init=1)
        if args.bug == 0:
            step = args.x[thread]
        if args.bug == 1:
            args.x[thread] = 0
        if args.bug != 2 or thread < 32:
            T.pdl_sync()
        args.x[thread] += step


def test_every_thread_waits_for_the_previous_kernel_before_it_reads_or_writes():
    with emulate("sm_90a"):
        x = torch.zeros(64)
        launch(add_one, x, -1)
        assert (x == 1).all()
        for bug in range(3):
            with pytest.raises(EmulationError, match="race with the previous kernel"):
                launch(add_one, x, bug)


def test_a_cluster_that_never_waits_starts_after_the_previous_kernel():
    @program({"x": T.Tensor((64,), "float32")}, UNGUARDED)
    def fill(args):
        with T.Kernel(2, threads=32, cluster_dims=2) as block:
            args.x[block * 32 + T.get_thread_binding()] = 1

    with emulate("sm_90a"):
        x = torch.zeros(64)
        launch(fill, x)
    assert (x == 1).all()


def test_a_launch_attribute_that_is_not_modelled_is_refused():
    @program({"x": T.Tensor((32,), "float32")}, UNGUARDED)
    def fill(args):
        with T.Kernel(1, threads=32):
            args.x[T.get_thread_binding()] = 1
            T.sync_grid()

    with emulate("sm_90a"), pytest.raises(EmulationError, match="unsupported: a cooperative launch"):
        launch(fill, torch.zeros(32))
