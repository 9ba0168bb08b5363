"""Runs each file of tests/gpu/ on the fake GPU, which needs a process of its own."""

import re

import pytest
import torch

from tests import fake_gpu
from tests.support import ROOT, exhaustive, python

pytestmark = pytest.mark.skipif(
    bool(torch.version.cuda) or fake_gpu.IS_ACTIVE, reason="tests/gpu/ runs in this process"
)

MIXED = "sm_90a,sm_90a,sm_80,sm_120"
# Each file, with the GPUs that it gets, for each tier that it has tests in.
USUAL = [
    ("test_launches.py", MIXED),
    ("test_host_code.py", "sm_90a"),
    ("test_cuda_paths.py", "sm_80"),
    ("test_models.py", "sm_80"),
]
EXHAUSTIVE = [
    ("test_launches.py", MIXED),
    ("test_cuda_paths.py", "sm_80"),
    ("test_models.py", "sm_80"),
    ("test_patched_backends.py", "sm_80"),
    ("test_main_job.py", "sm_80"),
    ("test_main_job.py", "sm_90a"),
]


def run(file, arches, tier):
    variables = fake_gpu.environment(*arches.split(","))
    summary = python("-m", "pytest", "-q", f"tests/gpu/{file}", "-m", tier, **variables).stdout
    assert re.search(r"\d passed", summary) and "skipped" not in summary, summary


@pytest.mark.parametrize(("file", "arches"), USUAL)
def test_the_usual_tier(file, arches):
    run(file, arches, "not exhaustive")


@pytest.mark.parametrize(("file", "arches"), EXHAUSTIVE)
@exhaustive
def test_the_exhaustive_tier(file, arches):
    run(file, arches, "exhaustive")


def test_every_file_is_run():
    assert {file for file, _ in USUAL + EXHAUSTIVE} == {
        path.name for path in ROOT.glob("tests/gpu/test_*.py")
    }
