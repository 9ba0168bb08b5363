"""Python runs this as it starts, when `tests.fake_gpu.environment` has put this folder on its path."""

import os
import traceback

from tests import fake_gpu
from tests.startup import sitecustomize  # noqa: F401 (this file hides it)

try:
    fake_gpu.install()
except Exception:  # Python would go on without a GPU, and every test of one would be left out
    traceback.print_exc()
    os._exit(1)
