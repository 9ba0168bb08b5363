"""Finds a rank or a quantile of a row that is too long to sort, exactly, in a few passes over it.

A *bracket* `(low, high]` holds the answer. A *round* is one pass, which weighs what lies above each of seven
evenly spaced pivots, and then keeps the eighth of the bracket in which that weight reaches its target:

    low     p1     p2     p3     p4     p5     p6     p7    high
     (......|......|......|......|..x...|......|......|......]
                                 (..x...]                      the next round's bracket

A round also finds the least and the greatest value in the bracket, and the next spreads its pivots between
those. So the search ends on a value of the row, once the bracket holds no other. The rounds number about
log8(range / gap) + 1, where the gap is from the answer to its neighbours: 3 to 9 for 128k logits. A few far
outliers, such as masked logits, cost two more. Nothing is written, and no sum depends on timing.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import tilelang.language as T
from tvm import tirx

from fused_softmax.blocks.reducers import Element, Foldable, Reducer, Sum, Value
from fused_softmax.blocks.scalars import all_of
from fused_softmax.blocks.states import State, States, choose
from fused_softmax.runtime.language.tracing import Expr, assign, settled, variable, when

# Into which a round cuts the bracket. Each costs a comparison and an addition per element, and a register.
_SEGMENTS = 8
_TARGET_DTYPE = "float64"  # a share is refined in every round, which uses up more digits than float32 has


class Range(Reducer):
    """Bounds for `Candidates`: the least value that is not -inf, and the greatest. A NaN counts as +inf."""

    @property
    def identity(self) -> State:
        return self.constant(math.inf), self.constant(-math.inf)

    def combine(self, a: State, b: State) -> State:
        return T.min(a[0], b[0]), T.max(a[1], b[1])

    def summarise(self, tile: Foldable, value: Value) -> States:
        infinity = self.constant(math.inf)

        def term(element: Element) -> State:
            x = T.bind(value(element))
            return T.Select(x > self.constant(-math.inf), x, infinity), T.Select(T.isnan(x), infinity, x)

        return tile.fold(self, term)


class _RangeAndSums(Reducer):
    """What a round finds: the `Range` in the bracket, and its weight above `low` and above each pivot."""

    def __init__(self, dtype: str) -> None:
        super().__init__(dtype)
        self.range = Range(dtype)
        self.sums = Sum(dtype, _SEGMENTS)

    @property
    def identity(self) -> State:
        return *self.range.identity, *self.sums.identity

    def combine(self, a: State, b: State) -> State:
        return *self.range.combine(a[:2], b[:2]), *self.sums.combine(a[2:], b[2:])


@dataclass(frozen=True)
class Candidates:
    """The values among which a `Selection` looks. `-inf` and NaN are never among them."""

    value: Value  # it must read the same in every round, and never +inf
    # Finite bounds on them, in their dtype. If the two are equal, no round runs, and that is the result.
    least: Expr
    greatest: Expr
    # Leaves elements out. A `value` that selected -inf for them would keep g++ from vectorising the round.
    keeps: Value | None = None


class Selection(ABC):
    """The search of one row for the greatest value at which the weight from the top down reaches a target.

    Every thread of the row runs every round, and gets the same `result`:

        with search.rounds():
            for tile in ...:
                search.update(tile)
            ...  # combine `search.partial` over the row's threads, with `search.reducer`

    `wanted` is what `_target` takes in the first round.
    """

    def __init__(self, candidates: Candidates, wanted: Expr) -> None:
        self.reducer = _RangeAndSums(candidates.greatest.dtype)
        self.partial = States.like(self.reducer.identity, 1)
        self._candidates = candidates
        self._low = variable(self.reducer.constant(-math.inf))
        self._least = variable(candidates.least)
        self._high = variable(candidates.greatest)
        self._wanted = variable(T.cast(wanted, _TARGET_DTYPE))

    @property
    def result(self) -> Expr:
        """After the rounds, the value that was looked for."""
        return self._high

    @property
    def bounds(self) -> tuple[Expr, Expr]:
        """The least and the greatest value that this round needs to see. It may skip tiles that have none."""
        return self._least, self._high

    @contextmanager
    def rounds(self) -> Iterator[None]:
        """The loop over the rounds. Its body gives every tile to `update`, and then merges `partial`."""
        with T.While(self._least < self._high):
            self._pivots = self._spread_pivots()
            self.partial[0] = self.reducer.identity
            yield
            self._narrow()

    def update(self, tile: Foldable) -> None:
        """Adds a tile to this round's `partial`."""
        reducer = self.reducer
        nothing = reducer.constant(0)

        def range_term(element: Element) -> State:
            value = T.bind(self._candidates.value(element))
            return choose(self._is_inside(element, value), (value, value), reducer.range.identity)

        def sum_terms(element: Element) -> State:
            value = T.bind(self._candidates.value(element))
            weight = T.bind(self._weight(element))
            inside = T.bind(T.Select(self._is_inside(element, value), weight, nothing))
            return inside, *(T.Select(value > pivot, inside, nothing) for pivot in self._pivots)

        least, greatest = tile.fold(reducer.range, range_term)[0]
        with when(least <= greatest):  # after the first rounds, most tiles have nothing in the bracket
            sums = tile.fold(reducer.sums, sum_terms)[0]
            self.partial[0] = reducer.combine(self.partial[0], (least, greatest, *sums))

    @abstractmethod
    def _weight(self, element: Element) -> Expr: ...

    @abstractmethod
    def _target(self, wanted: Expr, total: Expr) -> Expr:
        """Returns the weight to reach in a bracket that holds `total`, which it does not exceed."""

    @abstractmethod
    def _wanted_of(self, rest: Expr, total: Expr) -> Expr:
        """The inverse of `_target`, for the next bracket: it holds `total`, and `rest` is still to reach."""

    def _is_inside(self, element: Element, value: Expr) -> Expr:
        in_bracket = T.bitwise_and(value > self._low, value <= self._high)
        keeps = self._candidates.keeps
        return in_bracket if keeps is None else T.bitwise_and(in_bracket, keeps(element))

    def _spread_pivots(self) -> list[Expr]:
        """The first is below `high` even if the step rounds to 0, so a round always rules a value out."""
        half_width = settled(self._high * 0.5) - settled(self._least * 0.5)  # the whole could overflow
        step = settled(half_width * (2 / _SEGMENTS))
        pivots = [self._least]
        for _ in range(_SEGMENTS - 1):
            pivots.append(settled(T.min(pivots[-1] + step, self._high)))
        return pivots[1:]

    def _narrow(self) -> None:
        least, greatest, *sums = self.partial[0]
        weights = [settled(T.cast(each, _TARGET_DTYPE)) for each in sums]  # above each edge
        weights.append(tirx.const(0, _TARGET_DTYPE))
        edges = [self._low, *self._pivots, self._high]
        target = settled(self._target(self._wanted, weights[0]))

        def segment(index: int) -> State:
            return edges[index], edges[index + 1], weights[index], weights[index + 1]

        # The top segment that reaches the target. With some weight, so that a target of 0 finds no empty one.
        chosen = segment(0)
        for index in range(1, _SEGMENTS):
            reaches = all_of(weights[index] >= target, weights[index] > 0)
            chosen = tuple(map(settled, choose(reaches, segment(index), chosen)))
        low, high, above_low, above_high = chosen
        assign(self._wanted, self._wanted_of(target - above_high, above_low - above_high))
        assign(self._low, low)
        assign(self._least, T.max(low, least))
        assign(self._high, T.min(high, greatest))


