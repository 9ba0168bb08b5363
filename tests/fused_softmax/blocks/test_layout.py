import itertools
import random

import pytest

from fused_softmax.blocks import FragmentLayout, Lanes, Scope
from tests.support import quick

pytestmark = quick


def test_the_diagrams():
    assert str(FragmentLayout.contiguous(8, 8)).splitlines()[:2] == [
        " 0  0  1  1  2  2  3  3",
        " 4  4  5  5  6  6  7  7",
    ]
    split = [line.split() for line in str(FragmentLayout.split_rows(8, 8)).splitlines()]
    assert split[0] == split[4] == [str(lane) for lane in range(8)]
    assert split[1] == split[5] == [str(lane) for lane in range(8, 16)]


def test_the_accumulator_is_the_one_in_the_ptx_manual():
    layout = FragmentLayout.tensor_core(64, 16, lanes=128)
    for lane, i in itertools.product(range(128), range(8)):
        row = 16 * (lane // 32) + lane % 32 // 4 + 4 * (i & 2)
        assert layout.position(lane, i) == (row, 8 * (i // 4) + 2 * (lane % 4) + (i & 1))


def test_coalesced_lanes_hold_neighbouring_vectors():
    layout = FragmentLayout.coalesced(1, 512, dtype="float16")
    assert [layout.owner(0, column)[0] for column in (0, 7, 8, 255, 256)] == [0, 0, 1, 31, 0]


def test_any_layout_that_is_accepted_gives_each_element_one_owner():
    kinds = [
        FragmentLayout.contiguous,
        FragmentLayout.split_rows,
        FragmentLayout.coalesced,
        FragmentLayout.tensor_core,
    ]
    accepted = set()
    for kind, rows, cols, lanes in itertools.product(
        kinds, (1, 2, 3, 4, 8, 32, 64), (3, 4, 8, 12, 48), (1, 3, 6, 32, 48, 64)
    ):
        try:
            layout = kind(rows, cols, lanes)
        except ValueError:
            continue
        accepted.add(kind)
        owners = list(itertools.product(range(lanes), range(layout.registers)))
        positions = [layout.position(*owner) for owner in owners]
        assert sorted(positions) == list(itertools.product(range(rows), range(cols)))
        assert [layout.owner(*position) for position in positions] == owners
        for row in range(rows):
            assert set(layout.row_lanes(row)) == {layout.owner(row, column)[0] for column in range(cols)}
    assert len(accepted) == len(kinds)


@pytest.mark.parametrize(
    ("kind", "rows", "cols", "reason"),
    [
        ("split_rows", 8, 12, "cols must be a multiple of 8"),
        ("split_rows", 4, 8, "cols must be a multiple of 16"),
        ("split_rows", 3, 32, "rows must be a multiple of 2"),
        ("contiguous", 4, 4, "cols must be a multiple of 8"),
        ("contiguous", 64, 8, "lanes must be a multiple of 64"),
        ("contiguous", 0, 8, "rows must be a positive integer"),
        ("tensor_core", 8, 16, "16, 32, ... rows each"),
    ],
)
def test_an_impossible_layout_is_refused_with_the_reason(kind, rows, cols, reason):
    with pytest.raises(ValueError, match=reason):
        getattr(FragmentLayout, kind)(rows, cols)


@pytest.mark.parametrize("layout", [FragmentLayout.split_rows(8, 16), FragmentLayout.tensor_core(32, 16)])
def test_the_tilelang_fragment_has_the_same_owners(layout):
    fragment = layout.to_tilelang()
    for position in itertools.product(range(layout.rows), range(layout.cols)):
        owner = (*fragment.map_forward_thread(list(position)), *fragment.map_forward_index(list(position)))
        assert tuple(map(int, owner)) == layout.owner(*position)


@pytest.mark.parametrize(
    ("rows", "lanes", "scope"),
    [
        (32, 32, Scope.THREAD),
        (4, 128, Scope.WARP),
        (16, 48, Scope.WARPGROUP),
        (2, 256, Scope.WARPGROUP),
        (2, 192, Scope.BLOCK),
    ],
)
def test_scope_follows_from_the_lanes_of_a_row(rows, lanes, scope):
    assert FragmentLayout.contiguous(rows, 384, lanes).scope == scope


def test_narrowing_lanes_is_filtering_them():
    rng = random.Random(0)
    for _ in range(500):
        lanes = Lanes(rng.randrange(40), rng.randrange(40), rng.randint(1, 6))
        start, stop, modulus = rng.randrange(60), rng.randrange(200), rng.randint(1, 8)
        narrowed = lanes.within(start, stop).congruent(1, modulus)
        expected = [thread for thread in lanes if start <= thread < stop and thread % modulus == 1]
        assert list(narrowed) == expected == [thread for thread in range(300) if narrowed.contains(thread)]


def test_member_mask():
    assert Lanes(3, offset=33, stride=2).member_mask == 0b101010
    with pytest.raises(ValueError, match="spans several warps"):
        _ = Lanes(3, offset=31).member_mask
