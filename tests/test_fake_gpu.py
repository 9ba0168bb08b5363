"""Runs tests/gpu/ on the fake GPU, which needs a process of its own."""

import re

import pytest
import torch

from tests import fake_gpu
from tests.support import exhaustive, python

pytestmark = pytest.mark.skipif(
    bool(torch.version.cuda) or fake_gpu.IS_ACTIVE, reason="tests/gpu/ runs as it is"
)

MIXED = "sm_90a,sm_90a,sm_80,sm_120"
FILES = [("test_launches.py", MIXED), ("test_host_code.py", "sm_90a"), ("test_models.py", "sm_80")]


def run(file, arches, tier):
    variables = fake_gpu.environment(*arches.split(","))
    summary = python("-m", "pytest", "-q", f"tests/gpu/{file}", "-m", tier, **variables).stdout
    assert re.search(r"\d passed", summary) and "skipped" not in summary, summary


@pytest.mark.parametrize(("file", "arches"), FILES)
def test_the_usual_tier(file, arches):
    run(file, arches, "not exhaustive")


@pytest.mark.parametrize(("file", "arches"), [("test_launches.py", MIXED), ("test_models.py", "sm_80")])
@exhaustive
def test_the_exhaustive_tier(file, arches):
    run(file, arches, "exhaustive")
