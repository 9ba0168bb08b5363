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

from fused_softmax.runtime.compiling.lowering import SIMD_COUNTER

Expr = Any  # a TIR expression, or a Python number in its place
Buffer = Any
PrimFunc = Any


def program(
    parameters: Mapping[str, Any],
    options: Mapping[str, Any] | None = None,
    first_notes: Mapping[Any, Any] | None = None,
) -> Callable[[Callable[[Any], None]], PrimFunc]:
    """Like `T.prim_func`, with the parameters given as data. The body gets them as one namespace.

    `options` are TileLang's pass settings, and `first_notes` are in `notes()` from the start.
    """

    def trace(body: Callable[[Any], None]) -> PrimFunc:
        builder = Builder()
        with builder.prim_func(body.__name__):
            notes().update(first_notes or {})
            args = {name: builder.arg(name, kind) for name, kind in parameters.items()}
            sizes = [size for arg in args.values() for size in getattr(arg, "shape", ())]
            names = list(args.items())
            names += [(size.name, size) for size in sizes if isinstance(size, tirx.Var)]
            T.macro(body)(SimpleNamespace(**args))
            for name, value in names:  # a macro renames whatever it assigns to a Python variable
                IRBuilder.name(name, value)
        return builder.get().with_attr("tilelang_pass_configs", dict(options or {}))

    return trace


def notes() -> dict[Any, Any]:
    """Returns the dictionary in which blocks keep what they know about the program that is being traced."""
    return vars(Builder.current()).setdefault("_fused_softmax_notes", {})


def constant(value: Expr) -> int | None:
    """Returns an integer expression's value if it is known when the kernel is built, and otherwise None."""
    if not isinstance(value, int):
        value = tvm.arith.Analyzer().simplify(_inline_bindings(value))
    return int(value) if isinstance(value, int | tirx.IntImm) else None


def settled(value: Expr) -> Expr:
    """Computes a value once, at this point of the kernel.

    TileLang would otherwise copy the value's formula into every use, and slowly simplify each copy.

    Args:
        value: A scalar expression, or a Python integer.

    Returns:
        An expression that reads the stored value. A Python integer is returned as it is.

    Example:
        return settled(mask.narrow(Span(top, top + TILE), Span(0, keys)).tiles(TILE).stop)
    """
    return value if isinstance(value, int) else variable(value)


def variable(value: Expr) -> Expr:
    """Returns a run-time variable that starts as `value`, and that `assign` changes."""
    return T.alloc_var(getattr(value, "dtype", "int32"), init=value)[0]


def assign(target: Expr, value: Expr) -> None:
    """Stores a value in a `variable`, or in an element of a buffer."""
    T.buffer_store(target.buffer, value, list(target.indices))


def rolled(count: Expr) -> Any:
    """Makes a loop that the compiler does not unroll.

    Use it where unrolling would keep several steps' values in registers at once, and spill.

    Args:
        count: The number of steps, as an integer or an integer expression.

    Returns:
        A TileLang loop over `range(count)`. Enter it by `for` in a kernel or macro, elsewhere by `with`.

    Example:
        for step in rolled(T.ceildiv(depth, 64)):
            pipeline.load(step, Tile(tensor, (0, step * 64)))
    """
    return T.unroll(count, unroll_factor=1)


@contextmanager
def when(condition: Expr) -> Iterator[None]:
    """Makes a run-time `if`, for code that is plain Python rather than a macro.

    In a function that TileLang does not rewrite, Python's own `if` would be decided when the kernel is
    built. The kernel tests the condition once, however many statements it guards.

    Args:
        condition: A boolean expression. With Python's True, the kernel gets the statements and no test.

    Returns:
        A context manager. The statements that are traced inside it run only where the condition holds.

    Example:
        with when(scores.leads_its_rows):
            maxima[scores.row(slot)] = row_max[slot]
    """
    if condition is True:
        yield
        return
    branches = notes().setdefault(when, [])  # TileLang's tracer knows only those of its macros
    branch = T.If(condition)
    with branch:
        with T.Then():
            branches.append(branch.condition)
            yield
            branches.pop()
        with T.Else():  # without it, TileLang would test again before each statement
            T.evaluate(T.call_extern("handle", "(void)sizeof", 0))


def each_lane(count: Expr) -> Any:
    """Makes a loop of a CPU program whose steps are independent, so that g++ vectorises it.

    Enter it by `with`. A macro's `for` renames the counter, and then it is an ordinary loop.
    """
    loop = T.serial(count)
    IRBuilder.name(SIMD_COUNTER, loop.vars[0])
    return loop


def paths_by_thread() -> list[tuple[str, ...] | None]:
    """Returns, per thread of the block, the thread-dependent conditions under which it gets here.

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
    """Returns how many threads get here: all of the block's, or inside `if thread < count` that many."""
    arriving = [thread for thread, path in enumerate(paths_by_thread()) if path is not None]
    are_the_first = bool(arriving) and arriving == list(range(len(arriving)))
    return len(arriving) if are_the_first else T.get_thread_extent()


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
    nodes: list[Any] = []
    tirx.stmt_functor.post_order_visit(expr, nodes.append)
    return [node for node in nodes if isinstance(node, tirx.Var)]


def _mentions(expr: Expr, variable: Any) -> bool:
    return any(variable.same_as(other) for other in _variables(expr))


def _inline_bindings(expr: Expr) -> Expr:
    bound = {v: _inline_bindings(T.get_let_value(v)) for v in _variables(expr) if T.has_let_value(v)}
    return tirx.stmt_functor.substitute(expr, bound)
