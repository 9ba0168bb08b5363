"""Passes registers from one consumer warpgroup to another, thread by thread, through shared memory."""

import tilelang.language as T

from fused_softmax.blocks.lanes import WARPGROUP
from fused_softmax.blocks.sm90.roles import PingPong, WarpRoles
from fused_softmax.runtime.language.inline_ptx import Registers, asm, load_shared, store_shared
from fused_softmax.runtime.language.tracing import Buffer, Expr, when
from fused_softmax.runtime.targets import VECTOR_BYTES

_VECTOR = 4  # registers


class Handover:
    """Room for `size` bytes of the first of two consumers' registers. Make it before `roles.run`."""

    def __init__(self, roles: WarpRoles, size: int) -> None:
        self._roles = roles
        self._vectors = size // (WARPGROUP * VECTOR_BYTES)  # per thread
        self._start = roles.memory.allocate(size, "a handover")

    def copy(self, ping_pong: PingPong, *buffers: Buffer) -> None:
        """Gives each thread of the second warpgroup the `buffers` of its twin in the first. Both call it.

        It takes a turn, so the first writes only once the second has read what it wrote before.
        """
        elements = [(buffer, index) for buffer in buffers for index in range(int(buffer.shape[0]))]
        vectors = [elements[first : first + _VECTOR] for first in range(0, len(elements), _VECTOR)]
        if len(vectors) > self._vectors:
            raise ValueError(
                f"the handover has room for {self._vectors * _VECTOR} registers, not {len(elements)}"
            )
        words = T.alloc_local((_VECTOR,), "uint32")
        own = self._start + T.get_thread_binding() % WARPGROUP * VECTOR_BYTES
        addresses = [own + number * WARPGROUP * VECTOR_BYTES for number in range(len(vectors))]
        with ping_pong.turn():
            with when(self._roles.warpgroup == 0):
                for vector, address in zip(vectors, addresses, strict=True):
                    for word in range(_VECTOR):  # the last vector repeats its elements
                        buffer, index = vector[word % len(vector)]
                        T.buffer_store(words, _bits_as(buffer[index], "uint32"), [word])
                    store_shared(address, Registers(words, _VECTOR))
            with when(self._roles.warpgroup != 0):
                for vector, address in zip(vectors, addresses, strict=True):
                    load_shared(address, Registers(words, _VECTOR, access="="))
                    for word, (buffer, index) in enumerate(vector):
                        T.buffer_store(buffer, _bits_as(words[word], str(buffer.dtype)), [index])


def _bits_as(value: Expr, dtype: str) -> Expr:
    """`T.reinterpret` would reuse an element that it read before the next load overwrote it."""
    return asm("mov.b32 $r, $0;", value, result=dtype, pure=True)
