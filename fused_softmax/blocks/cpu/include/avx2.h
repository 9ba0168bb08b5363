// What AVX2, with FMA and F16C, does better than portable.h.
#pragma once
#include <immintrin.h>

constexpr int kLanes = 8, kRegisters = 16;

#include "portable.h"

namespace isa {
using namespace portable;

INLINE Vec larger(Vec so_far, Vec next) { return _mm256_max_ps(next, so_far); }

template <class Comparison>
INLINE bool any_lane(Comparison holds) { return _mm256_movemask_ps((Vec)holds); }

// Most shuffles stay within 16 bytes. So the four quarters are transposed in place, and two then change places.
INLINE void transpose(Vec (&square)[kLanes]) {
  Vec pairs[kLanes], quarters[kLanes];
  UNROLL for (int i = 0; i < kLanes; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(square[i], square[i + 1]);
    pairs[i + 1] = _mm256_unpackhi_ps(square[i], square[i + 1]);
  }
  UNROLL for (int i = 0; i < kLanes; i += 2) {
    const int first = i / 4 * 4 + i / 2 % 2;
    quarters[i] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0x44);
    quarters[i + 1] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0xee);
  }
  UNROLL for (int i = 0; i < 4; i++) {
    square[i] = _mm256_permute2f128_ps(quarters[i], quarters[i + 4], 0x20);
    square[i + 4] = _mm256_permute2f128_ps(quarters[i], quarters[i + 4], 0x31);
  }
}

INLINE Vec sum_each(Vec (&vectors)[kLanes]) {
  auto sum_pairs = [](Vec a, Vec b) { return _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xdd); };
  const Vec first = sum_pairs(sum_pairs(vectors[0], vectors[1]), sum_pairs(vectors[2], vectors[3]));
  const Vec second = sum_pairs(sum_pairs(vectors[4], vectors[5]), sum_pairs(vectors[6], vectors[7]));
  return _mm256_blend_ps(first, second, 0xf0) + _mm256_permute2f128_ps(first, second, 0x21);
}

INLINE Bits zero_extend(Bytes bytes) { return (Bits)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)bytes)); }
INLINE Halves sign_extend(Bytes bytes) { return (Halves)_mm_cvtepi8_epi16(_mm_cvtsi64_si128((int64_t)bytes)); }
INLINE HalfPairs sign_extend_two(Halves bytes) { return (HalfPairs)_mm256_cvtepi8_epi16((__m128i)bytes); }

// The load fills both halves of the register, so one shuffle does the rest. A byte of 0x80 picks 0.
INLINE Vec from_bfloat16(Halves halves) {
  const Bits order = lane_numbers() * 0x02020000 + 0x01008080;
  return (Vec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)halves), (__m256i)order);
}

INLINE Vec from_float16(Halves halves) { return _mm256_cvtph_ps((__m128i)halves); }
INLINE Halves to_float16(Vec v) { return (Halves)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }

INLINE Halves to_bfloat16(Vec v) {
  const __m256i encoded = (__m256i)encode_bfloat16(v);
  return (Halves)_mm_packus_epi32(_mm256_castsi256_si128(encoded), _mm256_extracti128_si256(encoded, 1));
}

INLINE void widen_to_double(double* to, const float* from) { _mm256_storeu_pd(to, _mm256_cvtps_pd(_mm_loadu_ps(from))); }

// The masked instructions move whole words. Up to three bytes are left over.

INLINE __m256i first_words(int count) { return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), (__m256i)lane_numbers()); }

template <class Vector>
INLINE Vector load_part(const void* from, int bytes) {
  Bits words = (Bits)_mm256_maskload_ps((const float*)from, first_words(bytes / 4));
  if (bytes & 3) {
    const uint8_t* rest = (const uint8_t*)from + (bytes & -4);
    const uint32_t last = rest[0] | (bytes & 2 ? rest[1] << 8 : 0) | ((bytes & 3) == 3 ? rest[2] << 16 : 0);
    words |= (Bits)(lane_numbers() == uint32_t(bytes / 4)) & last;
  }
  return bit_cast<Vector>(words);
}

using portable::store_part;
INLINE void store_part(void* to, int count, Vec raw) { _mm256_maskstore_ps((float*)to, first_words(count), raw); }
INLINE void store_part(void* to, int count, Halves raw) {
  _mm_maskstore_ps((float*)to, _mm256_castsi256_si128(first_words(count / 2)), (__m128)raw);
  if (count & 1) ((uint16_t*)to)[count - 1] = raw[count - 1];
}

}  // namespace isa
