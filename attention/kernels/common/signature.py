"""The parameters that the kernels of all back ends have. A back end adds its own beside its kernels.

Sizes and strides are run-time values, except for the head dimensions that a back end fixes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from attention.kernels.specs import (
    AppendScalars,
    AppendSpec,
    BlockSizes,
    DecodeGrid,
    ForwardScalars,
    Goal,
    MergeGrid,
    MergeSpec,
    Scheduled,
    Workers,
)
from attention.kernels.variant import Variant
from attention.options import COS, CU_SEQLENS_Q, HVP_TOTALS, QUERY_POSITIONS, TILE_KINDS
from attention.problem import captured_name
from fused_softmax.runtime.language.tracing import Expr

Parameters = dict[str, Any]  # TileLang's declarations by name, in the kernel's order


@dataclass(frozen=True)
class Declarer:
    """Declares tensors for one kind of machine."""

    declared_dtype: Callable[[str], str]  # from a tensor's dtype to the one that a program declares for it

    def strided(self, *names: str, rank: int, dtype: str) -> Parameters:
        """Tensors with any strides."""
        return {name: self._tensor(name, rank, dtype, None, None) for name in names}

    def rows(self, *names: str, rank: int, dtype: str, width: int | None = None) -> Parameters:
        """Tensors whose last dimension is contiguous, and `width` long if that is given."""
        return {name: self._tensor(name, rank, dtype, width, 1) for name in names}

    def optional(self, variant: Variant) -> Parameters:
        """The variant's optional tensors, as their descriptors have them, and the mods' captured ones."""
        parameters: Parameters = {}
        for tensor in variant.tensors:
            parameters |= self.strided(tensor.name, rank=len(tensor.axes), dtype=variant.dtype_of(tensor))
        for index, (dtype, rank) in enumerate(variant.captured):
            parameters |= self.strided(captured_name(index), rank=rank, dtype=dtype)
        return parameters

    def schedule(self) -> Parameters:
        """A table of `Scheduled` rows."""
        return self.rows("schedule", rank=2, dtype="int32", width=len(Scheduled._fields))

    def _tensor(self, name: str, rank: int, dtype: str, width: Expr, last_stride: Expr) -> Any:
        shape = [T.dynamic(f"{name}_size{axis}", "int32") for axis in range(rank)]
        strides = [T.dynamic(f"{name}_stride{axis}", "int64") for axis in range(rank)]
        shape[-1] = width or shape[-1]
        strides[-1] = last_stride or strides[-1]
        return T.StridedTensor(tuple(shape), tuple(strides), self.declared_dtype(dtype))


def integers(*names: str) -> Parameters:
    return {name: T.int32() for name in names}


def option_scalars(variant: Variant) -> Parameters:
    """The parameters for which `kernel_scalars` gives the values."""
    scalars = {each.name: T.float32() if each.is_real else T.int32() for each in variant.number_parameters}
    return scalars | {"dropout_threshold": T.int32(), "dropout_scale": T.float32()}


@dataclass(frozen=True)
class Signature:
    """The parameters of a forward, decode or backward kernel. A head dimension of None is run-time."""

    declare: Declarer
    variant: Variant
    cache: Parameters  # k and v, whose 8-bit types each machine declares in its own way
    dim: int | None = None
    value_dim: int | None = None

    def forward(self) -> Parameters:
        return {
            **self._problem(),
            **self.declare.rows("out", rank=4, dtype=self.variant.dtype, width=self.value_dim),
            **self.declare.rows("lse", "shift", "normaliser", rank=3, dtype="float32"),
            **integers(*ForwardScalars._fields),
        }

    def decode(self) -> Parameters:
        """A sequence with one split goes to `out` and `lse`, others to `outs` and `lses`: see merging.py."""
        # Sparse attention trains on this kernel too.
        for_backward = ("shift", "normaliser") if self.variant.is_sparse else ()
        return {
            **self._problem(),
            **(self.declare.schedule() if self.variant.has(CU_SEQLENS_Q) else {}),
            **self.declare.rows("out", rank=4, dtype=self.variant.dtype, width=self.value_dim),
            **self.declare.rows("outs", rank=3, dtype="float32", width=self.value_dim),
            **self.declare.rows("lse", "lses", *for_backward, rank=3, dtype="float32"),
            **integers(*DecodeGrid._fields),
        }

    def backward(self, own: Parameters) -> Parameters:
        """`own` has the back end's gradients, and what it reads of the forward's results."""
        return {
            **self._problem(),
            **self.declare.rows("dout", rank=4, dtype=self.variant.dtype, width=self.value_dim),
            **own,
            **integers(*Workers._fields),
        }

    def weights(self, goal: Goal) -> Parameters:
        """The kernel does not read v."""
        results = {
            Goal.WEIGHTS: self.declare.rows("weights", rank=4, dtype=self.variant.dtype),
            Goal.DELTA: self.declare.rows("dlse", rank=3, dtype="float32"),
            Goal.STATISTICS: self.declare.rows("entropy", rank=3, dtype="float32")
            | self.declare.rows("key_masses", rank=4, dtype="float32"),
        }
        return {
            **self._problem(),
            **self.declare.rows("lse", "shift", "normaliser", rank=3, dtype="float32"),
            **results[goal],
            **integers(*Workers._fields),
        }

    def jvp(self) -> Parameters:
        return {
            **self.forward(),
            **self._head_tangents(),
            **self.declare.rows("out_tangent", rank=4, dtype=self.variant.dtype, width=self.value_dim),
            **self.declare.rows("lse_tangent", rank=3, dtype="float32"),
        }

    def hvp(self, own: Parameters) -> Parameters:
        """`own` has the back end's results, which are named as the gradients whose tangents they are."""
        totals = self.declare.strided(*HVP_TOTALS, rank=3, dtype="float32")
        return self.backward({**self._head_tangents(), **totals, **own})

    def _head_tangents(self) -> Parameters:
        return {
            **self.declare.rows("q_tangent", "k_tangent", rank=4, dtype=self.variant.dtype, width=self.dim),
            **self.declare.rows("v_tangent", rank=4, dtype=self.variant.dtype, width=self.value_dim),
        }

    def _problem(self) -> Parameters:
        return {
            **self.declare.rows("q", rank=4, dtype=self.variant.dtype, width=self.dim),
            **self.cache,
            **_options(self.declare, self.variant),
        }


