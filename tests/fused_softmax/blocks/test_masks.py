import itertools
import random

from fused_softmax.blocks import Band, Bounds, Predicate, Span
from tests.support import quick

pytestmark = quick


def random_band(rng):
    sides = rng.choice([None, 0, 1, 7]), rng.choice([None, 0, 2, 9])
    return Band(*sides, rng.randint(-12, 12), rng.choice([None, None, 1, 4, 11]), rng.randint(-3, 3))


def test_causal_aligned_bottom_right():
    band = Band(right=0, offset=5 - 2)
    assert [[band.keeps(row, column) for column in range(5)] for row in range(2)] == [
        [True] * 4 + [False],
        [True] * 5,
    ]


def test_window_bounds_are_inclusive():
    assert [column for column in range(10) if Band(left=2, right=1).keeps(5, column)] == [3, 4, 5, 6]


def test_exactly_the_empty_tiles_are_skipped_and_exactly_the_boundary_tiles_are_masked():
    rng = random.Random(0)
    for _ in range(2000):
        cols, size, top = rng.randint(0, 30), rng.randint(1, 8), rng.randrange(20)
        mask, rows = Bounds(cols=cols) & random_band(rng), Span(top, top + rng.randint(1, 8))
        visited = mask.narrow(rows, Span(0, cols)).tiles(size)
        for tile in range(40):
            columns = Span(tile * size, (tile + 1) * size)
            elements = itertools.product(range(rows.start, rows.stop), range(columns.start, columns.stop))
            kept = [mask.keeps(*element) for element in elements]
            assert (visited.start <= tile < visited.stop) == any(kept)
            assert mask.keeps_all(rows, columns) == all(kept)


def test_a_transposed_band_has_the_same_elements():
    rng = random.Random(0)
    for _ in range(1000):
        band, row, column = random_band(rng), rng.randrange(20), rng.randrange(20)
        assert band.transposed().keeps(column, row) == band.keeps(row, column)


def test_a_predicate_combines_with_a_band_and_is_never_skipped():
    mask = Band(right=0) & Predicate(lambda row, column: column % 2 == 0)
    assert [column for column in range(9) if mask.keeps(5, column)] == [0, 2, 4]
    assert not mask.keeps_all(Span(8, 9), Span(0, 1))
