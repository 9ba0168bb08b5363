"""The inner loops of the CPU kernels on Arm: see benchmarks/arm_loops.py."""

import shutil

import pytest

from benchmarks import arm_loops

NESTED_LOOPS = """
.L1:
\tmov\tx0, 0
.L2:
\t.p2align 3
\tldr\tq0, [sp, 16]
\tbeq\t.L3
\tprfm\tPLDL2KEEP, [x1]
.L3:
\tfmla\tv1.4s, v0.4s, v2.s[0]
\tbne\t.L2
\tcbnz\tw1, .L1
.L4:
\tret
\tbgt\t.L4
"""


def test_only_an_innermost_loop_is_counted():
    (body,) = arm_loops.inner_loops(NESTED_LOOPS)
    assert [instruction.split()[0] for instruction in body] == ["ldr", "beq", "prfm", "fmla", "bne"]


# Instructions per operation, with room for another version of g++.
LIMITS = {"matmul": 2, "exponentials": 30, "Decode": 5, "maximum": 6, "scaling": 5}


@pytest.mark.skipif(not shutil.which(arm_loops.COMPILER), reason=f"{arm_loops.COMPILER} is not installed")
def test_the_loops_are_vectorised_and_short():
    for loop in arm_loops.LOOPS:
        (limit,) = (limit for word, limit in LIMITS.items() if word in loop.name)
        counts = loop.counts()
        assert counts.per_operation <= limit and counts.spills == 0, (loop.name, counts)