def _options(declare: Declarer, variant: Variant) -> Parameters:
    """The optional tensors, and the scalars that `bind_attention` gives."""
    return {
        **declare.optional(variant),
        **option_scalars(variant),
        **integers("batch", "appended"),
        **(integers("all_queries") if variant.has(QUERY_POSITIONS) else {}),
        "out_of_bounds_score": T.float32(),
        "minus_zero": T.float32(),
    }


def survey_parameters(declare: Declarer, variant: Variant) -> Parameters:
    """q and k are tensors without elements, whose shapes start with the slots and the rows."""
    return {
        **declare.strided("q", "k", rank=3, dtype="uint8"),
        **declare.strided(TILE_KINDS.name, rank=4, dtype="uint8"),
        **_options(declare, variant),
        **integers(*BlockSizes._fields),
    }


def append_parameters(declare: Declarer, spec: AppendSpec) -> Parameters:
    """The append kernel's parameters. 8-bit floats are declared as their bits."""
    variant = spec.variant
    cached = "uint8" if variant.float8 else variant.dtype
    return {
        **declare.strided("k", "v", rank=4, dtype=cached),
        **declare.strided("new_k", "new_v", rank=4, dtype=variant.dtype if spec.quantises else cached),
        **(declare.strided("q", "rotated_q", rank=4, dtype=variant.dtype) if variant.has(COS) else {}),
        **declare.optional(variant),
        **integers(*AppendScalars._fields),
    }


def merge_parameters(declare: Declarer, spec: MergeSpec) -> Parameters:
    return {
        **declare.rows("outs", rank=5, dtype=spec.dtype),
        **declare.strided("lses", rank=5, dtype="float32"),
        **declare.rows("out", rank=4, dtype=spec.out_dtype),
        **declare.rows("lse", rank=3, dtype="float32"),
        **(declare.schedule() if spec.packed else {}),
        **integers(*MergeGrid._fields),
    }
