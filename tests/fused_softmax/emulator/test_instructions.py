"""Single instructions, against the PTX manual's definitions."""

import pytest
import torch

from fused_softmax import EmulationError
from tests.fused_softmax.emulator.handwritten import run, run_in_every_order
from tests.support import quick

pytestmark = quick


def results(code, x=None):
    """Runs the code, and returns each lane's %r0 as unsigned."""
    return [word % 2**32 for word in run_in_every_order(f"{code}; st.global.b32 [%word], %r0;", x).tolist()]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("lop3.b32 %r0, 0xf0f0, 0xcccc, 0xaaaa, 0x1b", 0xFFFF1B1B),
        ("cvt.rna.tf32.f32 %r0, 0fBF801000", 0xBF802000),
        ("cvt.rna.tf32.f32 %r0, 0f3F800FFF", 0x3F800000),
        ("bmsk.wrap.b32 %r0, 33, 34", 0b110),
        ("bmsk.wrap.b32 %r0, 4, 32", 0),
        ("bmsk.clamp.b32 %r0, 4, 300", 0xFFFFFFF0),
        ("bmsk.clamp.b32 %r0, 28, 8", 0xF0000000),
        ("bmsk.clamp.b32 %r0, 32, 8", 0),
        ("bfind.u32 %r0, 0x50", 6),
        ("bfind.u32 %r0, -1", 31),
        ("bfind.s32 %r0, -1", 0xFFFFFFFF),
        ("bfind.s32 %r0, -9", 3),
        ("bfind.shiftamt.u64 %r0, 1", 63),
        ("bfind.shiftamt.u32 %r0, 0", 0xFFFFFFFF),
        ("shl.b32 %r0, 1, 32", 0),
        ("shl.b32 %r0, 1, 65", 0),
        ("shl.b32 %r0, 1, -1", 0),
        ("shr.u32 %r0, -1, 32", 0),
        ("shr.b32 %r0, -1, -1", 0),
        ("shr.s32 %r0, -8, 200", 0xFFFFFFFF),
        ("redux.sync.add.s32 %r0, %thread, -1", 496),
        ("sub.s32 %r1, %thread, 5; redux.sync.min.s32 %r0, %r1, -1", 2**32 - 5),
        ("sub.s32 %r1, %thread, 5; redux.sync.min.u32 %r0, %r1, -1", 0),
        ("sub.s32 %r1, %thread, 5; redux.sync.max.s32 %r0, %r1, -1", 26),
        ("shl.b32 %r1, 1, %thread; redux.sync.or.b32 %r0, %r1, -1", 0xFFFFFFFF),
        ("vote.sync.uni.pred %p0, %first, -1; selp.b32 %r0, 1, 0, %p0", 0),
        ("setp.gt.u32 %p1, %thread, 99; vote.sync.uni.pred %p0, %p1, -1; selp.b32 %r0, 1, 0, %p0", 1),
        ("vote.sync.ballot.b32 %r0, !%first, -1", 0xFFFFFFFE),
    ],
)
def test_an_integer_instruction(code, expected):
    assert results(code) == [expected] * 32


@pytest.mark.parametrize(
    ("pair", "halves"), [(0x7E38, 0x5F003C00), (0x8101, 0x98001800), (0x80C0, 0x8000C000)]
)
def test_two_e4m3_values_become_float16(pair, halves):
    """448 and 1; the smallest denormals, of 2^-9; -0 and -2."""
    code = f"{{ .reg .b16 both; mov.b16 both, {pair}; cvt.rn.f16x2.e4m3x2 %r0, both; }} mov.b32 %r0, %r0"
    assert results(code) == [halves] * 32


