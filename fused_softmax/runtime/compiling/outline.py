"""Reads a user's program before it is lowered: its parameters, and the kind of machine that it is for."""

from typing import Any

from tilelang import tvm

from fused_softmax.runtime.compiling.cpp_expressions import call_name, nodes_in
from fused_softmax.runtime.compiling.cuda_source import HostCodeReader
from fused_softmax.runtime.compiling.records import ProgramOutline

tirx = tvm.tirx

_CPU_SCOPES = {"local", "local.var"}  # shared memory and fragments are a GPU's


def outline_of(func: Any) -> ProgramOutline:
    if not isinstance(func, tirx.PrimFunc):
        raise TypeError(f"kernel must be a function decorated with T.prim_func, not {type(func).__name__}")
    nodes = nodes_in(func.body)
    blocks = [node for node in nodes if isinstance(node, tirx.SBlock)]
    options = {str(key): value for block in blocks for key, value in block.annotations.items()}  # `Kernel`'s
    has_clusters = "cluster_dims" in options
    scopes = {buffer.scope() for block in blocks for buffer in block.alloc_buffers}
    has_threads = "tl.launch_threads" in options or _reads_thread_index(nodes)
    return ProgramOutline(
        parameters=HostCodeReader(tvm.IRModule()).parameters(func),
        needs_gpu=has_threads or has_clusters or not scopes <= _CPU_SCOPES,
        has_clusters=has_clusters,
        cpu_threads=int(options.get("tl.cpu_num_threads", 1)) if _has_grid_to_share(func) else 1,
    )


def _reads_thread_index(nodes: list[Any]) -> bool:
    """Every `Kernel` binds a variable to each of the thread's indices, and a GPU's program may read them."""
    calls = [node for node in nodes if isinstance(node, tirx.Bind) and isinstance(node.value, tirx.Call)]
    indices = {node.var for node in calls if call_name(node.value) == "launch_thread_idx"}
    return any(node in indices for node in nodes if isinstance(node, tirx.Var))


def _has_grid_to_share(func: Any) -> bool:
    """Threads share the outermost loop. A grid of one has none, and they would share a loop inside it."""
    grid = func.body.block.body if isinstance(func.body, tirx.SBlockRealize) else func.body
    is_one_grid = isinstance(grid, tirx.For) and grid.thread_binding is not None
    return is_one_grid and not tvm.arith.Analyzer().can_prove(grid.extent <= 1)
