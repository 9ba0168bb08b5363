"""Turns a TileLang program into CUDA source, and its host code into JSON."""

import re
import shlex
from typing import Any

import tilelang  # noqa: F401 (it puts tvm on the path)
from tvm import tirx

from fused_softmax.runtime.compiling.lowering import cuda_options, lower_for_cuda
from fused_softmax.runtime.spec import Prebuilt, Spec


def translate(spec: Spec, arch: str) -> dict[str, Any]:
    func = spec.build()
    options = cuda_options(func)
    is_ours = not isinstance(spec, Prebuilt)
    # Line directives make the emulator, compute-sanitizer and profilers point to the Python source.
    lowered = lower_for_cuda(func, arch, {**options, "tl.emit_line_directives": True}, lean=is_ours)
    source = _with_plain_paths(lowered.kernel_source)
    if is_ours:
        source = '#include "prelude.h"\n' + re.sub(r"^#include .*\n", "", source, flags=re.MULTILINE)
    else:
        source = f"#include <tl_templates/cuda/nvrtc_std.h>\n{source}"
    flags = [flag for text in options["tl.device_compile_flags"] for flag in shlex.split(str(text))]
    if options.get("tl.enable_fast_math"):
        flags.append("--use_fast_math")
    describe = _Describer()
    (host,) = lowered.host_mod.functions.values()
    return {
        "source": source,
        "flags": flags,
        "parameters": [describe.parameter(func.buffer_map.get(p, p)) for p in func.params],
        "calls": describe.calls(host.body),
        "kernels": {
            name.name_hint: _launch(each.attrs) for name, each in lowered.device_mod.functions.items()
        },
    }


def _launch(attributes: Any) -> dict[str, Any]:
    """The tags name the last operands of the kernel's call."""
    return {
        "tags": [str(tag) for tag in attributes["tirx.kernel_launch_params"]],
        "programmatic": bool(attributes.get("has_cuda_pdl_sync")),
        "cooperative": bool(attributes.get("use_cooperative_groups")),
    }


def _with_plain_paths(source: str) -> str:
    """Sanitises #line paths. TileLang does not escape a line break, so what follows would be compiled."""

    def plain(directive: re.Match[str]) -> str:
        return directive[1] + re.sub(r"[^\w ./-]", "_", directive[2], flags=re.ASCII)

    return re.sub(r'^(#line \d+ ")((?:[^"\\]|\\.)*)', plain, source, flags=re.MULTILINE | re.DOTALL)


class _Describer:
    """Writes TIR as JSON. An expression becomes [operator, dtype, *operands]."""

    def __init__(self) -> None:
        self._variables: dict[Any, str] = {}

    def parameter(self, parameter: Any) -> dict[str, Any]:
        if isinstance(parameter, tirx.Var):
            return {"name": parameter.name, "value": self.expression(parameter)}
        return {
            "name": parameter.name,
            "dtype": str(parameter.dtype),
            "value": self.expression(parameter.data),
            "shape": [self.expression(extent) for extent in parameter.shape],
            "strides": [self.expression(stride) for stride in parameter.strides],
        }

    def calls(self, node: Any) -> list[list[Any]]:
        """The statement's launches and tensor maps, in order, inside the loops and branches that hold them.

        Each is [function, *operands], ["for", variable, start, extent, step, calls] or
        ["if", condition, calls, other calls].
        """
        if isinstance(node, tirx.SeqStmt):
            return [call for statement in node.seq for call in self.calls(statement)]
        if isinstance(node, tirx.AttrStmt):
            return self.calls(node.body)
        if isinstance(node, tirx.For):
            body = self.calls(node.body)
            step = tirx.const(1) if node.step is None else node.step
            header = map(self.expression, (node.loop_var, node.min, node.extent, step))
            return [["for", *header, body]] if body else []
        if isinstance(node, tirx.IfThenElse):
            branches = [self.calls(node.then_case), self.calls(node.else_case)]
            return [["if", self.expression(node.condition), *branches]] if any(branches) else []
        if isinstance(node, tirx.While):
            return [["a while loop"]] if self.calls(node.body) else []
        return [] if node is None else self._packed_calls(node)

    def _packed_calls(self, statement: Any) -> list[list[Any]]:
        found: list[list[Any]] = []

        def visit(node: Any) -> None:
            if isinstance(node, tirx.Call) and node.op.name.endswith("tvm_call_packed"):
                name, *arguments = node.args
                if name.value != "__tvm_set_device":
                    found.append([name.value, *map(self.expression, arguments)])

        tirx.stmt_functor.post_order_visit(statement, visit)
        return found

    def expression(self, expr: Any) -> list[Any]:
        operator, dtype = type(expr).__name__, str(expr.dtype)
        if isinstance(expr, tirx.IntImm | tirx.FloatImm):
            return ["Constant", dtype, expr.value]
        if isinstance(expr, tirx.Var):
            return ["Var", dtype, self._variables.setdefault(expr, f"{expr.name}#{len(self._variables)}")]
        if isinstance(expr, tirx.Call):
            return [expr.op.name.rpartition(".")[2], dtype, *map(self.expression, expr.args)]
        fields = ("condition", "true_value", "false_value", "value", "a", "b")
        return [
            operator,
            dtype,
            *(self.expression(getattr(expr, name)) for name in fields if hasattr(expr, name)),
        ]
