"""The README and the docs, and the blocks of code in them."""

import re
import textwrap

from tests.support import ROOT

# test_reference.py checks the examples in the generated pages, and test_snippets.py those in these.
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ALL_PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])

_FENCED = re.compile(r"^ *(?:```|~~~)(?P<language>.*)\n(?P<code>(?:.*\n)*?) *(?:```|~~~)$", re.MULTILINE)
_INDENTED = re.compile(r"(?<=\n\n)(?: {4}.*\n)+")


def fenced_blocks(text):
    """The language and the code of each."""
    return [(block["language"], textwrap.dedent(block["code"])) for block in _FENCED.finditer(text)]


def prose(text):
    return _FENCED.sub("", text)


def indented_blocks(text):
    return [textwrap.dedent(block) for block in _INDENTED.findall(prose(text))]


def snippets(page, language="python"):
    return [code for own, code in fenced_blocks(page.read_text()) if own == language]
