// A vector of floats as wide as the processor's. Only this file, storage.h and amx.h name an instruction set.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 32")

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef uint8_t Bytes __attribute__((vector_size(kLanes)));

constexpr float kInfinity = __builtin_inff();

template <class To, class From>
INLINE To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

INLINE Vec splat(float value) { return value - Vec{}; }

INLINE Bits lane_numbers() {
  Bits numbers{};
  UNROLL for (int lane = 0; lane < kLanes; lane++) numbers[lane] = lane;
  return numbers;
}

// The maximum, ignoring a NaN in `next`. The exponentials carry that NaN to the result instead.
INLINE Vec larger(Vec so_far, Vec next) {
#if defined(__AVX512F__)
  return _mm512_max_ps(next, so_far);
#elif defined(__AVX2__)
  return _mm256_max_ps(next, so_far);
#else
  return next > so_far ? next : so_far;
#endif
}

template <class Comparison>
INLINE bool any_lane(Comparison holds) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask((__m512i)holds, (__m512i)holds);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((Vec)holds);
#else
  return holds[0] | holds[1] | holds[2] | holds[3];
#endif
}

INLINE Vec plus(Vec a, Vec b) { return a + b; }

template <Vec combine(Vec, Vec)>
INLINE float across_lanes(Vec v) {
  UNROLL for (int distance = kLanes / 2; distance; distance /= 2)
    v = combine(v, __builtin_shuffle(v, lane_numbers() ^ distance));
  return v[0];
}

// Each round interleaves the two halves, and log2(kLanes) rounds make a transpose.
INLINE void transpose(Vec (&square)[kLanes]) {
  const Bits low = lane_numbers() / 2 + lane_numbers() % 2 * kLanes, high = low + kLanes / 2;
  UNROLL for (int round = 1; round < kLanes; round *= 2) {
    Vec next[kLanes];
    UNROLL for (int i = 0; i < kLanes; i++)
      next[i] = __builtin_shuffle(square[i / 2], square[i / 2 + kLanes / 2], i % 2 ? high : low);
    UNROLL for (int i = 0; i < kLanes; i++) square[i] = next[i];
  }
}

// 2^f for |f| <= 1/2: a minimax fit with relative error 9e-8, and exact at 0.
template <class Real>
INLINE Real exp2_of_fraction(Real f) {
  Real tail = 5.550733581e-02f + f * (9.671512991e-03f + f * 1.326472731e-03f);
  return 1.0f + f * (6.931470037e-01f + f * (2.402224243e-01f + f * tail));
}

// 2^(x * scale), for products below 127. `Real` is Vec, or float in a loop that g++ vectorises.
// Results under 2^-125 become 0, because denormals slow some processors down a hundredfold.
template <class Real>
INLINE Real exp2_scaled(Real x, float scale) {
  constexpr float kLeast = -125, kRounder = 0x1.8p23f;  // adding kRounder leaves the integer in the low bits
  Real rounded = x * scale + kRounder, whole = rounded - kRounder;
#ifdef __AVX512F__
  if constexpr (std::is_same_v<Real, Vec>) {
    __mmask16 in_range = _mm512_cmp_ps_mask(whole, splat(kLeast), _CMP_NLT_UQ);
    return _mm512_maskz_scalef_ps(in_range, exp2_of_fraction<Vec>(_mm512_fmsub_ps(x, splat(scale), whole)), whole);
  }
#endif
  using Integer = std::conditional_t<std::is_same_v<Real, Vec>, Bits, uint32_t>;
  Real power = bit_cast<Real>((bit_cast<Integer>(rounded) + 127) << 23);
  return whole < kLeast ? Real{} : exp2_of_fraction<Real>(x * scale - whole) * power;
}

// exp(x) for x below 709, in a form that g++ can vectorise. Results under 2^-1021 become 0.
INLINE double exp_of(double x) {
  constexpr double kRounder = 0x1.8p52, kLog2High = 0x1.62e42feep-1, kLog2Low = 0x1.a39ef35793c76p-33;
  const double rounded = x * 0x1.71547652b82fep0 + kRounder, whole = rounded - kRounder;
  const double rest = x - whole * kLog2High - whole * kLog2Low;
  double series = 0, coefficient = 1.0 / 6227020800;  // Taylor's, from 1 / 13! down to 1 / 2!
  UNROLL for (int order = 13; order > 1; coefficient *= order--) series = series * rest + coefficient;
  const double power = bit_cast<double>((bit_cast<uint64_t>(rounded) + 1023) << 52);
  return whole < -1021 ? 0 : (1 + (rest + rest * rest * series)) * power;
}

// Near 0 the formula with exp would cancel, so a minimax fit with relative error 5e-9 takes over.
INLINE float tanh_of(float x) {
  // The product is rounded before exp2 sees it. Otherwise g++ fuses it into exp2's sums in vector code but not in
  // scalar code, and one score has two values.
  float s = x * x, decay = exp2_scaled<float>(-std::fabs(x * 2.885390082f), 1);
  float tail = -5.373971484e-02f + s * (2.063908575e-02f - s * 5.704984708e-03f);
  float near = x + x * s * (-3.333328194e-01f + s * (1.333144220e-01f + s * tail));
  return s < 0.625f * 0.625f ? near : std::copysign((1 - decay) / (1 + decay), x);
}

// Adds the two bfloat16 products in each lane to `sum`. The fallback lets the callers be tested on any processor.
INLINE Vec dot_pairs(Vec sum, Vec a, Vec b) {
#ifdef __AVX512BF16__
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
  return sum + (Vec)((Bits)a & 0xffff0000) * (Vec)((Bits)b & 0xffff0000) + (Vec)((Bits)a << 16) * (Vec)((Bits)b << 16);
#endif
}
