"""The private names of PyTorch that fused_softmax/torch_internals.py looks up, as "module:attribute"."""

import re
from pathlib import Path

_SOURCE = Path(__file__).parents[1] / "fused_softmax" / "torch_internals.py"
PRIVATE_NAMES = sorted(set(re.findall(r'"(torch[\w.]*:[\w.]+)"', _SOURCE.read_text())))
