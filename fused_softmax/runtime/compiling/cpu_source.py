"""Translates a TileLang program for the CPU, into a threaded C++ library with one entry point.

TileLang lowers the program to loops over flat arrays. The C++ is printed here and not by TileLang, whose
printer knows neither OpenMP's pragmas nor scratch memory, and reuses a temporary after its array has changed.
"""

import math
from typing import Any

from tilelang import tvm

from fused_softmax.runtime.compiling.cpp_expressions import (
    ExpressionPrinter,
    UnsupportedOnCpu,
    c_type,
    call_name,
    nodes_in,
)
from fused_softmax.runtime.compiling.cpp_writer import CppWriter, without_parentheses
from fused_softmax.runtime.compiling.lowering import SIMD_COUNTER, lower_for_cpu
from fused_softmax.runtime.compiling.records import CpuTranslation
from fused_softmax.runtime.spec import OpenMpSchedule, Prebuilt, Spec

tirx = tvm.tirx

_MAX_STACK_ELEMENTS = 256  # a larger array could overflow a thread's stack
# Under a dynamic schedule. Threads that claimed small tasks one by one would spend their time on the counter.
_CLAIMS_PER_THREAD = 64

_LIBRARY = """\
#include <omp.h>

#include "primitives.h"

__attribute__((noinline)) static int32_t {name}({parameters}) {{
{body}
}}

extern "C" void entry(const Word* words, void* const* addresses, int threads) {{
  const auto work = [&] {{ {name}({arguments}); }};
  if (threads == 1) return work();  // starting a team of one takes as long as a small kernel
#pragma omp parallel num_threads(threads)
  work();
}}
"""


def translate(spec: Spec) -> CpuTranslation:
    func = spec.build()
    scalars = [parameter for parameter in func.params if parameter not in func.buffer_map]
    tensors = [func.buffer_map[parameter] for parameter in func.params if parameter in func.buffer_map]
    words = [*scalars, *(word for tensor in tensors for word in (*tensor.shape, *tensor.strides))]

    # Where `entry` finds each variable. Lowering replaces the variables, and keeps their names.
    places = {tensor.data.name: f"addresses[{index}]" for index, tensor in enumerate(tensors)}
    for index, word in enumerate(words):
        if isinstance(word, tirx.Var):
            places[word.name] = f"words[{index}].{'real' if _is_real(word) else 'integer'}"

    kernel = lower_for_cpu(func, lean=not isinstance(spec, Prebuilt))
    printer = _FunctionPrinter(spec.schedule)
    parameters = [printer.parameter(each) for each in kernel.params]
    source = _LIBRARY.format(
        name=kernel.attrs["global_symbol"],
        parameters=", ".join(parameters),
        body=printer.body(kernel.body),
        arguments=", ".join(f"({_parameter_type(each)}){places[each.name]}" for each in kernel.params),
    )
    return CpuTranslation(
        source=source,
        word_format="".join("d" if _is_real(word) else "q" for word in words),
        scalars=[scalar.name for scalar in scalars],
        tensors=[tensor.name for tensor in tensors],
    )


