"""The sizes of NVIDIA's GPUs. Kernels import them, so this module imports nothing of the runtime."""

from typing import NamedTuple

VECTOR_BYTES = 16  # a GPU thread's widest load


class Limits(NamedTuple):
    shared_kib: int  # the max that a block can ask for
    cluster: int  # the max blocks per cluster, on the whole chip
    processors: int  # SMs, in a usual device


# For a GPU that is only named, by compute capability. A real one is asked for its memory and its SMs.
LIMITS = {
    80: Limits(163, 1, 108),
    86: Limits(99, 1, 84),
    87: Limits(163, 1, 16),
    89: Limits(99, 1, 128),
    90: Limits(227, 16, 132),
    100: Limits(227, 16, 148),
    103: Limits(227, 16, 148),
    110: Limits(227, 8, 20),
    120: Limits(99, 8, 170),
    121: Limits(99, 8, 48),
}
