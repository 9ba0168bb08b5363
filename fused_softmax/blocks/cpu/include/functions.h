// The C library's functions that users' formulas call most, in forms that g++ can vectorise. Each is within about
// a unit of rounding, and has the library's infinities, NaNs and denormals.
#pragma once
#include "simd.h"

INLINE float exp_of(float x) {
  constexpr float kLog2High = 0x1.62e4p-1f, kLog2Low = 0x1.7f7d1cp-20f;
  x = pick(x < -110, -110, x);  // beyond these the result is 0 or infinity
  x = pick(x > 90, 90, x);
  const float rounded = x * 0x1.715476p0f + kRounder, whole = rounded - kRounder;
  const float rest = x - whole * kLog2High - whole * kLog2Low;
  float series = 0, coefficient = 1.0f / 5040;  // Taylor's, from 1 / 7! down to 1 / 2!
  UNROLL for (int order = 7; order > 1; coefficient *= order--) series = series * rest + coefficient;
  // One float cannot hold every power of two that is needed, so it is applied in halves.
  const int32_t exponent = bit_cast<int32_t>(rounded) - bit_cast<int32_t>(kRounder), half = exponent >> 1;
  const auto power = [](int32_t n) { return bit_cast<float>(uint32_t(n + 127) << 23); };
  return (1 + (rest + rest * rest * series)) * power(half) * power(exponent - half);
}

// A softmax's exponential, for x <= 0. Denormal results cost one more multiplication.
template <bool kDenormals>
INLINE float softmax_exp_of(float x) {
  constexpr float kLog2E = 0x1.715476p0f, kOffset = kBiasedRounder + 64;
  if (!kDenormals) return exp2_scaled<float>(x, kLog2E);
  const float rounded = multiply_add(x, kLog2E, kOffset), whole = rounded - kOffset;
  const float power = bit_cast<float>(bit_cast<uint32_t>(rounded) << 23);
  return pick(whole < -151, 0, exp2_of_fraction<float>(multiply_add(x, kLog2E, -whole)) * power * 0x1p-64f);
}

// The logarithm of a float. With a `Real` of double, it has twice the digits.
template <class Real>
INLINE Real log_of(float x) {
  constexpr int32_t kRootHalf = 0x3f3504f3;  // the bits of sqrt(1/2)
  const bool is_denormal = x < 0x1p-126f;
  const int32_t above = bit_cast<int32_t>(is_denormal ? x * 0x1p23f : x) - uint32_t(kRootHalf);
  const Real exponent = (above >> 23) - (is_denormal ? 23 : 0);
  // x is 2^exponent * (1 + f), and log(1 + f) = 2 * atanh(s), where |s| < 0.172.
  const Real f = Real(bit_cast<float>((above & 0x7fffff) + kRootHalf)) - 1, s = f / (2 + f);
  Real series = 0;
  UNROLL for (int order = sizeof(Real) == 4 ? 9 : 17; order > 1; order -= 2) series = (series + Real(2) / order) * (s * s);
  const Real result = exponent * Real(0x1.62e42fefa39efp-1) + (f - s * (f - series));
  const Real special = x == 0 ? -kInfinity : x < 0 ? NAN : x;
  return (x > 0) & (x < kInfinity) ? result : special;
}

// The second term makes up for the rounding of 1 + x.
INLINE float log1p_of(float x) {
  const float sum = 1 + x, result = log_of<float>(sum);
  return (sum > 0) & (sum < kInfinity) ? result + (x - (sum - 1)) / sum : result;
}

INLINE float pow_of(float base, float exponent) {
  const double log_size = exponent * log_of<double>(std::fabs(base));
  const float size = exp_of(log_size > 100 ? 100 : log_size < -120 ? -120 : log_size);
  const bool is_whole = std::floor(exponent) == exponent;
  const bool is_odd = is_whole & (std::floor(exponent / 2) != exponent / 2);
  const bool is_one = (exponent == 0) | (base == 1) | ((base == -1) & (std::fabs(exponent) == kInfinity));
  const bool is_complex = (base < 0) & (base > -kInfinity) & !is_whole;
  return is_one ? 1 : is_complex ? NAN : is_odd ? std::copysign(size, base) : size;
}
