"""What a reduction has found so far: a few values for each row."""

from collections.abc import Callable
from dataclasses import dataclass

import tilelang.language as T

from fused_softmax.runtime.language.tracing import Buffer, Expr

State = tuple[Expr, ...]
Combine = Callable[[State, State], State]


@dataclass(frozen=True)
class States:
    """An array of states, stored as one buffer for each of their components."""

    buffers: tuple[Buffer, ...]

    @classmethod
    def like(cls, state: State, slots: int) -> "States":
        return cls(tuple(T.alloc_local((slots,), value.dtype) for value in state))

    @classmethod
    def filled(cls, state: State, slots: int) -> "States":
        states = cls.like(state, slots)
        with T.unroll(slots) as slot:
            states[slot] = state
        return states

    @property
    def slots(self) -> int:
        return int(self.buffers[0].shape[0])

    def __getitem__(self, slot: Expr) -> State:
        return tuple(buffer[slot] for buffer in self.buffers)

    def __setitem__(self, slot: Expr, state: State) -> None:
        if len(state) > 1:  # one new component may be made of another old one
            state = tuple(map(T.bind, state))
        for buffer, value in zip(self.buffers, state, strict=True):
            T.buffer_store(buffer, T.cast(value, buffer.dtype), [slot])


def choose(condition: Expr, yes: State, no: State) -> State:
    if condition is True:
        return yes
    return tuple(T.Select(condition, a, b) for a, b in zip(yes, no, strict=True))