@pytest.mark.parametrize(
    ("comparison", "lanes"),
    [
        ("lt.and.u32 %p0, %thread, 3, %first", {0}),
        ("lt.and.u32 %p0, %thread, 3, !%first", {1, 2}),
        ("gt.or.s32 %p0, %thread, 30, %first", {0, 31}),
        ("lt.xor.u32 %p0, %thread, 2, %first", {1}),
        ("lt.or.u32 %p1|%p0, %thread, 31, %first", {0, 31}),
        ("ltu.and.ftz.f32 %p0, 0f7FC00000, 0f00000000, %first", {0}),
    ],
)
def test_a_comparison_with_a_boolean_operator(comparison, lanes):
    assert results(f"setp.{comparison}; selp.b32 %r0, 1, 0, %p0") == [lane in lanes for lane in range(32)]


def test_atomic_increment_and_decrement_wrap():
    assert run("atom.global.inc.u32 %r0, [%x], 9; atom.global.dec.u32 %r0, [%x+4], 9;")[:2].tolist() == [2, 8]


def test_tanh_is_as_wrong_as_the_manual_allows():
    code = "ld.global.f32 %r0, [%word]; tanh.approx.f32 %r0, %r0; st.global.f32 [%word], %r0;"
    x = torch.linspace(-3, 3, 32)
    error = (run(code, x) / x.double().tanh() - 1) * 2**11
    assert torch.allclose(error.abs(), torch.ones_like(error), atol=1e-3)
    assert error.min() < 0 < error.max()
    extremes = torch.tensor([0, 1e-40, 50, -torch.inf])
    assert torch.equal(run(code, extremes, threads=4), extremes.tanh())


def test_hints_change_nothing():
    code = """
        createpolicy.fractional.L2::evict_last.L2::evict_unchanged.b64 %rd0, 0.5;
        prefetch.global.L2 [%word+4096];
        cp.async.bulk.prefetch.L2.global.L2::cache_hint [%x], 128, %rd0;
        fence.proxy.async.global;
        cp.async.ca.shared.global.L2::cache_hint [%mine], [%word], 4, %rd0;
        cp.async.wait_all;
        ld.shared.b32 %r1, [%mine];
        ld.global.L2::cache_hint.b32 %r2, [%word], %rd0;
        add.s32 %r0, %r1, %r2
    """
    assert results(code, torch.arange(32, dtype=torch.int32)) == list(range(0, 64, 2))


def test_a_bulk_reduction_adds():
    code = """
        st.shared.f32 [%mine], 0f3F000000;
        fence.proxy.async;
        bar.sync 0;
        @%first cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%x], [tile], 64;
        cp.async.bulk.commit_group;
        cp.async.bulk.wait_group 0;
    """
    x = torch.arange(32.0)
    assert torch.equal(run_in_every_order(code, x), x + 0.5 * (x < 16))


def test_a_copy_holds_an_mbarriers_phase_without_counting_as_an_arrival():
    code = """
        @%first mbarrier.init.shared.b64 [tile+512], 32;
        bar.sync 0;
        cp.async.ca.shared.global [%mine], [%word], 4;
        cp.async.mbarrier.arrive.shared.b64 [tile+512];
        {}
        mbarrier.try_wait.parity.shared.b64 %p0, [tile+512], 0;
        ld.shared.b32 %r0, [tile+124]
    """
    x = torch.arange(32, dtype=torch.int32)
    assert results(code.format("mbarrier.arrive.shared.b64 _, [tile+512];"), x) == [31] * 32
    with pytest.raises(EmulationError, match="deadlock"):
        results(code.format(""), x)


def test_a_function_has_its_own_registers_and_may_return_early():
    call = """{{
        .param .b32 given; .param .b32 got;
        st.param.b32 [given+0], {};
        call.uni (got), odd_doubled, (given);
        ld.param.b32 {}, [got+0];
    }}"""
    code = "add.u32 %r0, %thread, 1;" + call.format("%thread", "%r1") + call.format("%r0", "%r2")
    expected = [sum(n * (1 + n % 2) for n in (lane, lane + 1)) for lane in range(32)]
    assert results(code + "add.u32 %r0, %r1, %r2") == expected
    with pytest.raises(EmulationError, match=r"unsupported.*call"):
        results("call.uni endless, ()")
