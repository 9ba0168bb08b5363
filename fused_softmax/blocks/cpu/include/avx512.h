// What AVX-512 does better than portable.h, with its bfloat16 instructions where present.
#pragma once
#include <immintrin.h>

constexpr int kLanes = 16, kRegisters = 32;

#include "portable.h"

namespace isa {
using namespace portable;

INLINE Vec larger(Vec so_far, Vec next) { return _mm512_max_ps(next, so_far); }

template <class Comparison>
INLINE bool any_lane(Comparison holds) { return _mm512_test_epi32_mask((__m512i)holds, (__m512i)holds); }

template <class Real>
INLINE Real times_power_of_two(Real value, Real whole, Real rounded) {
  if constexpr (std::is_same_v<Real, Vec>)
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(whole, splat(kLeastExponent), _CMP_NLT_UQ), value, whole);
  else return portable::times_power_of_two(value, whole, rounded);
}

INLINE Bits zero_extend(Bytes bytes) { return (Bits)_mm512_cvtepu8_epi32((__m128i)bytes); }
INLINE Halves sign_extend(Bytes bytes) { return (Halves)_mm256_cvtepi8_epi16((__m128i)bytes); }
INLINE HalfPairs sign_extend_two(Halves bytes) { return (HalfPairs)_mm512_cvtepi8_epi16((__m256i)bytes); }

INLINE Vec from_bfloat16(Halves halves) { return (Vec)((Bits)_mm512_cvtepu16_epi32((__m256i)halves) << 16); }
INLINE Vec from_float16(Halves halves) { return _mm512_cvtph_ps((__m256i)halves); }
INLINE Halves to_float16(Vec v) { return (Halves)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }

#ifdef __AVX512BF16__
INLINE Vec dot_pairs(Vec sum, Vec a, Vec b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }
INLINE Halves to_bfloat16(Vec v) { return (Halves)_mm512_cvtneps_pbh(v); }
INLINE Vec narrow_two(Vec first, Vec second) { return (Vec)_mm512_cvtne2ps_pbh(second, first); }
#endif

// The exponent is moved and rebiased. A table, by the low five bits, has the denormals, infinity and NaN.
template <class Float8>
INLINE Vec as_bfloat16(Halves raw) {
  constexpr bool kIsE4m3 = std::is_same_v<Float8, float8_e4m3fn>;
  constexpr HalfPairs kE4m3{0, 0x3b00, 0x3b80, 0x3bc0, 0x3c00, 0x3c20, 0x3c40, 0x3c60, 0, 0, 0, 0, 0, 0, 0, 0,
                        0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0x7fc0};
  constexpr HalfPairs kE5m2{0, 0x3780, 0x3800, 0x3840, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0,
                        0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0x7f80, 0x7fc0, 0x7fc0, 0x7fc0};
  constexpr uint16_t kShift = kIsE4m3 ? 4 : 5, kRebias = (kIsE4m3 ? 120 : 112) << 7, kHighest = kIsE4m3 ? 1 : 4;
  const HalfPairs words = sign_extend_two(raw);
  const __m256i doubled = _mm256_add_epi8((__m256i)raw, (__m256i)raw);  // without the sign
  const __mmask32 in_table = _mm256_cmplt_epu8_mask(_mm256_add_epi8(doubled, _mm256_set1_epi8(2 * kHighest)),
                                                    _mm256_set1_epi8(2 * (kHighest + (128 >> kShift))));
  const HalfPairs size = (HalfPairs)_mm512_mask_permutexvar_epi16((__m512i)(((words & 0x7f) << kShift) + kRebias), in_table,
                                                          (__m512i)words, (__m512i)(kIsE4m3 ? kE4m3 : kE5m2));
  return (Vec)(size | (words & 0x8000));
}

INLINE void widen_to_double(double* to, const float* from) { _mm512_storeu_pd(to, _mm512_cvtps_pd(_mm256_loadu_ps(from))); }

template <class Vector>
INLINE Vector load_part(const void* from, int bytes) {
  return bit_cast<Vector>(_mm512_maskz_loadu_epi8((uint64_t(1) << bytes) - 1, from));
}

INLINE void store_part(void* to, int count, Bytes raw) { _mm_mask_storeu_epi8(to, (1 << count) - 1, (__m128i)raw); }
INLINE void store_part(void* to, int count, Halves raw) { _mm256_mask_storeu_epi16(to, (1 << count) - 1, (__m256i)raw); }
INLINE void store_part(void* to, int count, Vec raw) { _mm512_mask_storeu_ps(to, (1 << count) - 1, raw); }

}  // namespace isa
