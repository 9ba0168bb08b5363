"""The rules of wgmma's registers and of setmaxnreg. Each faulty program is beside a correct one."""

import re
import subprocess

import pytest
from cuda.pathfinder import find_nvidia_binary_utility

from fused_softmax.emulator.ptx import PtxKernel
from fused_softmax.emulator.registers import registers_at_launch
from tests.fused_softmax.emulator.handwritten import check
from tests.support import quick

pytestmark = quick

_MMA = (
    "wgmma.mma_async.sync.aligned.m64n{}k16.f32.bf16.bf16 {{{}}}, {{%r8, %r9, %r10, %r11}}, 64, 1, 1, 1, 0;"
)
STEPS = {
    "fence": "wgmma.fence.sync.aligned;",
    "product": _MMA.format(8, "%r0, %r1, %r2, %r3"),
    "wider": _MMA.format(16, "%r0, %r1, %r2, %r3, %r4, %r5, %r6, %r7"),
    "other": _MMA.format(8, "%r4, %r5, %r6, %r7"),
    "wait": "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;",
    "clear": "mov.b32 %r1, 0;",
    "scale": "add.f32 %r1, %r1, %r1;",
    "read": "st.global.b32 [%word], %r1;",
    "compute": "add.s32 %r20, %thread, 1;",
    "rename": "mov.b32 %r1, %r20;",
    "write_a": "add.s32 %r9, %thread, 1;",
    "move_to_a": "mov.b32 %r9, %r20;",
    "pin_a": "mov.b32 %r21, %r9; mov.b32 %r9, %r21;",
}


@pytest.mark.parametrize(
    ("correct", "faulty", "message"),
    [
        ("fence product", "product", "before the warp's first wgmma"),
        ("clear fence product", "fence clear product", "no wgmma.fence .* an accumulator"),
        ("fence product wait scale fence product", "fence product wait scale product", "an accumulator"),
        ("fence product wait read fence product", "fence product wait fence read product", "an accumulator"),
        ("write_a fence product", "fence write_a product", "no wgmma.fence .* as A"),
        ("compute fence rename product", "fence compute rename product", "no wgmma.fence"),
        ("fence product product other fence wider", "fence product wider", "no wgmma.fence"),
        ("fence product wait write_a", "fence product write_a", "takes it as A is in flight"),
        ("compute fence product pin_a", "compute fence product move_to_a", "takes it as A is in flight"),
        ("fence product wait clear", "fence product clear", "accumulator is written before its wait"),
        ("fence other read", "fence product read", "read before its wait: a wgmma accumulator"),
    ],
)
def test_the_registers_of_a_wgmma(correct, faulty, message):
    def program(steps):
        start = "st.shared.b32 [%mine], 0; fence.proxy.async; bar.sync 0;"
        return " ".join([start, *(STEPS[step] for step in steps.split()), STEPS["wait"]])

    check(program(correct), program(faulty), message, threads=128)


def roles(producer, consumer):
    """The PTX for three warpgroups, where a step such as "dec 24" is a setmaxnreg."""
    code = f"setp.eq.u32 %p0, %group, 0; @%p0 bra PRODUCER; {consumer}; ret; PRODUCER: {producer};"
    return re.sub(r"(inc|dec) ", r"setmaxnreg.\1.sync.aligned.u32 ", code)


@pytest.mark.parametrize(
    ("producer", "consumer", "message"),
    [
        ("dec 32", "inc 240", "deadlock.*registers that setmaxnreg.inc asks for"),
        ("dec 16", "inc 240", "a multiple of 8 from 24"),
        ("dec 24", "inc 236", "a multiple of 8 from 24"),
        ("dec 176", "inc 240", "dec raises the count, from 168 to 176"),
        ("inc 24", "inc 240", "inc lowers the count, from 168 to 24"),
        ("setp.ne.u32 %p1, %warp, 3; @%p1 dec 24", "inc 176", "do not execute the same setmaxnreg"),
        ("dec 40; dec 24", "inc 240", "twice, with no barrier between"),
    ],
)
def test_a_hand_over_of_registers(producer, consumer, message):
    correct = roles("dec 40; bar.sync 1, 128; dec 24", "inc 240")
    check(correct, roles(producer, consumer), message, threads=384, directives=".maxntid 384 .minnctapersm 1")


def test_setmaxnreg_needs_a_count_at_launch():
    check(None, roles("dec 24", "inc 240"), "ptxas ignores", threads=384, directives=".maxntid 384")


def test_setmaxnreg_needs_whole_warpgroups():
    check(None, roles("inc 200", "dec 24"), "whole warpgroup", threads=288, directives=".maxnreg 168")


@pytest.mark.parametrize("most", [104, 240])
@pytest.mark.parametrize(
    "directives",
    [
        *(f".maxntid {threads}, 1, 1 .minnctapersm 1" for threads in (256, 288, 384, 512, 640)),
        ".maxntid 160 .minnctapersm 2",
        ".reqntid 128, 2 .minnctapersm 2",
        ".maxntid 384 .minnctapersm 1 .maxnreg 200",
        ".maxnreg 96",
        ".maxntid 384",
    ],
)
def test_the_count_at_launch_is_the_one_that_ptxas_gives(tmp_path, directives, most):
    ptx = f"""
        .version 8.0
        .target sm_90a
        .address_size 64
        .entry roles(.param .u64 address) {directives} {{
            .reg .pred %p0;
            .reg .b32 %group;
            .reg .b64 %x;
            ld.param.u64 %x, [address];
            ld.global.u32 %group, [%x];
            {roles("dec 24", f"inc {most}; st.global.u32 [%x], 1")}
        }}
    """
    (tmp_path / "roles.ptx").write_text(ptx)
    command = [find_nvidia_binary_utility("ptxas"), "-v", "-arch=sm_90a", "roles.ptx"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    expected = 0 if "ignored" in log else int(re.search(r"Used (\d+) registers", log)[1])
    assert registers_at_launch(PtxKernel(ptx, "roles")) == expected
