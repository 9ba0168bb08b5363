"""Writes docs/reference/ from the docstrings of the public names: `python -m docs.make_reference`.

A module's public names are its `__all__`, and a class's public members are those under `Members:` in its
docstring. tests/docs/test_reference.py fails if the pages are out of date.
"""

import importlib
import inspect
import pkgutil
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent / "reference"
MODULES = ("fused_softmax", "attention", "fused_softmax.blocks", "fused_softmax.blocks.sm90")

# Classes that are not exported, but whose instances a public function returns.
_RETURNED = {
    "fused_softmax.plan": "fused_softmax.rows.api.plans:Plan",
    "fused_softmax.blocks.Fragment": "fused_softmax.blocks.column_sums:ColumnSums",
    "attention.patch_flash_attn": "attention.shim.handle:FlashAttnPatch",
    "attention.patch_loss": "attention.api.model_loss.handle:LossPatch",
    "attention.patch_pytorch": "attention.api.patch.handle:Patch",
}
_HEADING = re.compile(r"^(Args|Attributes|Returns|Raises|Members|Example):\n", re.MULTILINE)
_LISTS = {"Args": "Arguments", "Attributes": "Attributes", "Raises": "Raises"}
_SIGNATURE_WIDTH = 100


@dataclass(frozen=True)
class Entry:
    """A public function, class or member."""

    name: str  # a member's is "Class.member"
    value: Any
    owner: "Entry | None" = None  # a member's class
    is_returned: bool = False  # a class that only the library constructs

    @property
    def prose(self) -> str:
        return self._parts[0].strip()

    @property
    def sections(self) -> dict[str, str]:
        """The text under each heading of the docstring, in order."""
        pairs = zip(self._parts[1::2], self._parts[2::2], strict=True)
        return {heading: textwrap.dedent(text).strip() for heading, text in pairs}

    @property
    def parameters(self) -> list[inspect.Parameter] | None:
        """The parameters but `self`, or None for what a user does not call."""
        if self.is_returned or isinstance(self.value, property):
            return None
        if inspect.isclass(self.value):
            if issubclass(self.value, Enum | Exception) or inspect.isabstract(self.value):
                return None
        function = getattr(self.value, "_func", self.value)  # `T.inline` keeps a method's function there
        return [each for each in inspect.signature(function).parameters.values() if each.name != "self"]

    def members(self) -> list["Entry"]:
        names = re.findall(r"\w+", self.sections.get("Members", ""))
        return [Entry(f"{self.name}.{name}", getattr(self.value, name), self) for name in names]

    @property
    def _parts(self) -> list[str]:
        return _HEADING.split(inspect.cleandoc(self.value.__doc__ or ""))


def entries(module_name: str) -> Iterator[Entry]:
    """Yields a module's public names in the order of its page: each class is followed by its members."""
    module = importlib.import_module(module_name)
    for name in sorted(module.__all__, key=str.lower):
        value = getattr(module, name)
        if inspect.ismodule(value):
            continue
        listed = [Entry(name, value)]
        if f"{module_name}.{name}" in _RETURNED:
            returned = pkgutil.resolve_name(_RETURNED[f"{module_name}.{name}"])
            listed.append(Entry(returned.__name__, returned, is_returned=True))
        for entry in listed:
            yield entry
            yield from entry.members()


def items(section: str) -> list[tuple[list[str], str]]:
    """Parses a list of `name, name: text`, where the text may go on in indented lines."""
    parsed = []
    for item in re.split(r"\n(?=\S)", section):
        names, _, text = item.partition(": ")
        parsed.append((names.split(", "), " ".join(text.split())))
    return parsed


def page(module_name: str) -> str:
    listed = list(entries(module_name))
    blocks = [
        f"# {module_name}",
        "<!-- Generated from the docstrings by `python -m docs.make_reference`. Edit those, not this. -->",
        _markdown(inspect.getdoc(importlib.import_module(module_name)) or ""),
        _contents([entry for entry in listed if entry.owner is None]),
    ]
    for entry in listed:
        blocks += _describe(entry)
    return "\n\n".join(blocks) + "\n"


def _contents(listed: list[Entry]) -> str:
    lines = ["| Name | Summary |", "|---|---|"]
    anchors: list[str] = []
    for entry in listed:
        anchor = entry.name.lower()
        anchors.append(f"{anchor}-1" if anchor in anchors else anchor)  # as for `Plan` after `plan`
        summary = entry.prose.splitlines()[0].replace("|", r"\|")
        lines.append(f"| [`{entry.name}`](#{anchors[-1]}) | {summary} |")
    return "\n".join(lines)


def _describe(entry: Entry) -> Iterator[str]:
    """Yields the Markdown blocks of one entry."""
    yield f"## {entry.name}" if entry.owner is None else f"### {entry.name}"
    if entry.parameters is not None:
        yield _fenced("text", _signature(entry.name, entry.parameters))
    yield _markdown(entry.prose)
    for heading, text in entry.sections.items():
        if heading in _LISTS:
            yield f"**{_LISTS[heading]}**"
            yield "\n".join(f"- `{'`, `'.join(names)}`: {_markdown(about)}" for names, about in items(text))
        elif heading == "Returns":
            yield f"**Returns** {_markdown(text)}"
        elif heading == "Example":
            yield _fenced("pycon" if text.startswith(">>>") else "python", text)


def _signature(name: str, parameters: list[inspect.Parameter]) -> str:
    untyped = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    return textwrap.fill(f"{name}{untyped}", _SIGNATURE_WIDTH, subsequent_indent="    ")


def _markdown(text: str) -> str:
    """Links the pages that a docstring names, and fences its indented formulas."""
    paragraphs = re.sub(r"docs/([\w-]+\.md)", r"[docs/\1](../\1)", text).split("\n\n")
    return "\n\n".join(
        _fenced("text", textwrap.dedent(each)) if each.startswith("    ") else each for each in paragraphs
    )


def _fenced(language: str, code: str) -> str:
    return f"```{language}\n{code}\n```"


def main() -> None:
    for module_name in MODULES:
        (FOLDER / f"{module_name}.md").write_text(page(module_name))


if __name__ == "__main__":
    main()
