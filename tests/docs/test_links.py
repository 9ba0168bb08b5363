"""Every link in the docs leads somewhere, and every file that they name exists."""

import pkgutil
import re
from collections import Counter

import pytest

from tests.docs.pages import ALL_PAGES, prose
from tests.support import ROOT, quick

pytestmark = quick

each_page = pytest.mark.parametrize("page", ALL_PAGES, ids=lambda page: str(page.relative_to(ROOT)))

FOLDERS = ("attention", "fused_softmax", "benchmarks", "examples", "tests", "docs", ".ci")
FILES = [*ROOT.glob("*.*"), *(path for folder in FOLDERS for path in (ROOT / folder).rglob("*"))]
# A code span that is a source file or a folder. It may leave out the start of the path.
PATH = re.compile(r"`([\w./]*(?:\w\.(?:py|h|md|toml)|\w/))`")
NOT_OURS = {"attention.py", "results.md"}  # a user's file that shadows the package, and a benchmark's output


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


def missing_paths(text):
    named = set(PATH.findall(text)) - NOT_OURS
    return [name for name in sorted(named) if not any(path.match(name) for path in FILES)]


@each_page
def test_the_files_that_a_page_names_exist(page):
    assert missing_paths(page.read_text()) == []


def test_a_missing_file_is_found():
    text = "`api/flash.py` is in `attention/`, but `rows/flash.py` and `nowhere/` are not."
    assert missing_paths(text) == ["nowhere/", "rows/flash.py"]


def test_each_step_of_a_call_is_where_the_architecture_page_says():
    steps = re.findall(r"^\| \d \| `([\w.]+)`, in `(.*?)`", (ROOT / "docs/architecture.md").read_text(), re.M)
    assert len(steps) == 9
    for name, path in steps:
        package = "fused_softmax" if path.startswith("runtime/") else "attention"
        module = path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        assert callable(pkgutil.resolve_name(f"{package}.{module}:{name}"))


def test_the_pages_that_the_code_names_exist():
    sources = [path.read_text() for path in FILES if path.suffix in (".py", ".h")]
    named = {name for source in sources for name in re.findall(r"\bdocs/[\w./-]+\.md", source)}
    assert [name for name in sorted(named) if not (ROOT / name).exists()] == []
