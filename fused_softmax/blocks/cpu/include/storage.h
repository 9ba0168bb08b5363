// Loads and stores of float32, bfloat16, float16 and bool (and loads of 8-bit floats), whole vectors or their first lanes.
#pragma once
#include "simd.h"

// TileLang's C target has no 16-bit floats, so programs declare them as these integers.
using BFloat16 = uint16_t;
using Float16 = int16_t;
using Bool = uint8_t;
enum class float8_e4m3fn : uint8_t;  // programs cast their pointers to these two
enum class float8_e5m2 : uint8_t;

template <class Stored>
using Raw = std::conditional_t<sizeof(Stored) == 1, Bytes, std::conditional_t<sizeof(Stored) == 2, Halves, Vec>>;

INLINE Bits zero_extend(Halves halves) {
#if defined(__AVX512F__)
  return (Bits)_mm512_cvtepu16_epi32((__m256i)halves);
#elif defined(__AVX2__)
  return (Bits)_mm256_cvtepu16_epi32((__m128i)halves);
#else
  return __builtin_convertvector(halves, Bits);
#endif
}

INLINE Bits zero_extend(Bytes bytes) {
#if defined(__AVX512F__)
  return (Bits)_mm512_cvtepu8_epi32((__m128i)bytes);
#elif defined(__AVX2__)
  return (Bits)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)bytes));
#else
  return __builtin_convertvector(bytes, Bits);
#endif
}

INLINE Halves sign_extend(Bytes bytes) {
#if defined(__AVX512F__)
  return (Halves)_mm256_cvtepi8_epi16((__m128i)bytes);
#elif defined(__AVX2__)
  return (Halves)_mm_cvtepi8_epi16(_mm_cvtsi64_si128((int64_t)bytes));
#else
  return (__builtin_convertvector(bytes, Halves) ^ 0x80) - 0x80;
#endif
}

// The float16 that is 1/256 of each e4m3. Adding 1 carries out of a NaN alone, and so completes its exponent.
INLINE Halves e4m3_as_float16(Bytes bytes) {
  Halves shifted = sign_extend(bytes) << 7;
  return shifted ^ ((shifted + 0x80) & 0x4000);
}

// `Integer` holds a float16 in its low bits. Multiplying corrects the exponent, of denormals too.
template <class Real, class Integer>
INLINE Real decode_float16(Integer half) {
  Integer magnitude = (half & 0x7fff) << 13, finite = bit_cast<Integer>(bit_cast<Real>(magnitude) * 0x1p112f);
  return bit_cast<Real>((half & 0x8000) << 16 | ((half & 0x7c00) == 0x7c00 ? magnitude | 0x7f800000 : finite));
}

INLINE Bits encode_float16(Vec v) {
  Bits magnitude = (Bits)v & 0x7fffffff;
  Bits normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  Bits denormal = (Bits)((Vec)magnitude + 0.5f) & 0x7ff;  // the addition rounds to units of 2^-24
  Bits beyond = v == v ? Bits{} + 0x7c00 : Bits{} + 0x7e00;
  return ((Bits)v >> 16 & 0x8000) | (magnitude < 113 << 23 ? denormal : magnitude < 143 << 23 ? normal : beyond);
}

template <class Stored>
INLINE Vec widen(Raw<Stored> raw) {
  if constexpr (std::is_same_v<Stored, float>) return raw;
  else if constexpr (std::is_same_v<Stored, Bool>) return (Vec)(zero_extend(raw) << 23);  // 0 or not 0
  else if constexpr (std::is_same_v<Stored, BFloat16>) return (Vec)(zero_extend(raw) << 16);
  else if constexpr (std::is_same_v<Stored, float8_e4m3fn>) return widen<Float16>(e4m3_as_float16(raw)) * 256;
  else if constexpr (std::is_same_v<Stored, float8_e5m2>) return widen<Float16>(sign_extend(raw) << 8);
#if defined(__AVX512F__)
  else return _mm512_cvtph_ps((__m256i)raw);
#elif defined(__AVX2__)
  else return _mm256_cvtph_ps((__m128i)raw);
#else
  else return decode_float16<Vec>(zero_extend(raw));
#endif
}

// Rounds to the nearest, ties to even.
template <class Stored>
INLINE Raw<Stored> narrow(Vec v) {
  if constexpr (std::is_same_v<Stored, float>) return v;
  else if constexpr (std::is_same_v<Stored, Bool>) return __builtin_convertvector((v != 0) & 1, Bytes);
  else if constexpr (std::is_same_v<Stored, BFloat16>) {
#ifdef __AVX512BF16__
    return (Halves)_mm512_cvtneps_pbh(v);
#else
    Bits rounded = ((Bits)v + 0x7fff + ((Bits)v >> 16 & 1)) >> 16;
    return __builtin_convertvector(v == v ? rounded : Bits{} + 0x7fc0, Halves);
#endif
  }
#if defined(__AVX512F__)
  else return (Halves)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  else return (Halves)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#else
  else return __builtin_convertvector(encode_float16(v), Halves);
#endif
}

// Two vectors as one of bfloat16.
INLINE Vec narrow_two(Vec first, Vec second) {
#ifdef __AVX512BF16__
  return (Vec)_mm512_cvtne2ps_pbh(second, first);
#else
  struct Two { Halves first, second; };
  return bit_cast<Vec>(Two{narrow<BFloat16>(first), narrow<BFloat16>(second)});
#endif
}

// The same, with each lane's two values side by side.
INLINE Vec pair_up(Vec even, Vec odd) {
  typedef uint16_t Words __attribute__((vector_size(sizeof(Vec))));
  const Words order = (Words)(lane_numbers() * 0x10001 + (kLanes << 16));
  return (Vec)__builtin_shuffle((Words)narrow_two(even, odd), order);
}

