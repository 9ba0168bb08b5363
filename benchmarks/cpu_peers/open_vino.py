"""OpenVINO's operators, each as a model of one node with fixed shapes, compiled for latency."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.cpu_peers.problems import Attention, Softmax
from benchmarks.side_process import Prepared

# OpenVINO imports its model converter if it can, and the converter reports that to a server.
sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]

import openvino  # noqa: E402
from openvino import opset13  # noqa: E402

_TYPES = {torch.float32: openvino.Type.f32, torch.bfloat16: openvino.Type.bf16}


def attention(problem: Attention, dtype: torch.dtype) -> Prepared:
    sdpa = partial(opset13.scaled_dot_product_attention, causal=problem.causal)
    run, out = _compiled(sdpa, problem.tensors_by_head(dtype))
    return Prepared(run, lambda _: out.transpose(1, 2))


def softmax(problem: Softmax, dtype: torch.dtype) -> Prepared:
    run, out = _compiled(partial(opset13.softmax, axis=1), [problem.logits(dtype)])
    return Prepared(run, lambda _: out)


def _compiled(operator: Callable[..., Any], inputs: list[Tensor]) -> tuple[Callable[[], object], Tensor]:
    """Returns a call of `operator` on a request's own copy of `inputs`, and the tensor that it writes."""
    dtype = inputs[0].dtype
    parameters = [opset13.parameter(list(x.shape), _TYPES[dtype]) for x in inputs]
    options = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": _TYPES[dtype],  # or float32 would run in bfloat16 where that is fast
    }
    model = openvino.Core().compile_model(openvino.Model(operator(*parameters), parameters), "CPU", options)
    request = model.create_infer_request()
    for own, x in zip(request.input_tensors, inputs, strict=True):
        torch.from_numpy(own.data).view(dtype).copy_(x)  # NumPy shows bfloat16's bits as float16
    out = torch.from_numpy(request.get_output_tensor().data).view(dtype)
    return partial(request.infer, share_outputs=True), out
