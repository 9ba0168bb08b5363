import ast
import importlib
import re
import shlex

import pytest

import fused_softmax
from fused_softmax import blocks
from fused_softmax.blocks import sm90
from tests.support import ROOT, exhaustive, python

COMMANDS = [
    ("examples.quickstart", "flash_attn_func, causal"),
    ("examples.custom_kernel", "It matches PyTorch"),
    ("examples.tiled_attention", "the gradients match PyTorch"),
    ("examples.hopper_attention", "It matches PyTorch"),
    ("examples.train_gpt", "The cache gives the same text"),
    ("examples.generate --tokens 3 --prefill 40", "tokens per second"),
    ("examples.finetune --steps 2 --tokens 32", "The losses agree"),
    ("examples.serve --tokens 6", "The tokens equal transformers' own"),
    (
        "torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m examples.ring",
        "Rank 1 of 2",
    ),
    pytest.param("benchmarks.codegen --arch sm_89 --only 50257", "softmax 50257", marks=exhaustive),
    pytest.param(
        "fused_softmax tune --emulate sm_90a --only 'log_softmax, bfloat16, up to 1024'",
        "nothing is stored",
        marks=exhaustive,
    ),
]


@pytest.mark.parametrize(("command", "expected"), COMMANDS)
def test_command(command, expected):
    assert expected in python("-m", *shlex.split(command)).stdout


def test_every_example_is_run():
    modules = {path.stem for path in (ROOT / "examples").glob("[a-z]*.py")}
    assert modules == set(re.findall(r"examples\.(\w+)", repr(COMMANDS)))


@pytest.mark.parametrize("name", ["custom_kernel", "tiled_attention", "hopper_attention"])
def test_the_kernel_examples_use_public_names_only(name):
    """Whatever they import is exported, and each of the blocks' members that they use is in the reference."""
    nodes = list(ast.walk(ast.parse((ROOT / f"examples/{name}.py").read_text())))
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    for node in nodes:
        if isinstance(node, ast.Import):
            assert not any(re.match(r"attention|fused_softmax\.", each.name) for each in node.names)
        elif isinstance(node, ast.ImportFrom) and re.match("attention|fused_softmax", node.module):
            assert node.module in ("fused_softmax", "fused_softmax.blocks", "fused_softmax.blocks.sm90")
            assert {each.name for each in node.names} <= set(importlib.import_module(node.module).__all__)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "fused_softmax":
            assert node.attr in fused_softmax.__all__
    exported = [getattr(module, each) for module in (blocks, sm90) for each in module.__all__]
    members = {member for kind in exported if isinstance(kind, type) for member in dir(kind)}
    assert used & members <= documented_names() and not any(each.startswith("_") for each in used)


def documented_names():
    """Returns the words of the headings and the code spans in the blocks' reference."""
    text = "".join(page.read_text() for page in ROOT.glob("docs/reference/fused_softmax.blocks*.md"))
    return set(re.findall(r"\w+", " ".join(re.findall(r"`[^`\n]+`|^#+ .*", text, re.MULTILINE))))


def test_the_readmes_commands_are_the_ones_that_are_run():
    start, test = re.findall(r"```sh\n(.*?)\n```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert start.endswith("python -m examples.quickstart") and test in (ROOT / ".ci/run").read_text()
