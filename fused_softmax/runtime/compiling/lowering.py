"""Runs TileLang's lowering passes on a program, the same way for real and for emulated devices."""

from collections.abc import Mapping
from typing import Any

import tilelang
from tilelang import tvm
from tilelang.backend.module import create_backend_context
from tilelang.engine.lower import lower_to_host_device_ir

# A CPU loop whose counter has this name gets `omp simd`. An annotation would keep TileLang from removing a
# loop of one step.
SIMD_COUNTER = "lane"


# Flushing denormals makes exp2 one instruction. Division and log stay exact, unlike under fast math.
_CUDA_OPTIONS = {"tl.device_compile_flags": ["-ftz=true"], "tl.disable_vectorize_256": True}
# CPU programs leave vectors to the SIMD header and to g++.
_CPU_OPTIONS = {"tirx.disable_vectorize": True}
# A pass that reasons about indices is slow even where it changes nothing. These, and seven of the
# simplifier's nine runs, take over half of the lowering, and do nothing to our kernels that a compiler won't.
_IDLE_PASSES = {
    "LegalizeNegativeIndex",  # this and the next are for features that no kernel of ours uses
    "ReducerPlanAndMaterialize",
    "RenormalizeSplitPattern",
    "RemoveNoOp",
    "HoistIfThenElse",
    "PlanAndUpdateBufferAllocationLocation",  # it only reorders declarations, and takes seconds for many
}
# These take a third of the rest, and have no work unless the program leaves a tile's layout to TileLang.
_TILE_PASSES = {"LayoutInference", "LowerTileOp"}
_SIMPLIFIED_AFTER = {"InjectAssumes", "RenormalizeSplitPattern"}  # at the start, and after vectorising


def cuda_target(arch: str) -> Any:
    return tvm.target.Target({"kind": "cuda", "arch": arch})


def cuda_options(func: Any) -> dict[str, Any]:
    return {**_CUDA_OPTIONS, **_own_options(func)}


def lower_for_cuda(func: Any, arch: str, options: Mapping[str, Any], lean: bool = False) -> Any:
    """Returns TileLang's artifact, with the CUDA source and the host's TIR.

    `lean` is for the library's own kernels, which are known to need none of the `_IDLE_PASSES`.
    """
    instruments = [_WithoutIdlePasses(func)] if lean else []
    target = cuda_target(arch)
    with _pass_context(options, instruments), target:
        return tilelang.lower(func, target=target, target_host="c")


def lower_for_cpu(func: Any, lean: bool) -> Any:
    """Returns the program's kernel as a `PrimFunc` of loops, flat arrays and C's operations.

    `lean` is for the library's own programs, which also check their own bounds.
    """
    options = {**_CPU_OPTIONS, "tl.disable_safe_memory_legalize": lean, **_own_options(func)}
    instruments = [_WithoutIdlePasses(func)] if lean else []
    target = tvm.target.Target("c")
    with _pass_context(options, instruments), target:
        _, kernels, *_ = lower_to_host_device_ir(func, create_backend_context(target, "c", "auto"))
        (kernel,) = tilelang.transform.LowerIntrin()(kernels).functions.values()
    return kernel


def _own_options(func: Any) -> dict[str, Any]:
    options = func.attrs.get("tilelang_pass_configs") or {}
    return {str(name): getattr(value, "value", value) for name, value in options.items()}


def _pass_context(options: Mapping[str, Any], instruments: list[Any]) -> Any:
    return tvm.transform.PassContext(opt_level=3, config=dict(options), instruments=instruments)


def _has_tiles(func: Any) -> bool:
    """Whether a program has an annotated layout, a fragment, a `T.Parallel` or an operation like `T.copy`."""
    found = []

    def visit(node: Any) -> None:
        if isinstance(node, tvm.tirx.Call):
            found.append(node.op.name.startswith("tl.tileop."))
        elif isinstance(node, tvm.tirx.For):
            found.append(node.kind == tvm.tirx.ForKind.PARALLEL)
        elif isinstance(node, tvm.tirx.SBlock):
            found.append("layout_map" in node.annotations)
            found.extend(buffer.scope() == "local.fragment" for buffer in node.alloc_buffers)

    tvm.tirx.stmt_functor.post_order_visit(func.body, visit)
    return any(found)


@tvm.ir.instrument.pass_instrument
class _WithoutIdlePasses:
    """TVM asks it before each pass whether to run that."""

    def __init__(self, func: Any) -> None:
        self.idle = _IDLE_PASSES if _has_tiles(func) else _IDLE_PASSES | _TILE_PASSES
        self.previous = ""

    def should_run(self, module: Any, info: Any) -> bool:
        name = str(info.name).rpartition(".")[2]
        previous = self.previous
        self.previous = name
        if name == "Simplify":
            return previous in _SIMPLIFIED_AFTER
        return name not in self.idle
