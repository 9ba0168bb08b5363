"""Proxy fences, bulk stores and barriers. Each faulty program is beside a correct one."""

import pytest
import torch

from tests.fused_softmax.emulator.handwritten import check, run_in_every_order
from tests.support import quick

pytestmark = quick

STEPS = {
    "write": "st.shared.b32 [%mine], %thread;",
    "copy": "cp.async.ca.shared.global [%mine], [%word], 4;",
    "await_copy": "cp.async.wait_all;",
    "track_copy": "cp.async.mbarrier.arrive.noinc.shared.b64 [tile+4096];",
    "proxy": "fence.proxy.async;",
    "proxy_global": "fence.proxy.async.global;",
    "store": "@%first cp.async.bulk.global.shared::cta.bulk_group [%x], [tile], 384;"
    "cp.async.bulk.commit_group;",
    "await_read": "cp.async.bulk.wait_group.read 0;",
    "await_write": "cp.async.bulk.wait_group 0;",
    "await_older": "cp.async.bulk.wait_group 1;",
    "load": "@%first ld.global.b32 %r0, [%x+380];",
    "release": "@%first red.release.gpu.global.add.u32 [%x+384], 1;",
    "count": "@%first red.relaxed.gpu.global.add.u32 [%x+384], 1;",
    "arrive": "mbarrier.arrive.shared.b64 _, [tile+4096];",
    "await_0": "mbarrier.try_wait.parity.shared.b64 %p0, [tile+4096], 0;",
    "invalidate": "@%first mbarrier.inval.shared.b64 [tile+4096];",
    "initialise": "@%first mbarrier.init.shared.b64 [tile+4096], 96;",
    "fence_init": "fence.mbarrier_init.release.cluster;",
    "meet_relaxed": "barrier.cluster.arrive.relaxed; barrier.cluster.wait;",
    "read_first": "ld.shared.b32 %r0, [tile];",
    "await_kernel": "griddepcontrol.wait;",
    "sync": "bar.sync 0;",
    "sync_1": "bar.sync 1, 96;",
    "pass_1": "bar.arrive 1, 96;",
    "pair_1": "bar.sync 1, 64;",
}


def program(steps):
    """The PTX of these steps, for three warps. Only warps 0 and 2 run the step "02:name"."""
    code = ["@%first mbarrier.init.shared.b64 [tile+4096], 96; bar.sync 0;"]
    for step in steps.split():
        warps, _, name = step.rpartition(":")
        chosen = sum(1 << int(warp) for warp in warps or "012")
        skip = f"bfe.u32 %r9, {chosen}, %warp, 1; setp.eq.u32 %p8, %r9, 0; @%p8 bra SKIP;"
        code.append(f"{{ {skip} {STEPS[name]} SKIP: }}")
    return "\n".join(code)


def check_steps(correct, faulty, message, **options):
    x = torch.zeros(97, dtype=torch.int32)
    check(program(correct), program(faulty), message, x, threads=96, **options)


@pytest.mark.parametrize(
    ("correct", "faulty"),
    [
        ("write proxy sync", "write sync"),
        ("write proxy sync", "proxy write sync"),
        ("write proxy sync", "write proxy_global sync"),
        ("write sync 0:proxy", "write 0:proxy sync"),
        ("write sync 2:proxy sync", "write sync 2:proxy"),
        ("write proxy arrive await_0", "write 01:proxy arrive await_0"),
        ("copy await_copy proxy sync", "copy proxy await_copy sync"),
        ("copy track_copy await_0", "copy await_copy arrive await_0"),
    ],
)
def test_a_proxy_fence_lies_between_the_write_and_the_asynchronous_read(correct, faulty):
    check_steps(f"{correct} store await_read", f"{faulty} store await_read", "no fence.proxy.async")


def test_a_copy_that_an_mbarrier_tracks_can_also_be_awaited():
    read = "ld.shared.b32 %r0, [%mine];"
    tracked = [program(f"copy track_copy {wait}") + read + STEPS["await_0"] for wait in ("await_copy", "")]
    check(*tracked, "read before its wait", threads=96)


@pytest.mark.parametrize(
    ("correct", "faulty", "message"),
    [
        ("await_read sync write", "sync write await_read", "a bulk store or a peer still reads it"),
        ("await_write load", "await_read load", "only a wait without .read"),
        ("await_read await_write release", "await_read release", "a release follows a bulk store"),
        ("store await_older await_read release", "await_write release store await_read release", "a release"),
        ("await_read count", "count", "exits while a bulk store still reads"),
    ],
)
def test_a_bulk_store_reads_first_and_writes_later(correct, faulty, message):
    check_steps(f"write proxy sync store {correct}", f"write proxy sync store {faulty}", message)


