"""The parameters that the kernels of all GPU back ends have."""

from attention.kernels.common.signature import Declarer, Parameters, Signature
from attention.kernels.gpu.specs import CudaSpec

ON_GPU = Declarer(lambda dtype: dtype)


def signature(spec: CudaSpec) -> Signature:
    """Head dimensions are compile-time, and an 8-bit cache is declared as a narrower one of q's dtype."""
    dtype = spec.variant.dtype
    cache = {
        **ON_GPU.rows("k", rank=4, dtype=dtype, width=spec.stored_width(spec.dim)),
        **ON_GPU.rows("v", rank=4, dtype=dtype, width=spec.stored_width(spec.value_dim)),
    }
    return Signature(ON_GPU, spec.variant, cache, spec.dim, spec.value_dim)


def backward_parameters(spec: CudaSpec, scalars: Parameters) -> Parameters:
    """A task owns its rows of dK and dV. dQ is summed in the workspace. `scalars` are the back end's own."""
    own = {
        **ON_GPU.rows("dk", rank=4, dtype=spec.variant.dtype, width=spec.dim),
        **ON_GPU.rows("dv", rank=4, dtype=spec.variant.dtype, width=spec.value_dim),
        **workspace_parameters(),
        **ON_GPU.rows("shift", rank=3, dtype="float32"),
        **scalars,
    }
    return signature(spec).backward(own)


def workspace_parameters() -> Parameters:
    """The backward's workspace, which workspace.py describes."""
    return ON_GPU.rows("dq_sums", rank=5, dtype="float32") | ON_GPU.rows("totals", rank=4, dtype="float32")
