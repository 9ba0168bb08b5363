import importlib

import pytest

from attention import patch_flash_attn


@pytest.fixture
def patched():
    """Turns the patch on for one test, and gives the function that imports a module."""
    with patch_flash_attn():
        yield importlib.import_module
