"""Writes an archive of exported programs, and the ops' schemas, with the release that Python imports.

    cd RELEASE && PYTHONPATH=. python path/to/write_programs.py programs-COMMIT.tar.xz

An archive is written once and never again. A release that adds an op or an option adds an archive.
"""

import io
import sys
import tarfile
import tempfile
from functools import partial

import torch
import torch.distributed as dist
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

import attention
import fused_softmax
from fused_softmax.runtime.pytorch.op import Op
from tests.transforms.functions import FUNCTIONS, labels, with_gradients

# Each reaches an op that only a backward pass calls.
DIFFERENTIATED = [
    "softmax",
    "logsumexp",
    "cross_entropy mean",
    "linear_cross_entropy none",
    "kl_divergence",
    "kl_divergence of hidden states",
    "flash",
    "weights",
]
# Each reaches the op `objective_gradients`.
WITH_TANGENTS = ["cross_entropy mean", "kl_divergence of hidden states"]


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def paged_append(q, pool, k, v, angles, table, lengths):
    rotary = dict(rotary_cos=angles.cos(), rotary_sin=angles.sin())
    out = attention.flash_attn_with_kvcache(
        q, *pool, k, v, **rotary, cache_seqlens=lengths, block_table=table, window_size=(5, 0)
    )
    return out, pool.clone()


def moved_rotary(q, caches, k, v, angles, starts):
    rotary = dict(rotary_cos=angles.cos(), rotary_sin=angles.sin(), rotary_seqlens=starts)
    return attention.flash_attn_with_kvcache(q, *caches, k, v, **rotary, cache_seqlens=2, causal=True)


def decode(q, k, v):
    return attention.flash_attn_with_kvcache(q, k, v, cache_seqlens=5, num_splits=2, return_lse=True)


def dropout(q, k, v, slopes):
    return attention.flash_attn_func(q, k, v, 0.25, softcap=3.0, alibi_slopes=slopes, return_attn_probs=True)


def sampled(logits, top_p):
    return fused_softmax.sample(logits, temperature=0.7, top_k=20, top_p=top_p, min_p=0.01)


def paged_selection(q, k, weights, edges, lengths, table, scales):
    paged = dict(cu_seqlens_q=edges, seqused_k=lengths, block_table=table, max_seqlen_k=12)
    return attention.select_keys(q, k, weights, 4, softmax_scale=0.5, key_scales=scales, **paged)


def second_derivative(function, q, k, v):
    slope = torch.func.grad(lambda q: function(q, k, v).sin().sum())
    return torch.func.grad(lambda q: slope(q).square().sum())(q)


def sharded_classes(x):
    return fused_softmax.cross_entropy(x, labels(x), group=dist.group.WORLD)


def calls():
    """Yields each program's name, function, arguments and dynamic shapes."""
    for name, function in FUNCTIONS.items():
        dynamic = [
            {axis: Dim.AUTO for axis, letter in enumerate(word) if letter in "bqk"}
            for word in function.shapes.split()
        ]
        yield name, function.ours, function.arguments(), (tuple(dynamic),)
    for name in DIFFERENTIATED:
        ours, arguments = FUNCTIONS[name].ours, FUNCTIONS[name].arguments()
        graph = make_fx(lambda *x, ours=ours: with_gradients(ours, x))(*arguments)
        yield f"gradients of {name}", graph, arguments, None
    for name in WITH_TANGENTS:
        ours, arguments = FUNCTIONS[name].ours, FUNCTIONS[name].arguments()
        graph = make_fx(lambda *x, ours=ours: torch.func.jvp(ours, x, x))(*arguments)
        yield f"tangents of {name}", graph, arguments, None
    q, k, v = FUNCTIONS["flash"].arguments()
    second = make_fx(lambda q, k, v: second_derivative(FUNCTIONS["flash"].ours, q, k, v))(q, k, v)
    yield "second derivative of flash", second, [q, k, v], None
    pool, table = torch.randn(2, 4, 8, 2, 8), int32([[3, 0], [1, 2]])
    yield "paged append", paged_append, [q, pool, k, v, torch.randn(16, 2), table, int32([2, 9])], None
    caches = torch.randn(2, 2, 16, 2, 8)
    yield "moved rotary", moved_rotary, [q, caches, k, v, torch.randn(16, 2), int32([5, 0])], None
    indexer = [q[0], pool[0, :, :, 0], torch.randn(5, 4), int32([0, 1, 5]), int32([3, 9]), table]
    yield "paged selection", paged_selection, [*indexer, torch.rand(4, 8)], None
    yield "decode", decode, [q, k, v], None
    yield "chunks", partial(attention.flash_attn_func, attention_chunk=2), [q, k, v], None
    yield "dropout", dropout, [q, k, v, torch.rand(4)], None
    yield "sample", sampled, [torch.randn(5, 70), torch.rand(5)], None
    yield "sharded classes", sharded_classes, [torch.randn(5, 7)], None


def exported(function, arguments, dynamic):
    program = torch.export.export(Module(function), tuple(arguments), dynamic_shapes=dynamic)
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)  # it has local paths
    file = io.BytesIO()
    torch.export.save(program, file)
    return file.getvalue()


def add(archive, name, content):
    member = tarfile.TarInfo(name)
    member.size = len(content)
    archive.addfile(member, io.BytesIO(content))


def main(path):
    torch.manual_seed(0)
    results = {}
    with tarfile.open(path, "x:xz") as archive:
        for name, function, arguments, dynamic in calls():
            add(archive, f"{name}.pt2", exported(function, arguments, dynamic))
            torch.manual_seed(0)
            results[name] = function(*(x.clone() for x in arguments))
        file = io.BytesIO()
        torch.save(results, file)
        add(archive, "results.pt", file.getvalue())
        ops = [getattr(torch.ops.fused_softmax, name).default for name in (*Op.by_name, "refuse")]
        add(archive, "schemas.txt", "\n".join(str(op._schema) for op in ops).encode())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("gloo", f"file://{folder}/store", world_size=1, rank=0)
        main(sys.argv[1])
        dist.destroy_process_group()
