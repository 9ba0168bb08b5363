"""The README and the docs, and the blocks of code in them."""

import re
import textwrap

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]

_FENCED = re.compile(r"^ *(?:```|~~~)(?P<language>.*)\n(?P<code>(?:.*\n)*?) *(?:```|~~~)$", re.MULTILINE)
_INDENTED = re.compile(r"(?<=\n\n)(?: {4}.*\n)+")


def fenced_blocks(text):
    """The language and the code of each."""
    return [(block["language"], textwrap.dedent(block["code"])) for block in _FENCED.finditer(text)]


def indented_blocks(text):
    return [textwrap.dedent(block) for block in _INDENTED.findall(_FENCED.sub("", text))]


def snippets(page, language="python"):
    return [code for own, code in fenced_blocks(page.read_text()) if own == language]