class KthLargest(Selection):
    """Finds the `k`-th largest value of a row, or the least if there are fewer. Equal values count apart.

    Counts are floats, so a float32 row may have up to 2^24 values.
    """

    def __init__(self, candidates: Candidates, k: Expr) -> None:
        super().__init__(candidates, k)

    def _weight(self, element: Element) -> Expr:
        return self.reducer.constant(1)

    def _target(self, wanted: Expr, total: Expr) -> Expr:
        return T.min(wanted, total)

    def _wanted_of(self, rest: Expr, total: Expr) -> Expr:
        return rest


class TopQuantile(Selection):
    """Finds the greatest value that, with all above it, has a `share` of a row's weight, from 0 to 1.

    Some element with that value has a positive `weight`, whatever the rounding. Each round takes the share
    of its own bracket's weight, so a small bracket does not inherit the rounding of the whole row's sum.
    """

    def __init__(self, candidates: Candidates, share: Expr, weight: Value) -> None:
        super().__init__(candidates, share)
        self._weigh = weight

    def _weight(self, element: Element) -> Expr:
        return self._weigh(element)

    def _target(self, wanted: Expr, total: Expr) -> Expr:
        return wanted * total

    def _wanted_of(self, rest: Expr, total: Expr) -> Expr:
        return rest / total
