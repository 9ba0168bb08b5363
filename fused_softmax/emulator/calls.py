"""Inlines the calls of a PTX module, so that the machine needs no stack. CUDA's float64 `pow` is a call."""

import re

_FUNCTION = re.compile(r"\.func\s+(?:\(([^)]*)\)\s*)?([\w$]+)\s*\(([^)]*)\)\s*\{")
_CALL = re.compile(r"(@\S+\s+)?\bcall(?:\.uni)?\s+(?:\(([^)]*)\),\s*)?([\w$]+),\s*\(([^)]*)\);")
_SCALAR = re.compile(r"\.param\s+\.b(?:32|64)\s+([\w$]+)(?=\s*(?:[,;]|$))")
_TRANSFER = re.compile(r"\b(ld|st)\.param(\.[busf](?:32|64))\s+(?:(\S+),\s*)?\[([\w$]+)(?:\+0)?\]")


def inline_calls(body: str, module: str) -> str:
    """Returns a kernel's body with each call replaced by the callee, whose parameters become registers.

    Guarded and recursive calls, and those with arrays, stay for the parser to refuse.
    """
    functions = {header[2]: header for header in _FUNCTION.finditer(module)}

    def expand(code: str, own: list[str], callers: frozenset[str]) -> str:
        def inline(call: re.Match[str]) -> str:
            guard, target, name, arguments = call.groups()
            header = functions.get(name)
            if guard or name in callers or header is None or "[" in header[0]:
                return call[0]
            result, _, params = header.groups("")
            callee = _to_closing_brace(module[header.end() :])
            results = _SCALAR.findall(result)
            names = _SCALAR.findall(params)
            values = re.findall(r"[\w$]+", arguments)
            enter = [f".reg .b64 {each};" for each in results + names]
            enter += [f"mov.b64 {each}, {value};" for each, value in zip(names, values, strict=True)]
            callee = re.sub(r"\bret;", "bra $return;", expand(callee, results + names, callers | {name}))
            leave = [f"mov.b64 {target}, {each};" for each in results]
            return "\n".join(["{", *enter, callee, "$return:", *leave, "}"])

        return _CALL.sub(inline, _with_registers(code, own))

    return expand(body, [], frozenset()) if functions else body


def _to_closing_brace(code: str) -> str:
    depth = 1
    for brace in re.finditer("[{}]", code):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return code[: brace.start()]
    return code


def _with_registers(code: str, own: list[str]) -> str:
    """Turns scalar `.param` variables into registers: those that the code declares, and its `own`."""
    scalars = {*own, *_SCALAR.findall(code)}

    def move(transfer: re.Match[str]) -> str:
        op, kind, register, name = transfer.groups()
        if name not in scalars:
            return transfer[0]
        return f"mov{kind} {register}, {name}" if op == "ld" else f"mov{kind} {name}"

    return _TRANSFER.sub(move, _SCALAR.sub(r".reg .b64 \1", code))
