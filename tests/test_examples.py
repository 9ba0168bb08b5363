import ast
import importlib
import re
import shlex

import pytest
import torch
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM, AutoTokenizer

import fused_softmax
from fused_softmax import blocks
from fused_softmax.blocks import sm90
from tests.support import ROOT, exhaustive, python, quick

# Their arguments, and what they print if all is well.
EXAMPLES = {
    "custom_kernel": ([], "It matches PyTorch"),
    "router": ([], "It matches PyTorch"),
    "tiled_attention": ([], "the gradients match PyTorch"),
    "hopper_attention": ([], "It matches PyTorch"),
    "train_gpt": ([], "The cache gives the same text"),
    "generate": (["--tokens=3", "--prefill=40"], "tokens per second"),
    "finetune": (["--steps=2", "--tokens=32"], "The losses agree"),
    "meanflow": (["--steps=3", "--tokens=70"], "The losses agree"),
    "serve": (["--tokens=6"], "The tokens equal transformers' own"),
    "sparse_model": ([], "The tokens equal eager's"),
}
COMMANDS = [
    ("examples.quickstart", "flash_attn_func, causal"),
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


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    """The folder of the examples' model, but with two narrow layers of random weights."""
    folder, name = tmp_path_factory.mktemp("model"), "HuggingFaceTB/SmolLM2-135M-Instruct"
    sizes = dict(num_hidden_layers=2, hidden_size=72, intermediate_size=72, head_dim=8)
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(name, **sizes, initializer_range=0.3)  # so that attention matters
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example(name, request, monkeypatch, capsys):
    arguments, expected = EXAMPLES[name]
    if name in ("generate", "finetune", "serve"):
        arguments = [*arguments, f"--model={request.getfixturevalue('small_model')}"]
    monkeypatch.setattr("sys.argv", [name, *arguments])
    # `serve` registers an attention function.
    monkeypatch.setattr(AttentionInterface, "_global_mapping", dict(AttentionInterface._global_mapping))
    importlib.import_module(f"examples.{name}").main()
    assert expected in capsys.readouterr().out


@pytest.mark.parametrize("name", EXAMPLES)
@exhaustive
def test_an_example_as_a_command_with_its_real_model(name):
    arguments, expected = EXAMPLES[name]
    assert expected in python("-m", f"examples.{name}", *arguments).stdout


@quick
def test_every_example_is_run():
    modules = {path.stem for path in (ROOT / "examples").glob("[a-z]*.py")}
    assert modules == {*EXAMPLES, *re.findall(r"examples\.(\w+)", repr(COMMANDS))}


@pytest.mark.parametrize("name", ["custom_kernel", "router", "tiled_attention", "hopper_attention"])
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
