"""The hand-scheduled kernels, selected as a tuning table would."""

import pytest
import torch

import fused_softmax
from attention import flash_attn_func, flash_attn_varlen_func, planning, reference
from attention.specs import HopperSpec, Variant
from attention.tuning import cases
from fused_softmax.runtime import launching, targets
from fused_softmax.runtime.tables import store_winner
from fused_softmax.runtime.targets import Gpu
from tests.attention.problems import boundaries, check_with_gradients, inputs
from tests.support import NAN, Backend, assert_accurate, exhaustive, usually

HOPPER, EMULATED = Gpu.named("sm_90a"), Backend("sm_90a")


@pytest.fixture
def select(tables, poisoned, monkeypatch):
    """Makes each case's `nth` hand-scheduled candidate its winner. Returns the list of those launched."""
    launched, load = [], launching.load
    monkeypatch.setattr(launching, "load", lambda target, spec: launched.append(spec) or load(target, spec))

    def select(dtype=torch.bfloat16, nth=0):
        for case in cases(dtype):
            names = [name for name, spec in case.candidates(HOPPER).items() if isinstance(spec, HopperSpec)]
            if names[nth:]:
                store_winner("emulated sm_90a", case.name, (names[nth], 0))
        return launched

    return select


def hand_scheduled(launched):
    return {type(spec).__name__ for spec in launched if isinstance(spec, HopperSpec)}


@pytest.mark.parametrize("schedule", ["forward", "reverse", "random"])
@pytest.mark.parametrize("dim", [64, 128])
@usually("128")
def test_every_pipeline_wraps_twice_under_every_schedule(select, dim, schedule):
    launched = select()
    with fused_softmax.emulate("sm_90a", schedule=schedule):
        check_with_gradients(*inputs(EMULATED, 650, 700, dim, kv_heads=1))
        check_with_gradients(*inputs(EMULATED, 700, 330, dim, heads=1, kv_heads=1), causal=True)
    assert hand_scheduled(launched) == {"HopperForward", "HopperBackward"}


@pytest.mark.parametrize(("dim", "nth"), [(64, 1), (128, 1), (256, 0), (256, 1)])
@exhaustive
def test_the_other_forward_tiles(select, dim, nth):
    launched = select(nth=nth)
    q, k, v = inputs(EMULATED, 200, 900, dim, heads=1, kv_heads=1)
    with EMULATED.active():
        out = flash_attn_func(q, k, v, causal=True)
    assert_accurate(
        out, *(reference.attention(q, k, v, causal=True, dtype=to)[0] for to in (torch.float64, q.dtype))
    )
    assert hand_scheduled(launched) == {"HopperForward"}


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (5, 129), (129, 5), (256, 256)])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window_size": (40, 7)}], ids=str)
def test_edges(select, queries, keys, options):
    select()
    with EMULATED.active():
        check_with_gradients(*inputs(EMULATED, queries, keys, 128, batch=2), **options)


@pytest.mark.parametrize("schedule", ["forward", "reverse", "random"])
def test_a_block_that_takes_many_tiles_of_keys(select, monkeypatch, schedule):
    select()
    monkeypatch.setattr(planning, "_MOST_COPIES", 1)
    with fused_softmax.emulate("sm_90a", schedule=schedule):
        check_with_gradients(
            *inputs(EMULATED, 100, 600, 128, kv_heads=1), window_size=(200, 0), deterministic=True
        )


@pytest.mark.parametrize("schedule", ["forward", "reverse", "random"])
def test_packed_sequences(select, schedule):
    launched = select(torch.float16)
    q, k, v = inputs(EMULATED, 330, 650, 128, heads=1, kv_heads=1, batch=4, dtype=torch.float16)
    with fused_softmax.emulate("sm_90a", schedule=schedule):
        check_with_gradients(q, k, v, lengths=[(330, 650), (0, 9), (7, 0), (70, 3)], causal=True)
    assert hand_scheduled(launched) == {"HopperForward", "HopperBackward"}


def test_a_nan_stays_in_its_own_sequence(select):
    select(torch.float16)
    clean, edges = torch.randn(4, 150, 1, 128, dtype=torch.float16), boundaries([50, 30, 70], "cpu")
    dirty = clean.index_fill(1, torch.arange(50, 80), NAN)

    def results(dout, *qkv):
        leaves = [x.requires_grad_() for x in qkv]
        out = flash_attn_varlen_func(*leaves, edges, edges, 70, 70)
        return torch.stack([out, *torch.autograd.grad(out, leaves, dout)])[:, [*range(50), *range(80, 150)]]

    with EMULATED.active():
        assert torch.equal(results(*dirty), results(*clean))


def test_only_a_table_selects_them_and_only_for_what_was_tried(select):
    def chosen(variant):
        with EMULATED.active():
            return planning.forward(variant, (128, 128), targets.target_of(torch.device("cpu")))

    assert not isinstance(chosen(Variant("bfloat16")), HopperSpec)
    select()
    assert isinstance(chosen(Variant("bfloat16")), HopperSpec)
    assert not isinstance(chosen(Variant("float16")), HopperSpec)
    assert not isinstance(chosen(Variant("bfloat16", softcap=True)), HopperSpec)


@pytest.mark.parametrize("packed", [False, True])
@usually("sm_80-False|sm_90a-False")
def test_heads_in_unequal_sections(gpu, monkeypatch, packed):
    monkeypatch.setattr(planning, "heads_abreast", lambda heads, _: 2)
    lengths = [(200, 200)] if packed else None
    check_with_gradients(*inputs(gpu, 200, 200, heads=3, kv_heads=3), lengths=lengths, causal=True)


def test_sections_are_equal_and_fit_the_l2():
    assert planning.heads_abreast(32, 2**22) == 8
    assert planning.heads_abreast(9, 2**22) == 5
    assert (planning.heads_abreast(3, 1), planning.heads_abreast(3, 2**30)) == (3, 1)
