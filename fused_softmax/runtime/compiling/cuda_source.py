"""Translates a TileLang program for a GPU: its kernels into CUDA source, and its host code into records."""

import re
import shlex
from typing import Any

import tilelang  # noqa: F401 (it puts tvm on the path)
from tvm import tirx

from fused_softmax.runtime.compiling import records
from fused_softmax.runtime.compiling.lowering import cuda_options, lower_for_cuda
from fused_softmax.runtime.spec import Prebuilt, Spec

_ENCODE_TENSOR_MAP = "__tvm_tensormap_create_tiled"
_SET_DEVICE = "__tvm_set_device"  # our launcher follows the tensors' device instead
# The fields in which TIR's expression nodes keep their operands, in order.
_OPERAND_FIELDS = ("condition", "true_value", "false_value", "value", "a", "b")


def translate(spec: Spec, arch: str) -> records.CudaTranslation:
    func = spec.build()
    options = cuda_options(func)
    is_ours = not isinstance(spec, Prebuilt)
    # Line directives make the emulator, compute-sanitizer and profilers point to the Python source.
    lowered = lower_for_cuda(func, arch, {**options, "tl.emit_line_directives": True}, lean=is_ours)

    source = _with_safe_paths(lowered.kernel_source)
    if is_ours:
        source = '#include "prelude.h"\n' + re.sub(r"^#include .*\n", "", source, flags=re.MULTILINE)
    else:
        # TileLang spells a 16-bit infinity with the standard library, which NVRTC lacks.
        source = re.sub(r"\bstd(::numeric_limits<(half|bfloat16)_t>)", r"cutlass::platform\1", source)
        source = f"#include <tl_templates/cuda/nvrtc_std.h>\n{source}"

    flags = [flag for text in options["tl.device_compile_flags"] for flag in shlex.split(str(text))]
    if options.get("tl.enable_fast_math"):
        flags.append("--use_fast_math")

    reader = HostCodeReader(lowered.device_mod)
    parameters = reader.parameters(func)
    (host,) = lowered.host_mod.functions.values()
    return records.CudaTranslation(source, flags, parameters, reader.statements(host.body))


def _with_safe_paths(source: str) -> str:
    """Sanitises #line paths. TileLang does not escape a line break, so what follows would be compiled."""

    def sanitised(directive: re.Match[str]) -> str:
        return directive[1] + re.sub(r"[^\w ./-]", "_", directive[2], flags=re.ASCII)

    return re.sub(r'^(#line \d+ ")((?:[^"\\]|\\.)*)', sanitised, source, flags=re.MULTILINE | re.DOTALL)


class HostCodeReader:
    """Converts the host's TIR to records. It keeps launches and tensor maps, and the control flow to them."""

    def __init__(self, device_module: Any) -> None:
        self._kernels = {name.name_hint: kernel for name, kernel in device_module.functions.items()}
        self._variables: dict[Any, records.Variable] = {}

    def parameters(self, func: Any) -> list[records.ScalarParameter | records.TensorParameter]:
        return [self._parameter(func.buffer_map.get(each, each)) for each in func.params]

    def _parameter(self, parameter: Any) -> records.ScalarParameter | records.TensorParameter:
        if isinstance(parameter, tirx.Var):
            return records.ScalarParameter(parameter.name, self._variable(parameter))
        return records.TensorParameter(
            name=parameter.name,
            dtype=str(parameter.dtype),
            address=self._variable(parameter.data),
            shape=self._expressions(parameter.shape),
            strides=self._expressions(parameter.strides),
        )

    def statements(self, node: Any) -> list[records.Statement]:
        if node is None:
            return []
        if isinstance(node, tirx.SeqStmt):
            return [each for statement in node.seq for each in self.statements(statement)]
        if isinstance(node, tirx.AttrStmt):
            return self.statements(node.body)
        if isinstance(node, tirx.For):
            return self._loop(node)
        if isinstance(node, tirx.IfThenElse):
            return self._branch(node)
        if isinstance(node, tirx.While):
            return [records.Unsupported("a while loop")] if self.statements(node.body) else []
        return self._calls_in(node)

    def _loop(self, node: Any) -> list[records.Statement]:
        body = self.statements(node.body)
        if not body:
            return []
        step = tirx.const(1) if node.step is None else node.step
        start, extent, step = self._expressions([node.min, node.extent, step])
        return [records.Loop(self._variable(node.loop_var), start, extent, step, body)]

    def _branch(self, node: Any) -> list[records.Statement]:
        then = self.statements(node.then_case)
        otherwise = self.statements(node.else_case)
        if not then and not otherwise:
            return []
        return [records.Branch(self._expression(node.condition), then, otherwise)]

    def _calls_in(self, statement: Any) -> list[records.Statement]:
        found = []

        def visit(node: Any) -> None:
            if isinstance(node, tirx.Call) and node.op.name.endswith("tvm_call_packed"):
                name, *operands = node.args
                if name.value != _SET_DEVICE:
                    found.append(self._call(name.value, operands))

        tirx.stmt_functor.post_order_visit(statement, visit)
        return found

    def _call(self, name: str, operands: list[Any]) -> records.Statement:
        if name == _ENCODE_TENSOR_MAP:
            variable, *arguments = operands
            return records.EncodeTensorMap(self._variable(variable), self._expressions(arguments))
        if name not in self._kernels:
            return records.Unsupported(name)

        # A launch's last operands are its attributes, which the kernel's tags name.
        settings = self._kernels[name].attrs
        tags = [str(tag) for tag in settings["tirx.kernel_launch_params"]]
        values = self._expressions(operands)
        count = len(values) - len(tags)
        return records.LaunchKernel(
            kernel=name,
            arguments=values[:count],
            attributes=[records.LaunchAttribute(*each) for each in zip(tags, values[count:], strict=True)],
            programmatic=bool(settings.get("has_cuda_pdl_sync")),
            cooperative=bool(settings.get("use_cooperative_groups")),
        )

    def _expressions(self, nodes: Any) -> list[records.Expression]:
        return [self._expression(node) for node in nodes]

    def _expression(self, node: Any) -> records.Expression:
        dtype = str(node.dtype)
        if isinstance(node, tirx.IntImm | tirx.FloatImm):
            return records.Constant(dtype, node.value)
        if isinstance(node, tirx.Var):
            return self._variable(node)
        if isinstance(node, tirx.Call):
            return records.Operation(dtype, node.op.name.rpartition(".")[2], self._expressions(node.args))
        operands = [getattr(node, field) for field in _OPERAND_FIELDS if hasattr(node, field)]
        return records.Operation(dtype, type(node).__name__, self._expressions(operands))

    def _variable(self, node: Any) -> records.Variable:
        if node not in self._variables:  # TIR's variables may share a name
            self._variables[node] = records.Variable(str(node.dtype), f"{node.name}#{len(self._variables)}")
        return self._variables[node]
