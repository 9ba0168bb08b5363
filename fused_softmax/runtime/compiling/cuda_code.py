"""A GPU kernel's code at each stage, from the disk cache: its translation, and from that its PTX or cubin."""

from fused_softmax.runtime.cache.digests import digest, digest_files
from fused_softmax.runtime.cache.disk import cached_bytes
from fused_softmax.runtime.compiling import nvrtc
from fused_softmax.runtime.compiling.records import CudaTranslation
from fused_softmax.runtime.compiling.translating import CUDA_TRANSLATOR, translated
from fused_softmax.runtime.spec import Spec


def translation(spec: Spec, arch: str) -> CudaTranslation:
    return translated(spec, CUDA_TRANSLATOR, arch)


def ptx(code: CudaTranslation, arch: str) -> str:
    virtual_arch = arch.replace("sm", "compute")  # NVRTC then stops at the PTX
    name = f"{_key(code, virtual_arch)}.ptx"
    return cached_bytes(name, lambda: nvrtc.compile_cuda(code.source, virtual_arch, code.flags).ptx).decode()


def cubin(code: CudaTranslation, arch: str) -> bytes:
    name = f"{_key(code, arch)}.cubin"
    return cached_bytes(name, lambda: nvrtc.compile_cuda(code.source, arch, code.flags).cubin)


def _key(code: CudaTranslation, arch: str) -> str:
    """NVRTC's own version is no part of the key, so that a full cache serves a machine that has none."""
    job = (code.source, arch, list(code.flags))
    return digest(job, digest_files(nvrtc.INCLUDE.glob("*.h")), nvrtc.cuda_major())
