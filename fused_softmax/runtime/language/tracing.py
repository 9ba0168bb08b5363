"""Hooks into TileLang's tracer: programs with optional parameters, and the control flow around a call."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import tilelang.language as T
from tilelang import tvm
from tilelang.language.eager.builder import Builder
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script.builder import frame as frames

Expr = Any  # a TIR expression, or a Python number in its place
Buffer = Any
PrimFunc = Any


def program(
    parameters: Mapping[str, Any],
    options: Mapping[str, Any] | None = None,
    first_notes: Mapping[Any, Any] | None = None,
) -> Callable[[Callable[[Any], None]], PrimFunc]:
    """Like `T.prim_func`, with the parameters given as data. The body gets them as one namespace.

    `options` are TileLang's pass settings.
    """

    def trace(body: Callable[[Any], None]) -> PrimFunc:
        builder = Builder()
        with builder.prim_func(body.__name__):
            notes().update(first_notes or {})
            args = {name: builder.arg(name, kind) for name, kind in parameters.items()}
            sizes = [
                size
                for arg in args.values()
                for size in getattr(arg, "shape", ())
                if isinstance(size, tirx.Var)
            ]
            names = [*args.items(), *((size.name, size) for size in sizes)]
            T.macro(body)(SimpleNamespace(**args))
            for name, value in names:  # a macro renames whatever it assigns to a Python variable
                IRBuilder.name(name, value)
        return builder.get().with_attr("tilelang_pass_configs", dict(options or {}))

    return trace


def notes() -> dict[Any, Any]:
    """Where blocks keep what they know about the program that is being traced."""
    return vars(Builder.current()).setdefault("_fused_softmax_notes", {})


def constant(value: Expr) -> int | None:
    """An integer expression's value, if it is known when the kernel is built."""
    simplest = value if isinstance(value, int) else tvm.arith.Analyzer().simplify(_inline_bindings(value))
    return int(simplest) if isinstance(simplest, int | tirx.IntImm) else None


def settled(value: Expr) -> Expr:
    """A value, computed once. TileLang would copy its formula into every use, and slowly simplify each."""
    return value if isinstance(value, int) else variable(value)


def variable(value: Expr) -> Expr:
    """A run-time variable, which `assign` changes."""
    return T.alloc_var(getattr(value, "dtype", "int32"), init=value)[0]


def assign(target: Expr, value: Expr) -> None:
    T.buffer_store(target.buffer, value, list(target.indices))


def rolled(count: Expr) -> Any:
    """A loop that the compiler does not unroll, where that would spill."""
    return T.unroll(count, unroll_factor=1)


@contextmanager
def when(condition: Expr) -> Iterator[None]:
    """A run-time `if`, for code that is plain Python rather than a macro.

    It tests once. Without the `else`, TileLang would test again before each statement.
    """
    if condition is True:
        yield
        return
    branches = notes().setdefault(when, [])  # TileLang's tracer knows only those of its macros
    with (branch := T.If(condition)):
        with T.Then():
            branches.append(branch.condition)
            yield
            branches.pop()
        with T.Else():
            T.evaluate(T.call_extern("handle", "(void)sizeof", 0))


def each_lane(count: Expr) -> Any:
    """A loop of a CPU program whose steps are independent. cpu_source.py has it vectorised, by its name."""
    loop = T.serial(count)
    IRBuilder.name("lane", loop.vars[0])
    return loop


def paths_by_thread() -> list[tuple[str, ...] | None]:
    """For each thread of the block, the thread-dependent conditions under which it reaches this point.

    Threads with equal entries arrive together, and one with None never arrives. Conditions on
    values held in memory or registers look equal for all threads; only a run can judge those.
    """
    thread = T.get_thread_binding()
    conditions = [c for c in map(_inline_bindings, _enclosing_conditions()) if _mentions(c, thread)]
    analyzer = tvm.arith.Analyzer()

    def path(index: int) -> tuple[str, ...] | None:
        at_thread = {thread: tirx.const(index, thread.dtype)}
        values = [analyzer.simplify(tirx.stmt_functor.substitute(c, at_thread)) for c in conditions]
        if any(isinstance(value, tirx.IntImm) and value.value <= 0 for value in values):
            return None
        return tuple(map(str, values))

    return [path(index) for index in range(T.get_thread_extent())]


def depends_on_thread(value: Expr) -> bool:
    """Whether the thread's index is in a value's formula. What a variable or memory holds is not followed."""
    return isinstance(value, tirx.PrimExpr) and _mentions(_inline_bindings(value), T.get_thread_binding())


def threads_here() -> int:
    """All of the block's threads, or inside `if thread < count` that many."""
    arriving = [thread for thread, path in enumerate(paths_by_thread()) if path is not None]
    return len(arriving) if arriving and arriving[-1] < len(arriving) else T.get_thread_extent()


def _enclosing_conditions() -> Iterator[Expr]:
    yield from notes().get(when, ())
    stack = Builder.current().frames
    for outer, inner in zip(stack, [*stack[1:], None], strict=True):
        if isinstance(outer, frames.IfFrame):
            yield tirx.Not(outer.condition) if isinstance(inner, frames.ElseFrame) else outer.condition
        elif isinstance(outer, frames.WhileFrame):
            yield outer.condition
        elif isinstance(outer, frames.ForFrame):
            yield from (domain.extent for domain in outer.doms)


def _variables(expr: Expr) -> list[Any]:
    found: list[Any] = []
    tirx.stmt_functor.post_order_visit(
        expr, lambda node: found.append(node) if isinstance(node, tirx.Var) else None
    )
    return found


def _mentions(expr: Expr, variable: Any) -> bool:
    return any(variable.same_as(other) for other in _variables(expr))


def _inline_bindings(expr: Expr) -> Expr:
    bound = {v: _inline_bindings(T.get_let_value(v)) for v in _variables(expr) if T.has_let_value(v)}
    return tirx.stmt_functor.substitute(expr, bound)
