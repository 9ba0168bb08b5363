// A vector of floats as wide as the processor's, and arithmetic on it.
//
// Each instruction set has one file, which defines in the namespace `isa` the primitives that it does better than
// portable.h. A name that it leaves out is found there. No other file names an instruction set, but AMX's two and mmla.h.
#pragma once
#if defined(__AVX512F__)
#include "avx512.h"
#elif defined(__AVX2__)
#include "avx2.h"
#elif defined(WITH_NEON)
#include "neon.h"
#else
constexpr int kLanes = 4, kRegisters = 16;
#include "portable.h"
namespace isa = portable;
#endif

using isa::add_product, isa::broadcast, isa::dot_pairs;
using isa::any_lane, isa::larger, isa::pick, isa::sum_each, isa::times_power_of_two, isa::transpose;
using isa::as_bfloat16, isa::from_bfloat16, isa::from_float16, isa::narrow_two, isa::to_bfloat16, isa::to_float16;
using isa::load_part, isa::sign_extend, isa::sign_extend_two, isa::store_part, isa::widen_to_double, isa::zero_extend;

INLINE Vec plus(Vec a, Vec b) { return a + b; }

template <Vec combine(Vec, Vec)>
INLINE float across_lanes(Vec v) {
  UNROLL for (int distance = kLanes / 2; distance; distance /= 2)
    v = combine(v, __builtin_shuffle(v, lane_numbers() ^ distance));
  return v[0];
}

// Left to itself, g++ fuses a product that has two uses in vector code but not in scalar code. A result's bits
// would then depend on its place in a loop.
INLINE float multiply_add(float a, float b, float c) {
#ifdef __FP_FAST_FMAF
  return __builtin_fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

INLINE Vec multiply_add(Vec a, float b, Vec c) { return a * b + c; }

// 2^f for |f| <= 1/2: a minimax fit with relative error 9e-8, and exact at 0.
template <class Real>
INLINE Real exp2_of_fraction(Real f) {
  Real tail = 5.550733581e-02f + f * (9.671512991e-03f + f * 1.326472731e-03f);
  return 1.0f + f * (6.931470037e-01f + f * (2.402224243e-01f + f * tail));
}

// 2^(x * scale), for products below 127. `Real` is Vec, or float in a loop that g++ vectorises.
template <class Real>
INLINE Real exp2_scaled(Real x, float scale) {
  const Real rounded = multiply_add(x, scale, kBiasedRounder - Real{}), whole = rounded - kBiasedRounder;
  return times_power_of_two<Real>(exp2_of_fraction<Real>(multiply_add(x, scale, -whole)), whole, rounded);
}

// exp(x) for x below 709, in a form that g++ can vectorise. Results under 2^-1021 become 0.
INLINE double exp_of(double x) {
  constexpr double kWideRounder = 0x1.8p52, kLog2High = 0x1.62e42feep-1, kLog2Low = 0x1.a39ef35793c76p-33;
  const double rounded = x * 0x1.71547652b82fep0 + kWideRounder, whole = rounded - kWideRounder;
  const double rest = x - whole * kLog2High - whole * kLog2Low;
  double series = 0, coefficient = 1.0 / 6227020800;  // Taylor's, from 1 / 13! down to 1 / 2!
  UNROLL for (int order = 13; order > 1; coefficient *= order--) series = series * rest + coefficient;
  const double power = bit_cast<double>((bit_cast<uint64_t>(rounded) + 1023) << 52);
  return whole < -1021 ? 0 : (1 + (rest + rest * rest * series)) * power;
}

// Near 0 the formula with exp would cancel, so a minimax fit with relative error 5e-9 takes over.
INLINE float tanh_of(float x) {
  float s = x * x, decay = exp2_scaled<float>(-std::fabs(x), 2.885390082f);
  float tail = -5.373971484e-02f + s * (2.063908575e-02f - s * 5.704984708e-03f);
  float near = x + x * s * (-3.333328194e-01f + s * (1.333144220e-01f + s * tail));
  return s < 0.625f * 0.625f ? near : std::copysign((1 - decay) / (1 + decay), x);
}
