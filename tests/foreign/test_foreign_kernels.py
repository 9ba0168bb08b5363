"""Code that is known to work on hardware gives right results in the emulator.

The emulator and our kernels come from one project, and could share a misreading of the PTX manual.
"""

import functools
import re
from functools import partial

import pytest
import torch

from fused_softmax.tools.isolation import Failure, isolated
from tests.foreign import collective_cases, cute_cases, scalar_cases, triton_cases
from tests.foreign.machine import Machine
from tests.foreign.own_kernels import own_forms
from tests.support import exhaustive, exhaustive_except

_CUTE_SECONDS = 900

CASES = {
    **{f"triton-{name}": case for name, case in triton_cases.CASES.items()},
    **{f"scalars-{name}": case for name, case in scalar_cases.CASES.items()},
    **{f"headers-{name}": case for name, case in collective_cases.CASES.items()},
    **cute_cases.CASES,
}
USUAL_CASES = [
    *(
        f"triton-{name}"
        for name in triton_cases.CASES
        if "split" not in name and not name.endswith("-float16")
    ),
    "scalars-integers",
    "scalars-float32-ftz",
    *(f"headers-{name}" for name in collective_cases.CASES),
    "flash4-forward",
]


def run_here(name):
    torch.manual_seed(0)
    machine = Machine()
    CASES[name](machine)
    return machine.forms


@functools.cache
def run(name):
    """Checks a case's results, and returns the instruction forms that it executed."""
    if name not in cute_cases.CASES:
        return run_here(name)
    forms = isolated(partial(run_here, name), _CUTE_SECONDS)
    assert not isinstance(forms, Failure), forms.reason
    return forms


@pytest.mark.parametrize("name", CASES)
@exhaustive_except(name=USUAL_CASES)
def test_a_foreign_kernel_is_right(name):
    assert run(name)


def test_the_cases_have_what_each_architecture_is_known_for():
    """Or a new Triton could pass them all with plain multiplications."""
    expected = {
        "triton-sm_80-attention-bfloat16": ["mma.sync", "ldmatrix.sync.x4.trans", "cp.async.shared"],
        "triton-sm_90-attention-bfloat16": ["wgmma.*A in registers", "cp.async.bulk.tensor"],
        "triton-sm_90-matmul-transposed-bfloat16": ["wgmma.*A transposed, B transposed", "cp.async.shared"],
    }
    for name, patterns in expected.items():
        for pattern in patterns:
            assert any(re.match(pattern, form) for form in run(name)), (name, pattern)


@exhaustive
def test_foreign_code_executes_every_form_that_our_kernels_have():
    vouched = set().union(*map(run, CASES))
    own = own_forms("sm_80") | own_forms("sm_90a")
    unvouched = {form: kernel for form, kernel in own.items() if form not in vouched}
    print(f"Our kernels have {len(own)} instruction forms, and foreign code executes {len(vouched)}")
    assert own and not unvouched, f"add a case that executes each of these, or do without it: {unvouched}"
