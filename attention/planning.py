"""Chooses a kernel and its tiles for a problem and a machine."""

from attention.problem import Problem
from attention.specs import CpuForward, CudaForward, Variant, tile_width
from fused_softmax.runtime.spec import dtype_name
from fused_softmax.runtime.targets import Cpu, Gpu

# A tile's width -> (queries, keys, threads). The first that fits the shared memory is taken.
_WGMMA_TILES = {128: [(128, 128, 256)], 256: [(128, 64, 256)]}
_MMA_TILES = {
    96: [(128, 64, 128)],
    256: [(128, 64, 256), (64, 64, 128)],
}


def variant_of(problem: Problem) -> Variant:
    # Folding the scale into the exponential needs it positive, and not flushed to zero.
    return Variant(dtype_name(problem.q.dtype), scales_first=not problem.scale > 1e-30)


def cpu_forward(variant: Variant, cpu: Cpu) -> CpuForward:
    paired = variant.dtype == "bfloat16" and cpu.simd == "avx512_bf16"
    return CpuForward(variant, paired, queries=64, keys=96)


def cuda_forward(variant: Variant, dim: int, gpu: Gpu) -> CudaForward:
    if variant.dtype == "float32":
        raise TypeError(
            "q is torch.float32, which GPU attention does not take: convert q, k and v to half or bfloat16"
        )
    width, table = tile_width(dim), _WGMMA_TILES if gpu.has_wgmma else _MMA_TILES
    stages = 2 if gpu.has_wgmma else 1
    for queries, keys, threads in next(tiles for limit, tiles in table.items() if width <= limit):
        if (queries + 2 * keys * stages) * width * 2 <= gpu.shared_bytes:
            return CudaForward(variant, dim, queries, keys, threads, wgmma=gpu.has_wgmma, tma=gpu.has_wgmma)
    raise RuntimeError(f"{gpu} has too little shared memory for heads of {dim}: use smaller heads")
