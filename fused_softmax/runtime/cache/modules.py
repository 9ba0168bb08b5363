"""Reads what a module imports, and hashes its code, without running it."""

import ast
import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from fused_softmax.runtime.cache.digests import digest

# The functions that import what their first argument names, as "module" or "module:attribute".
_IMPORTERS = ("import_module", "import_with_tilelang", "__import__", "resolve_name")
# The decorators under which TileLang notes each statement's line, for a GPU kernel's `#line` directives.
_MACRO_DECORATORS = ("macro", "inline", "prim_func", "program", "gpu_program", "kernel")


class Import(NamedTuple):
    """`from module import name`. Without a name, the importer may use anything in the module."""

    module: str
    name: str | None = None


@dataclass(frozen=True)
class Module:
    """What a kernel can depend on in one source file."""

    code: str  # a digest that ignores comments, docstrings, layout and a package's exports
    macro_lines: tuple[int, ...]  # the line of each statement in a TileLang macro
    imports: tuple[Import, ...]  # wherever they are: in functions too
    exports: dict[str, Import]  # for a package, the names that its `__init__` imports at its top level


def parse_module(name: str, source: bytes, is_package: bool) -> Module:
    """Summarises the source of the module `name`, which for a package is its `__init__.py`."""
    tree = ast.parse(source, name)
    package = name if is_package else name.rpartition(".")[0]
    nodes = list(ast.walk(tree))
    imports = tuple(each for node in nodes for each in _imports_of(node, package, nodes))
    macro_lines = tuple(line for node in nodes for line in _macro_lines(node))

    exports = {}
    if is_package:
        for statement in tree.body:
            if isinstance(statement, ast.ImportFrom):
                for alias in statement.names:
                    exports[alias.asname or alias.name] = Import(_source_of(statement, package), alias.name)
        tree.body = [statement for statement in tree.body if not _is_export(statement)]
    for node in nodes:
        _drop_docstring(node)
    return Module(digest(ast.dump(tree)), macro_lines, imports, exports)


def _imports_of(node: ast.AST, package: str, all_nodes: list[ast.AST]) -> Iterator[Import]:
    if isinstance(node, ast.ImportFrom):
        for alias in node.names:
            yield Import(_source_of(node, package), None if alias.name == "*" else alias.name)
    elif isinstance(node, ast.Import):
        for alias in node.names:
            yield Import(alias.name)
            # `import a.b` binds `a`, through which the code can reach any module in that package.
            top_level, dot, _ = alias.name.partition(".")
            if dot and alias.asname is None and _is_used(top_level, all_nodes):
                yield Import(top_level)
    elif isinstance(node, ast.Call) and _last_name(node.func) in _IMPORTERS and node.args:
        argument = node.args[0]
        if isinstance(argument, ast.Constant) and isinstance(argument.value, str):
            module, _, _ = argument.value.partition(":")
            yield Import(importlib.util.resolve_name(module, package))


def _source_of(statement: ast.ImportFrom, package: str) -> str:
    """Returns the absolute name of the module after `from`."""
    return importlib.util.resolve_name("." * statement.level + (statement.module or ""), package)


def _is_used(name: str, nodes: list[ast.AST]) -> bool:
    return any(isinstance(node, ast.Name) and node.id == name for node in nodes)


def _is_export(statement: ast.stmt) -> bool:
    """Whether a statement of an `__init__` only passes names on: it is `from ... import` or `__all__`."""
    if isinstance(statement, ast.Assign):
        return [_last_name(target) for target in statement.targets] == ["__all__"]
    return isinstance(statement, ast.ImportFrom)


def _macro_lines(node: ast.AST) -> list[int]:
    """Returns the lines of the node's statements if it defines a macro, and otherwise none."""
    if not isinstance(node, ast.FunctionDef):
        return []
    if not any(_last_name(decorator) in _MACRO_DECORATORS for decorator in node.decorator_list):
        return []
    return [inner.lineno for inner in ast.walk(node) if isinstance(inner, ast.stmt)]


def _last_name(expression: ast.expr) -> str | None:
    """Returns "c" for each of `c`, `a.b.c` and `a.c(x)`."""
    if isinstance(expression, ast.Call):
        return _last_name(expression.func)
    if isinstance(expression, ast.Attribute):
        return expression.attr
    return expression.id if isinstance(expression, ast.Name) else None


def _drop_docstring(node: ast.AST) -> None:
    if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
        if ast.get_docstring(node, clean=False) is not None:
            del node.body[0]
