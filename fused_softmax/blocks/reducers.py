"""How values combine, written once for every scope and back end.

TileLang rewrites `not a > b` as `a <= b`, so no condition here negates a comparison that a NaN can reach.
"""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import tilelang.language as T
from tvm import tirx

from fused_softmax.blocks.states import State, States, choose
from fused_softmax.runtime.language.tracing import Expr, settled


def _no_operand(name: str) -> Expr:
    raise KeyError(f"this tile has no operand {name}")


@dataclass(frozen=True)
class Element:
    """One element of a tile. `element[name]` is the value there of the kernel's operand `name`."""

    slot: Expr  # which of the thread's rows it is in
    row: Expr  # within the tile, like `column`
    column: Expr
    index: Expr  # where the tile stores it
    read: Callable[[str], Expr] = _no_operand
    in_bounds: Expr = True

    def __getitem__(self, operand: str) -> Expr:
        return self.read(operand)


Value = Callable[[Element], Expr]
# Reduces `term(partial, slot)` over the parts of each row, where `partial` is the state of one part.
FoldParts = Callable[["Reducer", Callable[[State, Expr], State]], States]


class Elements(Protocol):
    """The elements of some rows, which can be reduced."""

    def fold(self, reducer: "Reducer", term: Callable[[Element], State]) -> States: ...


class Foldable(Elements, Protocol):
    """A tile on chip, so that a second pass over it is cheap."""

    start: Expr  # its first column

    def map(self, function: Callable[[Expr], State]) -> States: ...


class Reducer(ABC):
    """A reduction, whose `combine` is commutative and, up to rounding, associative."""

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype

    def constant(self, value: float) -> Expr:
        return tirx.const(value, self.dtype)

    @property
    @abstractmethod
    def identity(self) -> State: ...

    @abstractmethod
    def combine(self, a: State, b: State) -> State: ...

    def finish(self, state: State, count: Expr) -> Expr:
        """Returns the result for a whole row of `count` elements, from its state."""
        return state[0]

    def summarise(self, tile: Foldable, value: Value) -> States:
        """Returns the state of a whole tile. Where `combine` is costly, two cheap passes replace it."""
        return tile.fold(self, lambda element: (value(element),))


class Sum(Reducer):
    """One sum, or several side by side."""

    def __init__(self, dtype: str, terms: int = 1) -> None:
        super().__init__(dtype)
        self.terms = terms

    @property
    def identity(self) -> State:
        return (self.constant(0),) * self.terms

    def combine(self, a: State, b: State) -> State:
        return tuple(map(operator.add, a, b))


class Mean(Sum):
    def finish(self, state: State, count: Expr) -> Expr:
        return state[0] / count


class Norm2(Sum):
    def summarise(self, tile: Foldable, value: Value) -> States:
        return super().summarise(tile, lambda element: value(element) * value(element))

    def finish(self, state: State, count: Expr) -> Expr:
        return T.sqrt(state[0])


class Product(Reducer):
    @property
    def identity(self) -> State:
        return (self.constant(1),)

    def combine(self, a: State, b: State) -> State:
        return (a[0] * b[0],)


class Extreme(Reducer):
    """The max, or with `sign` -1 the min. With `heeds_nan` a NaN wins, and otherwise it is passed over."""

    def __init__(self, dtype: str, sign: int = 1, heeds_nan: bool = True) -> None:
        super().__init__(dtype)
        self.sign = sign
        self.heeds_nan = heeds_nan

    @property
    def identity(self) -> State:
        return (self.constant(-self.sign * math.inf),)

    def combine(self, a: State, b: State) -> State:
        further = choose(b[0] > a[0] if self.sign > 0 else b[0] < a[0], b, a)
        if not self.heeds_nan:
            return further
        # In this form, g++ makes it one masked instruction.
        return choose(T.isnan(b[0]), (self.constant(math.nan),), (T.bind(*further),))


class Position(Reducer):
    """The extreme value with its coordinate. Among equals, and among NaNs, the first wins.

    Coordinates are floats, wide enough to be exact: TileLang takes minutes to reason about chosen integers.
    """

    def __init__(self, dtype: str, sign: int) -> None:
        super().__init__(dtype)
        self.extreme = Extreme(dtype, sign)

    @property
    def identity(self) -> State:
        return (*self.extreme.identity, tirx.const(math.inf, "float64"))

    def combine(self, a: State, b: State) -> State:
        (best,) = map(settled, self.extreme.combine(a[:1], b[:1]))
        first, second = (
            settled(T.Select(_is_best(value, best), at, self.identity[1])) for value, at in (a, b)
        )
        return best, T.Select(first < second, first, second)

    def summarise(self, tile: Foldable, value: Value) -> States:
        best, columns = self.locate(tile, value)
        start = T.cast(tile.start, "float64")
        return tile.map(lambda slot: (*best[slot], start + T.cast(*columns[slot], "float64")))

    def locate(self, tile: Elements, value: Value) -> tuple[States, States]:
        """Returns each row's extreme, and its column in the tile, which is infinite for a row of nothing."""
        best = tile.fold(self.extreme, lambda element: (value(element),))
        earliest = Extreme(self.dtype, -1, heeds_nan=False)

        def candidate(element: Element) -> State:
            column = T.cast(element.column, self.dtype)
            return choose(_is_best(value(element), *best[element.slot]), (column,), earliest.identity)

        return best, tile.fold(earliest, candidate)

    def finish(self, state: State, count: Expr) -> Expr:
        return state[1]


def _is_best(value: Expr, best: Expr) -> Expr:
    return T.bitwise_or(value == best, T.isnan(value))


class Welford(Reducer):
    """The variance, or with `root` the standard deviation.

    A state is the count, the mean, and the sum of squared deviations from that mean.
    """

    def __init__(self, dtype: str, correction: Expr, root: bool) -> None:
        super().__init__(dtype)
        self.correction = correction
        self.root = root

    @property
    def identity(self) -> State:
        return Sum(self.dtype, 3).identity

    def combine(self, a: State, b: State) -> State:
        count = a[0] + b[0]
        gap = T.bind(b[1] - a[1])  # between the two means
        step = T.bind(gap * self._per(b[0], count))
        return count, a[1] + step, a[2] + b[2] + gap * a[0] * step

    def summarise(self, tile: Foldable, value: Value) -> States:
        pairs = Sum(self.dtype, 2)
        totals = tile.fold(pairs, lambda element: (value(element), self.constant(1)))
        guess = tile.map(lambda slot: (self._per(*totals[slot]),))

        def deviations(element: Element) -> State:
            deviation = T.bind(value(element) - guess[element.slot][0])
            return deviation, deviation * deviation

        moments = tile.fold(pairs, deviations)

        def corrected(slot: Expr) -> State:
            count = totals[slot][1]
            excess, squares = moments[slot]
            error = T.bind(self._per(excess, count))  # of the guess, from rounding
            return count, guess[slot][0] + error, self._not_negative(squares - excess * error)

        return tile.map(corrected)

    def finish(self, state: State, count: Expr) -> Expr:
        variance = state[2] / self._not_negative(count - self.correction)
        return T.sqrt(variance) if self.root else variance

    def _per(self, amount: Expr, count: Expr) -> Expr:
        return amount / T.Select(count > 0, count, self.constant(1))

    def _not_negative(self, value: Expr) -> Expr:
        value = T.bind(value)
        return T.Select(value < 0, self.constant(0), value)
