"""Lowers a TileLang program to C++ or CUDA source, the same way for real and for emulated devices."""

from collections.abc import Mapping
from typing import Any

import tilelang
from tilelang import tvm

# Flushing denormals makes exp2 one instruction. Division and log stay exact, unlike under fast math.
_CUDA_OPTIONS = {"tl.device_compile_flags": ["-ftz=true"], "tl.disable_vectorize_256": True}
# CPU programs do their own bounds checks, and leave vectors to the SIMD header and to g++.
_CPU_OPTIONS = {"tl.disable_safe_memory_legalize": True, "tirx.disable_vectorize": True}
# A pass that reasons about indices is slow even where it changes nothing. These, and seven of the
# simplifier's nine runs, take over half of the lowering, and do nothing to our kernels that a compiler won't.
_IDLE_PASSES = {
    *("LegalizeNegativeIndex", "ReducerPlanAndMaterialize"),  # for features that no kernel of ours uses
    *("RenormalizeSplitPattern", "RemoveNoOp", "HoistIfThenElse"),
}
# It only reorders a GPU kernel's declarations, and takes seconds for attention's backward.
_IDLE_ON_A_GPU = {*_IDLE_PASSES, "PlanAndUpdateBufferAllocationLocation"}
_SIMPLIFIED_AFTER = {"InjectAssumes", "RenormalizeSplitPattern"}  # at the start, and after vectorising


def serialize(func: Any) -> str:
    return tvm.ir.save_json(func)


def parameter_names(func: Any) -> list[str]:
    if not isinstance(func, tvm.tirx.PrimFunc):
        raise TypeError(f"kernel must be a function decorated with T.prim_func, not {type(func).__name__}")
    return [func.buffer_map[p].name if p in func.buffer_map else p.name for p in func.params]


def cuda_target(arch: str) -> Any:
    return tvm.target.Target({"kind": "cuda", "arch": arch})


def cuda_options(func: Any) -> dict[str, Any]:
    return {**_CUDA_OPTIONS, **_own_options(func)}


def lower_for_cuda(func: Any, arch: str, options: Mapping[str, Any], lean: bool = False) -> Any:
    """`lean` is for the library's own kernels, which are known to need none of the `_IDLE_PASSES`."""
    instruments = [_WithoutIdlePasses(_IDLE_ON_A_GPU)] if lean else []
    return _lower(func, cuda_target(arch), options, instruments)


def lower_for_cpu(func: Any) -> Any:
    options = {**_CPU_OPTIONS, **_own_options(func)}
    return _lower(func, tvm.target.Target("c"), options, [_WithoutIdlePasses(_IDLE_PASSES)])


def _own_options(func: Any) -> dict[str, Any]:
    options = func.attrs.get("tilelang_pass_configs") or {}
    return {str(name): getattr(value, "value", value) for name, value in options.items()}


def _lower(func: Any, target: Any, options: Mapping[str, Any], instruments: list[Any]) -> Any:
    with tvm.transform.PassContext(opt_level=3, config=dict(options), instruments=instruments), target:
        return tilelang.lower(func, target=target, target_host="c")


@tvm.ir.instrument.pass_instrument
class _WithoutIdlePasses:
    def __init__(self, idle: set[str]) -> None:
        self.idle = idle
        self.previous = ""

    def should_run(self, module: Any, info: Any) -> bool:
        previous, self.previous = self.previous, str(info.name).rpartition(".")[2]
        if self.previous == "Simplify":
            return previous in _SIMPLIFIED_AFTER
        return self.previous not in self.idle
