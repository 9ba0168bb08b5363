"""python -m tests.fake_gpu ARCH[,ARCH] ARGUMENTS: runs `python ARGUMENTS` with the fake GPUs."""

import os
import sys

from tests.fake_gpu import environment

if len(sys.argv) < 3:
    raise SystemExit(__doc__)
os.execve(sys.executable, [sys.executable, *sys.argv[2:]], os.environ | environment(*sys.argv[1].split(",")))
