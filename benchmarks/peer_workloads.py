"""Attention and softmax beside the fastest libraries for CPUs. Every side has a process of its own."""

from collections.abc import Iterator
from functools import partial

from benchmarks.contest import Contest
from benchmarks.cpu_peers.problems import Attention, Softmax
from benchmarks.workload import OURS, PYTORCH, Entry, Setting
from fused_softmax.tools.timing import ROUNDS

ATTENTION_SIDES = {
    OURS: "benchmarks.cpu_peers.ours:attention",
    PYTORCH: "benchmarks.cpu_peers.pytorch:attention",
    "ONNX Runtime MHA": "benchmarks.cpu_peers.onnx_runtime:multi_head_attention",
    "ONNX Runtime GQA": "benchmarks.cpu_peers.onnx_runtime:group_query_attention",
    "OpenVINO": "benchmarks.cpu_peers.open_vino:attention",
    "zentorch": "benchmarks.cpu_peers.zen:attention",
    "vLLM": "benchmarks.cpu_peers.vllm_kernels:attention",
}
SOFTMAX_SIDES = {
    OURS: "benchmarks.cpu_peers.ours:softmax",
    PYTORCH: "benchmarks.cpu_peers.pytorch:softmax",
    "ONNX Runtime": "benchmarks.cpu_peers.onnx_runtime:softmax",
    "OpenVINO": "benchmarks.cpu_peers.open_vino:softmax",
}

_ATTENTION = [
    Attention(4, 12, 512, 512, 64),
    Attention(16, 12, 197, 197, 64),  # a ViT at 224 pixels
    Attention(16, 12, 256, 256, 64),  # the next round length
    Attention(4, 12, 577, 577, 64),  # a ViT at 384 pixels
    Attention(4, 12, 640, 640, 64),  # the next round length
    Attention(1, 4, 4096, 4096, 128),
    Attention(1, 8, 2048, 2048, 64, causal=True),
]
_DECODE = Attention(1, 8, 4, 8192, 128)
_SOFTMAX = [Softmax(4096, 1024), Softmax(128, 50257), Softmax(65536, 64)]
_SLOW_FLOPS = 1e10  # work of this size gets few rounds, since seven sides take seconds for each
_FEW_ROUNDS = 5


def contests(setting: Setting) -> Iterator[Entry]:
    if setting.on_gpu:
        return
    dtype = setting.dtype
    for each in _ATTENTION:
        flops = 4.0 * each.batch * each.heads * each.queries * each.keys * each.dim
        name = "attention"
        if each.causal:
            flops /= 2
            name = "attention, causal"
        rounds = _FEW_ROUNDS if flops > _SLOW_FLOPS else ROUNDS
        yield Entry(name, str(each), partial(Contest, each, dtype, ATTENTION_SIDES, flops, rounds=rounds))
    cache = 2 * _DECODE.batch * _DECODE.heads * _DECODE.keys * _DECODE.dim * dtype.itemsize
    yield Entry("decode", str(_DECODE), partial(Contest, _DECODE, dtype, ATTENTION_SIDES, bytes=cache))
    for rows in _SOFTMAX:
        moved = 2 * rows.rows * rows.columns * dtype.itemsize
        yield Entry("softmax", str(rows), partial(Contest, rows, dtype, SOFTMAX_SIDES, bytes=moved))
