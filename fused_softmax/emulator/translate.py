"""Turns a TileLang program into PTX, plus a JSON account of what its host code does before a launch."""

import re
from typing import Any

from tilelang.contrib import nvcc
from tvm import tirx

from fused_softmax.emulator.errors import EmulationError
from fused_softmax.runtime.cache import cached_bytes, digest
from fused_softmax.runtime.lowering import check_nvcc_can_run, cuda_options, lower_for_cuda, toolchain


def translate(func: Any, arch: str) -> dict[str, Any]:
    check_nvcc_can_run()
    options = cuda_options(func)
    # Line directives make the PTX refer to the Python source.
    lowered = lower_for_cuda(func, arch, {**options, "tl.emit_line_directives": True})
    # TileLang's runtime makes launch attributes of a kernel's tags, and of two attributes read here.
    kernels = {name.name_hint: kernel.attrs for name, kernel in lowered.device_mod.functions.items()}
    if any(attributes.get("use_cooperative_groups") for attributes in kernels.values()):
        raise EmulationError("unsupported: the launch attribute of a cooperative launch")
    source = _with_plain_paths(lowered.kernel_source)
    flags = nvcc.default_compile_options(list(options["tl.device_compile_flags"]))
    flags += ["--use_fast_math"] if options.get("tl.enable_fast_math") else []
    ptx = cached_bytes(
        f"{digest(source, arch, flags, toolchain())}.ptx",
        lambda: bytes(nvcc.compile_cuda(source, "ptx", [f"-arch={arch}"], flags)),
    )
    describe = _Describer()
    (host,) = lowered.host_mod.functions.values()
    return {
        "ptx": ptx.decode(),
        "parameters": [describe.parameter(func.buffer_map.get(p, p)) for p in func.params],
        "calls": describe.calls(host.body),
        "launch_tags": {
            name: [str(tag) for tag in attributes["tirx.kernel_launch_params"]]
            for name, attributes in kernels.items()
        },
        "programmatic": [name for name, attributes in kernels.items() if attributes.get("has_cuda_pdl_sync")],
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

    def calls(self, body: Any) -> list[list[Any]]:
        found = []

        def visit(node: Any) -> None:
            if isinstance(node, tirx.For | tirx.While | tirx.IfThenElse) and self.calls(
                getattr(node, "body", None) or node.then_case
            ):
                raise EmulationError("unsupported: a launch inside a loop or a branch of the host code")
            if isinstance(node, tirx.Call) and node.op.name.endswith("tvm_call_packed"):
                name, *arguments = node.args
                if name.value != "__tvm_set_device":
                    found.append([name.value, *map(self.expression, arguments)])

        tirx.stmt_functor.post_order_visit(body, visit)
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
