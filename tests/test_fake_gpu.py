"""Runs tests/gpu/ on the fake GPU, which needs a process of its own."""

import re

import pytest
import torch

from tests import fake_gpu
from tests.support import ROOT, exhaustive, python

pytestmark = pytest.mark.skipif(
    bool(torch.version.cuda) or fake_gpu.IS_ACTIVE, reason="tests/gpu/ runs in this process"
)

MIXED = "sm_90a,sm_90a,sm_80,sm_120"
# The files that share a process, with its GPUs, for each tier that they have tests in.
USUAL = [
    (["test_launches.py", "test_host_code.py"], MIXED),
    (["test_cuda_paths.py", "test_models.py"], "sm_80"),
]
EXHAUSTIVE = [
    (["test_launches.py"], MIXED),
    (["test_cuda_paths.py", "test_models.py"], "sm_80"),
    (["test_patched_backends.py"], "sm_80"),
    (["test_main_job.py"], "sm_80"),
    (["test_main_job.py"], "sm_90a"),
]


def _id(value):
    return "+".join(value) if isinstance(value, list) else value


def run(files, arches, tier):
    variables = fake_gpu.environment(*arches.split(","))
    summary = python(
        "-m", "pytest", "-q", *(f"tests/gpu/{file}" for file in files), "-m", tier, **variables
    ).stdout
    assert re.search(r"\d passed", summary) and "skipped" not in summary, summary


@pytest.mark.parametrize(("files", "arches"), USUAL, ids=_id)
def test_the_usual_tier(files, arches):
    run(files, arches, "not exhaustive")


@pytest.mark.parametrize(("files", "arches"), EXHAUSTIVE, ids=_id)
@exhaustive
def test_the_exhaustive_tier(files, arches):
    run(files, arches, "exhaustive")


def test_every_file_is_run():
    assert {file for files, _ in USUAL + EXHAUSTIVE for file in files} == {
        path.name for path in ROOT.glob("tests/gpu/test_*.py")
    }
