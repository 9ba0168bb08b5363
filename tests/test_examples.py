import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run(*arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("examples.quickstart", "flash_attn_func, causal"),
        ("examples.custom_kernel", "It matches PyTorch"),
        ("examples.train_gpt", "The cache gives the same text"),
        ("examples.generate --tokens 3 --prefill 40", "tokens per second"),
        (
            "torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m examples.ring",
            "Rank 1 of 2",
        ),
        ("benchmarks.codegen --arch sm_89 --only 50257", "softmax 50257"),
        (
            "fused_softmax tune --emulate sm_90a --only 'log_softmax, bfloat16, up to 1024'",
            "nothing is stored",
        ),
    ],
)
def test_command(command, expected):
    assert expected in run("-m", *shlex.split(command))


@pytest.mark.parametrize(
    "page",
    [
        "README",
        "docs/softmax",
        "docs/plans",
        "docs/attention",
        "docs/serving",
        "docs/models",
        "docs/variants",
    ],
)
def test_the_code_in_the_docs(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / f"{page}.md").read_text(), re.DOTALL)
    assert blocks
    run("-c", "\n".join(blocks))
