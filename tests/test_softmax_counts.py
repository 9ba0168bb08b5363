"""What lets a softmax fill the memory bus, as `python -m benchmarks.softmax_counts` counts it."""

import pytest

from benchmarks.listing import Listing
from benchmarks.softmax_counts import Counts, ours
from tests.support import exhaustive_except


@pytest.mark.parametrize(
    ("op", "cols", "kib_in_flight", "instructions_per_byte"),
    [
        ("softmax", 8, 64, 3.6),
        ("softmax", 16, 64, 3.2),
        ("softmax", 32, 64, 3.2),
        ("softmax", 64, 64, 3.5),
        ("softmax", 1024, 80, 2.9),
        ("softmax", 8192, 96, 2.4),
        ("softmax", 50257, 72, 4.0),
        ("softmax", 128256, 92, 3.1),
        ("softmax", 262144, 96, 2.8),
        ("softmax", 2047, 76, 3.0),
        ("log_softmax", 65536, 64, 3.1),
        ("softmax_backward", 1024, 96, 1.8),
        ("softmax_backward", 32768, 128, 1.7),
        ("softmax_backward", 262144, 128, 1.8),
    ],
)
@exhaustive_except(dict(cols=[8, 1024, 50257]), dict(op="softmax_backward", cols=32768))
def test_an_sm_keeps_its_loads_in_flight(op, cols, kib_in_flight, instructions_per_byte):
    counts = ours(op, "bfloat16", cols)
    assert counts.spilled_bytes == 0 and counts.passes == (3 if op.endswith("backward") else 2)
    assert counts.resident_blocks >= 2 and counts.bytes_in_flight >= kib_in_flight * 1024
    assert counts.instructions_per_byte <= instructions_per_byte
    assert "MEMBAR" not in counts.listing.text


@pytest.mark.parametrize(("dtype", "cols"), [("bfloat16", 8), ("float32", 4)])
@exhaustive_except(dtype="bfloat16")
def test_split_rows_double_the_loads_in_flight_for_rows_of_one_vector(dtype, cols):
    planned, contiguous = ours("softmax", dtype, cols), ours("softmax", dtype, cols, "contiguous")
    assert planned.bytes_in_flight == 2 * contiguous.bytes_in_flight
    assert planned.instructions_per_byte < contiguous.instructions_per_byte


def test_only_the_loads_before_the_first_wait_are_in_flight():
    code = [
        "LDG.E.128 R4, desc[UR4][R2.64]",
        "@P0 LDG.E.64 R8, desc[UR4][R2.64+0x200]",
        "FADD R0, R7, R7",
        "LDG.E.64 R10, desc[UR4][R2.64+0x400]",
        "STG.E.128 desc[UR4][R2.64], R4",
        "EXIT",
        "NOP",
    ]
    listing = "EIATTR_REGCOUNT\n .word 0x51\n" + "".join(f"  /*00a0*/ {line} ;\n" for line in code)
    counts = Counts(Listing(listing), threads=256, cluster=1, shared_bytes=0, result_bytes=256 * 16)
    assert (counts.registers, counts.resident_blocks, counts.passes) == (81, 2, 3)
    assert counts.bytes_in_flight == 2 * 256 * 24
    assert counts.instructions_per_byte == 6 / 48
