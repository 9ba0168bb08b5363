"""Runs a few lines of PTX as one cluster, with nothing to compile."""

import struct

import pytest
import torch

from fused_softmax import EmulationError
from fused_softmax.emulator.machine import ORDERS, Executable, Schedule
from fused_softmax.emulator.ptx import PtxKernel
from fused_softmax.runtime.launching.cuda.host import Geometry

_KERNEL = """
.extern .shared .align 1024 .b8 tile[];
.entry handwritten(.param .u64 address) {directives} {{
    .reg .pred %p<9>, %first;
    .reg .b32 %r<99>, %thread, %warp, %group, %mine;
    .reg .b64 %rd<9>, %x, %word;
    ld.param.u64 %x, [address];
    mov.u32 %thread, %tid.x;
    shr.u32 %warp, %thread, 5;
    shr.u32 %group, %thread, 7;
    setp.eq.u32 %first, %thread, 0;
    mad.wide.u32 %word, %thread, 4, %x;
    mad.lo.u32 %mine, %thread, 4, tile;
    {body}
    ret;
}}
.func (.param .b32 result) odd_doubled(.param .b32 number) {{
    .reg .pred %p<1>;
    .reg .b32 %r<2>;
    ld.param.b32 %r0, [number];
    st.param.b32 [result+0], %r0;
    {{ and.b32 %r1, %r0, 1;
}}
    setp.eq.u32 %p0, %r1, 0;
    @%p0 ret;
    add.u32 %r0, %r0, %r0;
    st.param.b32 [result], %r0;
    ret;
}}
.func endless() {{ call.uni endless, (); }}
"""


def run(
    body, x=None, threads=32, order="forward", directives="", blocks=1, programmatic=False, is_settled=False
):
    """Runs `body` and returns `x`, which is at %x. A thread's word of it is at %word, of `tile` at %mine."""
    x = torch.zeros(threads, dtype=torch.int32) if x is None else x.clone()
    kernel = PtxKernel(_KERNEL.format(body=body, directives=directives), "handwritten")
    region = range(x.data_ptr(), x.data_ptr() + x.nbytes)
    geometry = Geometry((blocks, 1, 1), (threads, 1, 1), 8192, (blocks, 1, 1), programmatic)
    settled = [region] if is_settled else []
    Executable(kernel).run(geometry, struct.pack("Q", region.start), [region], Schedule(order), settled)
    return x


def run_in_every_order(body, x=None, **options):
    first, *others = (run(body, x, order=order, **options) for order in ORDERS)
    assert all(torch.equal(first, other) for other in others)
    return first


def check(correct, faulty, message, x=None, **options):
    """The first program, if there is one, runs in every order, and the second is reported in every order."""
    if correct:
        run_in_every_order(correct, x, **options)
    for order in ORDERS:
        with pytest.raises(EmulationError, match=message):
            run(faulty, x, order=order, **options)
