"""The parameters of the programs. Sizes and strides are run-time values, except a GPU's head dimensions."""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from attention.kernels.specs import AppendSpec, CpuSpec, CudaSpec, HopperSpec, MergeSpec, Scheduled
from attention.kernels.variant import Variant
from fused_softmax.runtime.language.storage import stored_as
from fused_softmax.runtime.language.tracing import Expr

_CPU_BLOCKING = " tiles_per_task keys_per_step"


@dataclass(frozen=True)
class Declarer:
    on_cpu: bool

    def strided(self, names: str, rank: int, dtype: str) -> dict[str, Any]:
        """Tensors with any strides."""
        return {name: self._tensor(name, rank, dtype, None, None) for name in names.split()}

    def rows(self, names: str, rank: int, dtype: str, width: int | None = None) -> dict[str, Any]:
        """Tensors whose last dimension is contiguous, and `width` long if that is given."""
        return {name: self._tensor(name, rank, dtype, width, 1) for name in names.split()}

    def optional(self, variant: Variant) -> dict[str, Any]:
        tensors = [(each.name, variant.dtype_of(each), len(each.axes)) for each in variant.tensors]
        tensors += [(f"captured{number}", *kind) for number, kind in enumerate(variant.captured)]
        return {name: self._tensor(name, rank, dtype, None, None) for name, dtype, rank in tensors}

    def schedule(self) -> dict[str, Any]:
        return self.rows("schedule", 2, "int32", len(Scheduled._fields))

    def _tensor(self, name: str, rank: int, dtype: str, width: Expr, last_stride: Expr) -> Any:
        shape = [T.dynamic(f"{name}_size{axis}", "int32") for axis in range(rank)]
        strides = [T.dynamic(f"{name}_stride{axis}", "int64") for axis in range(rank)]
        shape[-1], strides[-1] = width or shape[-1], last_stride or strides[-1]
        return T.StridedTensor(tuple(shape), tuple(strides), stored_as(dtype) if self.on_cpu else dtype)


def integers(names: str) -> dict[str, Any]:
    return {name: T.int32() for name in names.split()}


def forward_parameters(spec: CpuSpec | CudaSpec) -> dict[str, Any]:
    declare, _, value_dim = _declarer_and_widths(spec)
    return {
        **_problem(spec),
        **declare.rows("out", 4, spec.variant.dtype, value_dim),
        **declare.rows("lse shift normaliser", 3, "float32"),
        **integers("l2_swizzle decoded" + _CPU_BLOCKING * declare.on_cpu),
    }


def decode_parameters(spec: CpuSpec | CudaSpec) -> dict[str, Any]:
    """A sequence with one split goes to `out` and `lse`, and any other to `outs` and `lses`: see merging.py.

    A packed batch's `schedule` takes the place of `splits` and `heads_per_task`.
    """
    declare, _, value_dim = _declarer_and_widths(spec)
    return {
        **_problem(spec),
        **(declare.schedule() if spec.variant.has("cu_seqlens_q") else {}),
        **declare.rows("out", 4, spec.variant.dtype, value_dim),
        **declare.rows("outs", 3, "float32", value_dim),
        **declare.rows("lse lses", 3, "float32"),
        **integers("tasks splits heads_per_task"),
    }


def backward_parameters(spec: CpuSpec | CudaSpec) -> dict[str, Any]:
    """A gradient that a task owns is written as it is. Others are summed in float32, a copy per split."""
    declare, dim, value_dim = _declarer_and_widths(spec)
    dtype = spec.variant.dtype
    if declare.on_cpu:
        own = {**declare.rows("out dq", 4, dtype), **declare.rows("dk_sums dv_sums", 5, "float32")}
        own |= declare.rows("shift normaliser delta", 3, "float32") | integers(
            "has_all_keys first_key stop_key" + _CPU_BLOCKING
        )
    else:
        own = {**declare.rows("dk", 4, dtype, dim), **declare.rows("dv", 4, dtype, value_dim)}
        own |= workspace_parameters() | declare.rows("shift", 3, "float32")
        own |= integers("l2_swizzle" if isinstance(spec, HopperSpec) else "has_all_keys")
    return {
        **_problem(spec),
        **declare.rows("dout", 4, dtype, value_dim),
        **own,
        **integers("batch_workers head_workers splits"),
    }


def workspace_parameters() -> dict[str, Any]:
    """Of a GPU's backward; see gpu/workspace.py."""
    declare = Declarer(on_cpu=False)
    return declare.rows("dq_sums", 5, "float32") | declare.rows("totals", 4, "float32")


def append_parameters(spec: AppendSpec, on_cpu: bool) -> dict[str, Any]:
    """8-bit floats are declared as their bits."""
    declare, variant = Declarer(on_cpu), spec.variant
    cached = "uint8" if variant.float8 else variant.dtype
    return {
        **declare.strided("k v", 4, cached),
        **declare.strided("new_k new_v", 4, variant.dtype if spec.quantises else cached),
        **declare.strided("q rotated_q" * variant.has("cos"), 4, variant.dtype),
        **declare.optional(variant),
        **integers("tokens query_step"),
    }


def merge_parameters(spec: MergeSpec, on_cpu: bool) -> dict[str, Any]:
    declare = Declarer(on_cpu)
    return {
        **declare.rows("outs", 5, spec.dtype),
        **declare.strided("lses", 5, "float32"),
        **declare.rows("out", 4, spec.out_dtype),
        **declare.rows("lse", 3, "float32"),
        **(declare.schedule() if spec.packed else {}),
        **integers("batch query_workers"),
    }


def _problem(spec: CpuSpec | CudaSpec) -> dict[str, Any]:
    declare, dim, _ = _declarer_and_widths(spec)
    if isinstance(spec, CpuSpec):
        cache = declare.rows("k v", 4, spec.variant.float8 or spec.variant.dtype)
    else:
        cache = declare.rows("k", 4, spec.variant.dtype, spec.stored_width(spec.dim))
        cache |= declare.rows("v", 4, spec.variant.dtype, spec.stored_width(spec.value_dim))
    persistent = declare.schedule() | integers("blocks box_rows")
    return {
        **(persistent if isinstance(spec, HopperSpec) else {}),
        **declare.rows("q", 4, spec.variant.dtype, dim),
        **cache,
        **declare.optional(spec.variant),
        **option_scalars(spec.variant),
        "batch": T.int32(),
        "appended": T.int32(),
        "out_of_bounds_score": T.float32(),
        "minus_zero": T.float32(),
    }


def option_scalars(variant: Variant) -> dict[str, Any]:
    """The parameters for which `kernel_scalars` gives the values."""
    scalars = {each.name: T.float32() if each.is_real else T.int32() for each in variant.number_parameters}
    return scalars | {"dropout_threshold": T.int32(), "dropout_scale": T.float32()}


def _declarer_and_widths(spec: CpuSpec | CudaSpec) -> tuple[Declarer, int | None, int | None]:
    return (
        (Declarer(True), None, None)
        if isinstance(spec, CpuSpec)
        else (Declarer(False), spec.dim, spec.value_dim)
    )
