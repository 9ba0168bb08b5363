"""The parameters of the CPU's kernels. Their order is that of the C++ entry's arguments."""

from attention.kernels.common.signature import Declarer, Parameters, Signature, integers
from attention.kernels.cpu.specs import Blocking, CpuSpec, CpuWeights, KeyChunk
from fused_softmax.runtime.language.storage import stored_as

ON_CPU = Declarer(stored_as)


def forward_parameters(spec: CpuSpec) -> Parameters:
    return _signature(spec).forward() | integers(*Blocking._fields)


def decode_parameters(spec: CpuSpec) -> Parameters:
    return _signature(spec).decode()


def panel_decode_parameters(spec: CpuSpec) -> Parameters:
    return decode_parameters(spec) | integers(*Blocking._fields)


def jvp_parameters(spec: CpuSpec) -> Parameters:
    return _signature(spec).jvp() | integers(*Blocking._fields)


def backward_parameters(spec: CpuSpec) -> Parameters:
    own = {
        **ON_CPU.rows("out", rank=4, dtype=spec.variant.dtype),
        **ON_CPU.rows("shift", "normaliser", "delta", rank=3, dtype="float32"),
        **_gradient_parameters(spec),
    }
    return _signature(spec).backward(own)


def weights_parameters(spec: CpuWeights) -> Parameters:
    return _signature(spec).weights(spec.goal) | integers(*Blocking._fields)


def hvp_parameters(spec: CpuSpec) -> Parameters:
    return _signature(spec).hvp(_gradient_parameters(spec))


def _gradient_parameters(spec: CpuSpec) -> Parameters:
    """A task owns its rows of dQ. dK and dV are summed in float32, with a copy per split."""
    return {
        **ON_CPU.rows("dq", rank=4, dtype=spec.variant.dtype),
        **ON_CPU.rows("dk_sums", "dv_sums", rank=5, dtype="float32"),
        **integers(*KeyChunk._fields, *Blocking._fields),
    }


def _signature(spec: CpuSpec) -> Signature:
    cache = ON_CPU.rows("k", "v", rank=4, dtype=spec.variant.float8 or spec.variant.dtype)
    return Signature(ON_CPU, spec.variant, cache)