class _FunctionPrinter:
    """Prints the statements of a kernel, whose one outermost loop is over its tasks."""

    def __init__(self, schedule: OpenMpSchedule) -> None:
        self._schedule = schedule
        self._writer = CppWriter()
        self._expressions = ExpressionPrinter(self._writer)
        self._loop_depth = 0
        self._task_loops = 0

    def parameter(self, variable: Any) -> str:
        name = self._expressions.declare(variable, array_of=_pointee(variable))
        return f"{_parameter_type(variable)} {name}"

    def body(self, statement: Any) -> str:
        self._statement(statement)
        if self._schedule != "serial" and self._task_loops != 1:  # every thread would run all of it
            raise RuntimeError("a CPU program must be one Kernel with a one-dimensional, run-time grid")
        return "\n".join(self._writer.lines)

    def _statement(self, node: Any) -> None:
        if isinstance(node, tirx.SeqStmt):
            for each in node.seq:
                self._statement(each)
        elif isinstance(node, tirx.AttrStmt):
            self._statement(node.body)
        elif isinstance(node, tirx.For):
            self._for(node)
        elif isinstance(node, tirx.While):
            self._while(node)
        elif isinstance(node, tirx.IfThenElse):
            self._if(node)
        elif isinstance(node, tirx.AllocBuffer):
            self._allocate(node.buffer)
        elif not isinstance(node, tirx.DeclBuffer):  # that is only a view
            self._simple_statement(node)
            self._writer.forget(_arrays_written_by(node))

    def _simple_statement(self, node: Any) -> None:
        if isinstance(node, tirx.Bind):
            self._expressions.bind(node.var, node.value)
        elif isinstance(node, tirx.BufferStore):
            value = self._expressions.code(node.value)
            self._writer.line(f"{self._expressions.element(node)} = {value};")
        elif not isinstance(node, tirx.Evaluate):
            raise UnsupportedOnCpu(type(node).__name__)
        elif not isinstance(node.value, tirx.IntImm):  # TIR's empty statement evaluates 0
            self._writer.line(f"{self._expressions.code(node.value)};")

    def _allocate(self, buffer: Any) -> None:
        name = self._expressions.declare(buffer.data, array_of=buffer.dtype)
        size = math.prod(int(extent) for extent in buffer.shape)
        if size <= _MAX_STACK_ELEMENTS:
            self._writer.line(f"alignas(64) {c_type(buffer.dtype)} {name}[{size}];")
        else:
            self._writer.line(f"SCRATCH({c_type(buffer.dtype)}, {name}, {size});")

    def _for(self, loop: Any) -> None:
        code = self._expressions.code
        starts_at_zero = isinstance(loop.min, tirx.IntImm) and loop.min.value == 0
        start = code(loop.min)
        stop = code(loop.extent if starts_at_zero else tvm.arith.Analyzer().simplify(loop.min + loop.extent))
        counter = self._expressions.declare(loop.loop_var)
        advance = f"++{counter}" if loop.step is None else f"{counter} += {code(loop.step)}"

        if self._loop_depth == 0 and self._schedule != "serial":
            self._share_tasks(stop)
        elif loop.loop_var.name == SIMD_COUNTER:
            self._writer.pragma("omp simd")
        self._writer.forget(_arrays_written_by(loop.body))  # an earlier step may have written them
        header = f"for ({c_type(loop.loop_var.dtype)} {counter} = {start}; {counter} < {stop}; {advance}) {{"
        with self._writer.block(header):
            self._loop_depth += 1
            self._statement(loop.body)
            self._loop_depth -= 1

    def _share_tasks(self, count: str) -> None:
        self._task_loops += 1
        if self._schedule == "dynamic":
            chunk = f"1 + ({count}) / ({_CLAIMS_PER_THREAD} * omp_get_num_threads())"
            self._writer.pragma(f"omp for schedule(dynamic, {chunk}) nowait")
        else:
            self._writer.pragma("omp for schedule(static) nowait")

    def _while(self, loop: Any) -> None:
        self._writer.forget(_arrays_written_by(loop.body))
        with self._writer.block("while (1) {"):  # the condition's temporaries are computed in every step
            self._writer.line(f"if (!({self._expressions.code(loop.condition)})) {{ break; }}")
            self._statement(loop.body)

    def _if(self, node: Any) -> None:
        condition = without_parentheses(self._expressions.code(node.condition))
        has_else = node.else_case is not None
        with self._writer.block(f"if ({condition}) {{", closing=None if has_else else "}"):
            self._statement(node.then_case)
        if has_else:
            with self._writer.block("} else {"):
                self._statement(node.else_case)


def _arrays_written_by(statement: Any) -> set[Any]:
    """Returns the arrays that a statement stores to, or hands to a function, by their TIR variables."""
    arrays = set()
    for node in nodes_in(statement):
        if isinstance(node, tirx.BufferStore):
            arrays.add(node.buffer.data)
        elif isinstance(node, tirx.Call) and call_name(node) == "address_of":
            arrays.add(node.args[0].buffer.data)
        elif isinstance(node, tirx.Call):
            arrays.update(each for each in node.args if isinstance(each, tirx.Var))
    return arrays


def _pointee(variable: Any) -> object:
    """Returns the dtype of the elements that a parameter points to, or None for a scalar."""
    return variable.type_annotation.element_type.dtype if variable.dtype == "handle" else None


def _parameter_type(variable: Any) -> str:
    pointee = _pointee(variable)
    return c_type(variable.dtype) if pointee is None else f"{c_type(pointee)}*"


def _is_real(word: Any) -> bool:
    return str(word.dtype).startswith("float")
