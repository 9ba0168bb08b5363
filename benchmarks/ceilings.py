"""The device's copy bandwidth and matmul throughput: the ceilings that workloads are compared with."""

import ctypes

import torch

from benchmarks.workload import Setting
from fused_softmax.runtime.compiling.cpu_code import INCLUDE
from fused_softmax.runtime.compiling.cxx import build_library
from fused_softmax.runtime.targets import native_cpu
from fused_softmax.tools.timing import median_seconds

_PEAK = """
#include "amx.h"
#include "mmla.h"

// `step_of` adds that many `products` to each lane.
template <Vec step_of(Vec, Vec, Vec)>
double spin(int threads, int products) {
  constexpr int kChains = kRegisters - 4, kSteps = 400000;
#pragma omp parallel num_threads(threads)
  {
    Vec sums[kChains], tiny = splat(1e-9f);
    UNROLL for (int i = 0; i < kChains; i++) sums[i] = splat(i + threads);
    for (int step = 0; step < kSteps; step++)
      UNROLL for (Vec& sum : sums) sum = step_of(sum, sum, tiny);
    asm volatile("" : : "m"(sums));
  }
  return 2.0 * threads * kSteps * kChains * kLanes * products;
}

extern "C" double on_fma(int threads) { return spin<multiply_add<false>>(threads, 1); }
extern "C" double on_dot(int threads) { return spin<multiply_add<true>>(threads, 2); }

#ifdef __ARM_FEATURE_BF16_VECTOR_ARITHMETIC
extern "C" double on_mmla(int threads) { return spin<mmla::add_products>(threads, 4); }
#endif

#ifdef __x86_64__
extern "C" double on_amx(int threads) {
  constexpr int kSteps = 100000;
#pragma omp parallel num_threads(threads)
  {
    BFloat16 values[2 * kTile * kTile];  // zeros would take less power
    for (int i = 0; i < 2 * kTile * kTile; i++) values[i] = (i * 40503 & 0x807f) | 0x3f00;
    configure_tiles();
    TILE_LOAD(4, values, kTile); TILE_LOAD(6, values, kTile);
    for (int step = 0; step < kSteps; step++) {
      TILE_PRODUCT(0, 4, 6); TILE_PRODUCT(1, 4, 6); TILE_PRODUCT(2, 4, 6); TILE_PRODUCT(3, 4, 6);
    }
    release_tiles();
  }
  return 2.0 * threads * kSteps * 4 * kTile * kTile * 2 * kTile;
}
#endif
"""


def measure(setting: Setting) -> dict[str, float]:
    """The peak bytes and FLOPs per second. A copy's bytes are those read plus those written."""
    source = setting.randn(setting.sized(2**26, 2**28, 2**10))
    target = torch.empty_like(source)
    (copy,) = median_seconds([lambda: target.copy_(source)], setting.device)
    return {
        "bytes": 2 * source.nbytes / copy,
        "flops": _matmul(setting) if setting.on_gpu else _cpu_peak(setting),
    }


def _matmul(setting: Setting) -> float:
    side = 64 if setting.rehearses else 8192
    a, b = setting.randn(2, side, side)
    return 2 * side**3 / median_seconds([lambda: a @ b], setting.device)[0]


def _cpu_peak(setting: Setting) -> float:
    """The FLOP/s of multiply-adds in registers. On some processors PyTorch's matmul is far below it."""
    cpu = native_cpu()
    threads = torch.get_num_threads()
    spin = getattr(build_library(_PEAK, INCLUDE, cpu.flags), f"on_{cpu.matmul_instructions(setting.dtype)}")
    spin.restype = ctypes.c_double
    return spin(threads) / min(median_seconds([lambda: spin(threads)] * 5, setting.device, rounds=3))
