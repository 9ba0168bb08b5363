"""Writes the lines of one C++ function, and keeps track of its names and its temporaries."""

from collections import Counter
from collections.abc import Iterator, Set
from contextlib import contextmanager
from typing import Any, NamedTuple

# C++'s keywords that Python lets a program use as a variable's name.
_KEYWORDS = (
    *("auto", "bool", "case", "char", "const", "default", "delete", "do", "double", "enum", "extern"),
    *("float", "goto", "inline", "int", "long", "new", "operator", "private", "public", "register", "short"),
    *("signed", "static", "struct", "switch", "template", "this", "typedef", "union", "unsigned", "void"),
)


class Temporary(NamedTuple):
    name: str
    arrays: Set[Any]  # those that its value was read from, by their TIR variables


class CppWriter:
    """Every name is unique in the whole function, so that none hides another."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._taken = {"_", *_KEYWORDS}
        self._suffixes: Counter[str] = Counter()
        self._scopes: list[dict[str, Temporary]] = [{}]  # each open block's temporaries, by their code
        self._follows_block = False  # an inner block has ended since the innermost open one began

    def line(self, text: str) -> None:
        self.lines.append("  " * len(self._scopes) + text)

    def pragma(self, text: str) -> None:
        self.lines.append(f"#pragma {text}")

    @contextmanager
    def block(self, opening: str, closing: str | None = "}") -> Iterator[None]:
        """Indents the lines in between. Without `closing`, the next block's opening must close this one."""
        self.line(opening)
        self._scopes.append({})
        self._follows_block = False
        yield
        self._scopes.pop()
        self._follows_block = True
        if closing is not None:
            self.line(closing)

    def new_name(self, hint: str) -> str:
        """Returns "x" the first time, and then "x_1", "x_2" and so on."""
        stem = hint.replace(".", "_")
        name = stem
        while name in self._taken:
            self._suffixes[stem] += 1
            name = f"{stem}_{self._suffixes[stem]}"
        self._taken.add(name)
        return name

    def named(self, code: str, c_type: str, arrays: Set[Any]) -> str:
        """Returns a name for the value of `code`, which reads `arrays`. Equal code may share a temporary."""
        if code in self._taken:
            return code
        for scope in self._scopes:
            if code in scope:
                return scope[code].name
        name = self.new_name("v_")
        self.line(f"{c_type} {name} = {without_parentheses(code)};")
        if not self._follows_block:  # as in TileLang's printer, for whose C++ the kernels were tuned
            self._scopes[-1][code] = Temporary(name, arrays)
        return name

    def forget(self, arrays: Set[Any]) -> None:
        """Stops sharing the temporaries that were read from these arrays, which may have changed."""
        for scope in self._scopes:
            stale = [code for code, temporary in scope.items() if not temporary.arrays.isdisjoint(arrays)]
            for code in stale:
                del scope[code]


def without_parentheses(code: str) -> str:
    """Returns "a + b" for "(a + b)", and "(a) + (b)" as it is."""
    depth = 0
    for position, character in enumerate(code):
        if character == "(":
            depth += 1
        elif character == ")":
            depth -= 1
        if depth == 0:
            encloses_all = position == len(code) - 1 and character == ")"
            return code[1:-1] if encloses_all else code
    return code
