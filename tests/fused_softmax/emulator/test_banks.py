"""Bank conflicts, against counts worked out by hand."""

import pytest
import tilelang.language as T
import torch

from fused_softmax import emulate, launch
from fused_softmax.emulator.banks import bank_conflicts
from tests.fused_softmax.emulator.handwritten import run

CLEAR = "".join(f"st.shared.b32 [%mine+{row * 128}], 0;" for row in range(32)) + "bar.sync 0;"
FOUR = "{%r1, %r2, %r3, %r4}"


@pytest.mark.parametrize(
    ("access", "stride", "excess"),
    [
        ("ld.shared.b32 %r1, [%r0]", 0, 0),
        ("ld.shared.b32 %r1, [%r0]", 8, 1),
        ("ld.shared.b32 %r1, [%r0]", 128, 31),
        ("st.shared.b32 [%r0], 0", 124, 0),
        ("st.shared.b16 [%r0], 0", 2, 0),
        ("st.shared.b64 [%r0], 0", 8, 0),
        ("st.shared.b64 [%r0], 0", 16, 2),
        (f"ld.shared.v4.b32 {FOUR}, [%r0]", 16, 0),
        (f"ld.shared.v4.b32 {FOUR}, [%r0]", 64, 12),
        (f'.pragma "used_bytes_mask 4095"; ld.shared.v4.b32 {FOUR}, [%r0]', 64, 12),
        (f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [%r0], {FOUR}", 112, 0),
        (f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [%r0], {FOUR}", 128, 28),
        ("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r1}, [%r0]", 128, 7),
        ("setp.lt.u32 %p0, %thread, 3; @%p0 st.shared.b32 [%r0], 0", 128, 2),
        (
            "AGAIN: st.shared.b32 [%r0], 0; add.s32 %r0, %r0, 4;"
            "and.b32 %r1, %r0, 4; setp.ne.u32 %p0, %r1, 0; @%p0 bra AGAIN",
            8,
            2,
        ),
    ],
)
def test_excess_wavefronts(access, stride, excess):
    for order in ("forward", "random"):
        with bank_conflicts() as conflicts:
            run(f"{CLEAR} mad.lo.u32 %r0, %thread, {stride}, tile; {access};", order=order)
        assert list(conflicts.values()) == [excess]


def test_conflicts_are_summed_over_blocks_by_source_line():
    @T.prim_func
    def kernel(x: T.Tensor((32,), "float32")):
        with T.Kernel(3, threads=32):
            shared, thread = T.alloc_shared((128,), "float32"), T.get_thread_binding()
            shared[thread * 4] = x[thread]
            T.sync_threads()
            x[thread] = shared[thread // 4 * 4]

    with emulate("sm_80"), bank_conflicts() as conflicts:
        launch(kernel, torch.zeros(32))
    with emulate("sm_80"):
        launch(kernel, torch.zeros(32))
    assert [count for line, count in sorted(conflicts.items()) if "test_banks.py" in line] == [3 * 3, 0]
