"""The device's copy bandwidth and matmul throughput: the ceilings that workloads are compared with."""

import ctypes

import torch

from benchmarks.workload import Setting
from fused_softmax.runtime.cpu_loader import INCLUDE
from fused_softmax.runtime.cxx import build_library
from fused_softmax.runtime.targets import native_cpu
from fused_softmax.tools.timing import median_seconds

_PEAK = """
#include "matmul.h"

template <bool Paired>
double spin(int threads) {
  constexpr int kChains = kRegisters - 4, kSteps = 400000;
#pragma omp parallel num_threads(threads)
  {
    Vec sums[kChains], tiny = splat(1e-9f);
    UNROLL for (int i = 0; i < kChains; i++) sums[i] = splat(i + threads);
    for (int step = 0; step < kSteps; step++)
      UNROLL for (Vec& sum : sums) sum = multiply_add<Paired>(sum, sum, tiny);
    asm volatile("" : : "m"(sums));
  }
  return 2.0 * threads * kSteps * kChains * (kLanes << Paired);
}

extern "C" double flops(int threads, int paired) { return (paired ? spin<true> : spin<false>)(threads); }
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
    spin = build_library(_PEAK, INCLUDE, native_cpu().flags).flops
    spin.restype = ctypes.c_double
    arguments = (
        torch.get_num_threads(),
        setting.dtype == torch.bfloat16 and native_cpu().simd == "avx512_bf16",
    )
    return spin(*arguments) / min(median_seconds([lambda: spin(*arguments)] * 5, setting.device, rounds=3))
