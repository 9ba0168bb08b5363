"""A kernel's code at each stage, from the disk cache: its translation, and from that its PTX or its cubin."""

from typing import Any

from fused_softmax.runtime.cache.disk import cached_bytes, cached_json, digest, digest_files
from fused_softmax.runtime.compiling import nvrtc
from fused_softmax.runtime.spec import Spec, import_with_tilelang

Translation = dict[str, Any]  # as cuda_source.py writes it


def translation(spec: Spec, arch: str) -> Translation:
    def compute() -> Translation:
        return import_with_tilelang("fused_softmax.runtime.compiling.cuda_source").translate(spec, arch)

    return cached_json(digest(spec.identity(), arch), compute)


def ptx(translated: Translation, arch: str) -> str:
    return _compiled(translated, arch.replace("sm", "compute"), "ptx").decode()


def cubin(translated: Translation, arch: str) -> bytes:
    return _compiled(translated, arch, "cubin")


def _compiled(translated: Translation, arch: str, kind: str) -> bytes:
    """NVRTC's own version is no part of the name, so that a full cache serves a machine that has none."""
    job = translated["source"], arch, translated["flags"]
    key = digest(job, digest_files(nvrtc.INCLUDE.glob("*.h")), nvrtc.cuda_major())
    return cached_bytes(f"{key}.{kind}", lambda: getattr(nvrtc.compile_cuda(*job), kind))
