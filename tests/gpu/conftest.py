"""These tests hold CUDA tensors. With no GPU, tests/test_fake_gpu.py runs them on the fake one."""

import pytest
import torch

from tests import fake_gpu

collect_ignore_glob = [] if torch.cuda.is_available() else ["test_*.py"]


@pytest.fixture
def launched():
    """The launches that the fake driver accepts during the test."""
    if not fake_gpu.IS_ACTIVE:
        pytest.skip("this needs the fake driver")
    from tests.fake_gpu.execution import launched

    launched.clear()
    return launched