def test_a_bulk_store_writes_what_it_read_by_the_exit():
    code = program("write proxy sync store await_read sync") + "st.shared.b32 [%mine], -1;"
    assert run_in_every_order(code, threads=96).tolist() == list(range(96))


@pytest.mark.parametrize(
    ("correct", "faulty", "message"),
    [
        ("0:pass_1 12:sync_1 sync 0:pass_1 12:sync_1", "0:pass_1 0:pass_1 sync 1:sync_1", "arrives twice"),
        ("0:pass_1 sync 12:sync_1", "0:pass_1 sync 12:pair_1", "two thread counts at once"),
        ("01:pass_1 0:sync_1", "0:pass_1 0:sync_1", "deadlock"),  # as in FlashAttention 4's epilogue
        ("0:pass_1", "0:sync_1", "deadlock"),  # its ping-pong also ends on an arrival that nobody awaits
        ("arrive await_0 sync arrive", "arrive sync arrive", "before any wait has seen its previous phase"),
    ],
)
def test_the_phases_of_a_barrier(correct, faulty, message):
    check_steps(correct, faulty, message)


@pytest.mark.parametrize(
    ("correct", "faulty", "message"),
    [
        ("invalidate initialise sync arrive await_0", "invalidate sync arrive", "before its initialisation"),
        ("copy track_copy await_0 sync invalidate", "copy track_copy sync invalidate", "while it is in use"),
    ],
)
def test_an_mbarrier_is_invalidated_after_its_last_use(correct, faulty, message):
    check_steps(correct, faulty, message)


@pytest.mark.parametrize(
    "faulty",
    [
        "initialise meet_relaxed 2:arrive",
        "fence_init initialise meet_relaxed 2:arrive",
        "initialise 12:fence_init meet_relaxed 2:arrive",
        "initialise meet_relaxed fence_init 2:arrive",
        "write fence_init meet_relaxed read_first",
    ],
)
def test_a_fence_and_a_relaxed_cluster_barrier_release_an_initialisation_alone(faulty):
    """quack's softmax does so."""
    check_steps("initialise fence_init meet_relaxed 2:arrive", faulty, "race", blocks=2)


@pytest.mark.parametrize(
    ("correct", "faulty"),
    [
        ("2:await_kernel sync load", "sync 2:await_kernel load"),
        ("2:await_kernel arrive await_0 load", "arrive 2:await_kernel await_0 load"),
    ],
)
def test_a_barrier_passes_on_the_wait_for_the_previous_kernel(correct, faulty):
    """In FlashAttention 4's backward, only the producer waits."""
    check_steps(correct, faulty, "race with the previous kernel", programmatic=True)


def test_a_tensor_that_no_kernel_is_writing_may_be_read_before_the_wait():
    read = "ld.global.b32 %r0, [%word];"
    run_in_every_order(read, programmatic=True, is_settled=True)
    check(None, read, "race with the previous kernel", programmatic=True)


def test_an_mbarrier_takes_no_more_arrivals_than_it_expects():
    code = "mbarrier.init.shared.b64 [tile], 2; mbarrier.arrive.shared.b64 _, [tile], {};"
    check(code.format(2), code.format(3), "more threads arrive", threads=1)


def test_a_barrier_counts_warps():
    check(
        "@%first ret; bar.sync 1, 64;",
        "selp.b32 %r0, 1, 2, %first; bar.sync %r0, 64;",
        "lanes of a warp arrive at different barriers",
        threads=64,
    )
    check("bar.arrive 1, 32;", "bar.arrive 1, 0;", "a thread count")


@pytest.mark.parametrize(
    ("code", "limit", "message"),
    [
        ("mbarrier.init.shared.b64 [tile], {};", 2**20 - 1, "expects 1 to"),
        (
            "mbarrier.init.shared.b64 [tile], 1; mbarrier.expect_tx.shared.b64 [tile], 15;"
            "mbarrier.arrive.expect_tx.shared.b64 _, [tile], {};",
            2**20 - 16,
            "transaction count",
        ),
    ],
)
def test_the_limits_of_an_mbarrier(code, limit, message):
    check(code.format(limit), code.format(limit + 1), message, threads=1)