// Twice as many 8-bit floats as there are lanes, exactly, as pairs of bfloat16.
template <class Stored>
INLINE Vec as_bfloat16(Halves raw) {
#ifdef __AVX512F__
  // The exponent is moved and rebiased. A table, by the low five bits, has the denormals, infinity and NaN.
  typedef uint16_t Words __attribute__((vector_size(64)));
  constexpr bool kIsE4m3 = std::is_same_v<Stored, float8_e4m3fn>;
  constexpr Words kE4m3{0, 0x3b00, 0x3b80, 0x3bc0, 0x3c00, 0x3c20, 0x3c40, 0x3c60, 0, 0, 0, 0, 0, 0, 0, 0,
                        0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0x7fc0};
  constexpr Words kE5m2{0, 0x3780, 0x3800, 0x3840, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0,
                        0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0x7f80, 0x7fc0, 0x7fc0, 0x7fc0};
  constexpr uint16_t kShift = kIsE4m3 ? 4 : 5, kRebias = (kIsE4m3 ? 120 : 112) << 7, kHighest = kIsE4m3 ? 1 : 4;
  const Words words = (Words)_mm512_cvtepi8_epi16((__m256i)raw);
  const __m256i doubled = _mm256_add_epi8((__m256i)raw, (__m256i)raw);  // without the sign
  const __mmask32 in_table = _mm256_cmplt_epu8_mask(_mm256_add_epi8(doubled, _mm256_set1_epi8(2 * kHighest)),
                                                    _mm256_set1_epi8(2 * (kHighest + (128 >> kShift))));
  const Words size = (Words)_mm512_mask_permutexvar_epi16((__m512i)(((words & 0x7f) << kShift) + kRebias), in_table,
                                                          (__m512i)words, (__m512i)(kIsE4m3 ? kE4m3 : kE5m2));
  return (Vec)(size | (words & 0x8000));
#else
  struct Two { Bytes low, high; } two = bit_cast<Two>(raw);
  const Bits low = (Bits)widen<Stored>(two.low), high = (Bits)widen<Stored>(two.high), even = lane_numbers() * 2;
  return (Vec)(__builtin_shuffle(low, high, even) >> 16 | __builtin_shuffle(low, high, even + 1));
#endif
}

INLINE float widen_one(BFloat16 raw) { return bit_cast<float>(uint32_t(raw) << 16); }
INLINE float widen_one(Float16 raw) { return decode_float16<float>(uint32_t(uint16_t(raw))); }

template <class Stored>
INLINE Stored narrow_one(float value) { return narrow<Stored>(splat(value))[0]; }

// widen_one(narrow_one(value)), in a form that g++ can vectorise.
template <class Stored>
INLINE float round_like(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  if constexpr (std::is_same_v<Stored, BFloat16>)
    return value == value ? bit_cast<float>((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000) : value;
  const float size = std::fabs(value), rounder = std::max(bit_cast<float>(bits & 0x7f800000), 0x1p-14f) * 0x1p13f;
  return std::copysign(size >= 65520 ? kInfinity : size + rounder - rounder, value);
}

template <class Stored>
INLINE Vec load(const Stored* from) {
  Raw<Stored> raw;
  std::memcpy(&raw, from, sizeof raw);
  return widen<Stored>(raw);
}

template <class Stored>
INLINE void store(Stored* to, Vec v) {
  Raw<Stored> raw = narrow<Stored>(v);
  std::memcpy(to, &raw, sizeof raw);
}

// Widens half a vector of floats to a whole one of doubles. g++ would load twice as many, and shuffle.
INLINE void widen_to_double(double* to, const float* from) {
#if defined(__AVX512F__)
  _mm512_storeu_pd(to, _mm512_cvtps_pd(_mm256_loadu_ps(from)));
#elif defined(__AVX2__)
  _mm256_storeu_pd(to, _mm256_cvtps_pd(_mm_loadu_ps(from)));
#else
  std::copy_n(from, kLanes / 2, to);
#endif
}

// Loads min(bytes, sizeof(Vector)) bytes, and zeroes the rest of the vector.
template <class Vector>
INLINE Vector load_bytes(const void* from, int bytes) {
  Vector raw{};
  if (bytes >= int(sizeof raw)) return std::memcpy(&raw, from, sizeof raw), raw;
#ifdef __AVX512F__
  return bit_cast<Vector>(_mm512_maskz_loadu_epi8((uint64_t(1) << bytes) - 1, from));
#else
  return std::memcpy(&raw, from, bytes), raw;
#endif
}

// These two touch no more than `count` elements.

template <class Stored>
INLINE Vec load_first(const Stored* from, int count) {
  return widen<Stored>(load_bytes<Raw<Stored>>(from, count * sizeof(Stored)));
}

template <class Stored>
INLINE Vec load_first(const Stored* from, int count, float fill) {
  return lane_numbers() < uint32_t(count) ? load_first(from, count) : splat(fill);
}

template <class Stored>
INLINE void store_first(Stored* to, int count, Vec v) {
  if (count >= kLanes) return store(to, v);
  Raw<Stored> raw = narrow<Stored>(v);
#ifdef __AVX512F__
  if constexpr (sizeof(Stored) == 1) _mm_mask_storeu_epi8(to, (1 << count) - 1, (__m128i)raw);
  else if constexpr (sizeof(Stored) == 2) _mm256_mask_storeu_epi16(to, (1 << count) - 1, (__m256i)raw);
  else _mm512_mask_storeu_ps(to, (1 << count) - 1, raw);
#else
  std::memcpy(to, &raw, count * sizeof(Stored));
#endif
}
