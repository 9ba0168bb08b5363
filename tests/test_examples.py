import re
import shlex

import pytest

import attention
import fused_softmax
from fused_softmax import blocks
from tests.support import ROOT, python, usually

COMMANDS = [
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
]


@pytest.mark.parametrize(("command", "expected"), COMMANDS)
@usually("examples")
def test_command(command, expected):
    assert expected in python("-m", *shlex.split(command)).stdout


def test_every_example_is_run():
    modules = {path.stem for path in (ROOT / "examples").glob("[a-z]*.py")}
    assert modules == set(re.findall(r"examples\.(\w+)", repr(COMMANDS)))


PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_code_in_the_docs(page, tmp_path):
    script = tmp_path / "page.py"  # TileLang reads a kernel's source from its file
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)))
    python(script, PYTHONPATH=ROOT)


def test_the_readmes_commands_are_the_ones_that_are_run():
    start, test = re.findall(r"```sh\n(.*?)\n```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert start.endswith("python -m examples.quickstart") and test in (ROOT / ".ci/run").read_text()


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^#)]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            assert not anchor or f"#-{anchor}\n" in target.read_text().lower().replace(" ", "-"), (
                page,
                anchor,
            )


def test_the_pictures_of_the_layouts():
    picture = r">>> print\((.*)\)\n([\d\s]+)\n"
    pictures = re.findall(picture, (ROOT / "docs/blocks.md").read_text())
    assert len(pictures) == 4 and all(str(eval(code, vars(blocks))) == drawn for code, drawn in pictures)


def test_the_api_page_names_everything_public():
    page = (ROOT / "docs/api.md").read_text()
    names = [name for name in (*attention.__all__, *fused_softmax.__all__) if "packed" not in name]
    assert [name for name in names if f"`{name}`" not in page] == []
