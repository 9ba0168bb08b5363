"""Every link in the docs leads somewhere, and every file that they name exists."""

import re
from collections import Counter

import pytest

from tests.docs.pages import ALL_PAGES, prose
from tests.support import ROOT

each_page = pytest.mark.parametrize("page", ALL_PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def anchors(page):
    """Returns the anchors that GitHub gives a page's headings. It numbers those that repeat."""
    seen = Counter()
    found = set()
    for heading in re.findall(r"^#+ (.*)", prose(page.read_text()), re.MULTILINE):
        anchor = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        found.add(f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor)
        seen[anchor] += 1
    return found


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^#)]*)#?([^)]*)\)", prose(page.read_text())):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
