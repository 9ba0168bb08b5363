"""ONNX Runtime's operators, each as a model of one node, with its inputs and outputs bound beforehand."""

import os
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks.cpu_peers.problems import Attention, Softmax
from benchmarks.side_process import Prepared

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it must be set before the import, or usage is sent to Microsoft

import onnxruntime
from onnx import NodeProto, TensorProto, ValueInfoProto, helper

_CONTRIB = "com.microsoft"
_TYPES = {
    torch.float32: TensorProto.FLOAT,
    torch.bfloat16: TensorProto.BFLOAT16,
    torch.int32: TensorProto.INT32,
}


def multi_head_attention(problem: Attention, dtype: torch.dtype) -> Prepared:
    """K and V are given by head, which spares the operator two transposes."""
    q, k, v = problem.tensors(dtype)
    out = torch.empty_like(q)
    inputs = {"q": q.flatten(2), "k": k.transpose(1, 2).contiguous(), "v": v.transpose(1, 2).contiguous()}
    options = {"num_heads": problem.heads, "unidirectional": int(problem.causal)}
    node = helper.make_node("MultiHeadAttention", inputs, ["out"], domain=_CONTRIB, **options)
    return Prepared(_bound(node, inputs, {"out": out.flatten(2)}), lambda _: out)


def group_query_attention(problem: Attention, dtype: torch.dtype) -> Prepared:
    """The operator appends the queries' own keys and values to a cache, which it is given to do in place."""
    q, k, v = problem.tensors(dtype)
    out = torch.empty_like(q)
    k_cache, v_cache = (x.transpose(1, 2).float().contiguous() for x in (k, v))
    inputs = {
        "q": q.flatten(2),
        "k": k[:, -problem.queries :].flatten(2).contiguous(),
        "v": v[:, -problem.queries :].flatten(2).contiguous(),
        "past_k": k_cache,
        "past_v": v_cache,
        "last_key": torch.full((problem.batch,), problem.keys - 1, dtype=torch.int32),
        "keys": torch.tensor([problem.keys], dtype=torch.int32),
    }
    outputs = {"out": out.flatten(2), "present_k": k_cache, "present_v": v_cache}
    options = {"num_heads": problem.heads, "kv_num_heads": problem.heads, "causal": int(problem.causal)}
    node = helper.make_node("GroupQueryAttention", inputs, outputs, domain=_CONTRIB, **options)
    return Prepared(_bound(node, inputs, outputs), lambda _: out)


def softmax(problem: Softmax, dtype: torch.dtype) -> Prepared:
    logits = problem.logits(dtype)
    out = torch.empty_like(logits)
    node = helper.make_node("Softmax", ["logits"], ["out"], axis=-1)
    return Prepared(_bound(node, {"logits": logits}, {"out": out}), lambda _: out)


def _bound(node: NodeProto, inputs: dict[str, Tensor], outputs: dict[str, Tensor]) -> Callable[[], None]:
    """Returns a call that runs `node` on these contiguous tensors."""
    graph = helper.make_graph(
        _in_float32(node, inputs | outputs), node.op_type, _declared(inputs), _declared(outputs)
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_CONTRIB, 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    binding = session.io_binding()
    for bind, tensors in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
        for name, x in tensors.items():
            bind(name, "cpu", 0, _TYPES[x.dtype], x.shape, x.data_ptr())
    binding.tensors = inputs | outputs  # it has only their addresses, so keep them alive
    return partial(session.run_with_iobinding, binding)


def _in_float32(node: NodeProto, tensors: dict[str, Tensor]) -> list[NodeProto]:
    """Returns `node` between casts from and to bfloat16, for which these operators have no CPU kernels."""
    wide = {name: f"wide_{name}" for name, x in tensors.items() if x.dtype == torch.bfloat16}
    cast = partial(helper.make_node, "Cast")
    before = [cast([name], [wide[name]], to=TensorProto.FLOAT) for name in node.input if name in wide]
    after = [cast([wide[name]], [name], to=TensorProto.BFLOAT16) for name in node.output if name in wide]
    node.input[:] = [wide.get(name, name) for name in node.input]
    node.output[:] = [wide.get(name, name) for name in node.output]
    return [*before, node, *after]


def _declared(tensors: dict[str, Tensor]) -> list[ValueInfoProto]:
    return [helper.make_tensor_value_info(name, _TYPES[x.dtype], x.shape) for name, x in tensors.items()]
