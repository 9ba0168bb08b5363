"""Every public name has a whole docstring whose example is true, and docs/reference/ shows it."""

import doctest
import re

import pytest
import torch

from docs.make_reference import FOLDER, MODULES, Entry, entries, items, page
from tests.docs.pages import snippets
from tests.support import ROOT, quick

ENTRIES = [entry for module in MODULES for entry in entries(module)]

# The tests run each of these, and compare its results with PyTorch's.
RUNNING_KERNELS = [
    "\n".join(snippets(ROOT / "docs/blocks.md")),
    (ROOT / "examples/custom_kernel.py").read_text(),
    (ROOT / "examples/router.py").read_text(),
    (ROOT / "examples/tiled_attention.py").read_text(),
    (ROOT / "examples/hopper_attention.py").read_text(),
    (ROOT / "tests/docs/test_block_examples.py").read_text(),
]


def example_of(entry):
    return entry.sections.get("Example", "")


def each_entry(chosen):
    return pytest.mark.parametrize("entry", chosen, ids=lambda entry: entry.name)


@pytest.mark.parametrize("module", MODULES)
@quick
def test_a_page_is_up_to_date(module):
    assert (FOLDER / f"{module}.md").read_text() == page(module), "run python -m docs.make_reference"


def faults_of(entry):
    """A member may name its arguments in its prose, and its example may be in its class's docstring."""
    parameters = {each.name for each in entry.parameters or ()}
    listed = set()
    if "Args" in entry.sections:
        listed = {name.lstrip("*") for names, _ in items(entry.sections["Args"]) for name in names}
    quoted = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", entry.prose))))
    examples = [example_of(entry)]
    if entry.owner is not None:
        family = [entry.owner, *entry.owner.members()]
        examples += [text for text in map(example_of, family) if re.search(use_of(entry), text)]

    faults = [f"no word of {name}" for name in sorted(parameters - listed - quoted)]
    faults += [f"no parameter {name}" for name in sorted(listed - parameters)]
    if not entry.prose:
        faults.append("no summary")
    if not any(examples):
        faults.append("no example")
    return faults


def use_of(member):
    return rf"\.{member.name.partition('.')[2]}\b"


def test_every_docstring_names_the_arguments_and_has_an_example():
    assert {entry.name: faults_of(entry) for entry in ENTRIES if faults_of(entry)} == {}


def test_a_faulty_docstring_is_found():
    def scaled(x, gain):
        """Scales `x`.

        Args:
            scale: Its old name.
        """

    assert faults_of(Entry("scaled", scaled)) == ["no word of gain", "no parameter scale", "no example"]


@each_entry([entry for entry in ENTRIES if example_of(entry).startswith(">>>")])
def test_an_example_prints_what_it_shows(entry, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")  # for the ring of one
    torch.manual_seed(0)
    session = doctest.DocTestParser().get_doctest(
        example_of(entry), {"__name__": __name__}, entry.name, None, 0
    )
    results = doctest.DocTestRunner().run(session)
    assert results.attempted and not results.failed


def statements(code):
    """Returns the lines of `code`, without comments, indentation and ellipses."""
    lines = (line.partition("  #")[0].strip() for line in code.splitlines())
    return [line for line in lines if line not in ("", "...")]


def is_excerpt(snippet, program):
    remaining = iter(statements(program))
    return all(line in remaining for line in statements(snippet))


def test_the_snippets_of_kernels_are_taken_from_kernels_that_run():
    """A block that works only inside a kernel has a snippet for its example, and no session."""
    shown = [entry for entry in ENTRIES if not example_of(entry).startswith(">>>")]
    invented = [
        entry.name
        for entry in shown
        if not any(is_excerpt(example_of(entry), program) for program in RUNNING_KERNELS)
    ]
    assert invented == []
    assert not any(is_excerpt("o.zero()\no.clear()", program) for program in RUNNING_KERNELS)
