// The vector types, and every primitive that an instruction set may do better, in plain C++.
// The file that includes this one has defined kLanes. simd.h lists the primitives.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 32")

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef uint16_t HalfPairs __attribute__((vector_size(4 * kLanes)));
typedef uint8_t Bytes __attribute__((vector_size(kLanes)));

enum class float8_e4m3fn : uint8_t;  // programs cast their pointers to these two
enum class float8_e5m2 : uint8_t;

constexpr float kInfinity = __builtin_inff();
constexpr float kRounder = 0x1.8p23f;  // adding this rounds to an integer, which is left in the low bits
constexpr float kBiasedRounder = kRounder + 127;  // the same, and leaves it as a float's exponent field has it
constexpr float kLeastExponent = -125;  // below it, a power of two is 0: denormals slow some processors a hundredfold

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

// The float16 that is each e5m2, or 1/256 of each e4m3. They come sign-extended.
template <class Float8, class Shorts>
INLINE Shorts float8_as_float16(Shorts extended) {
  if constexpr (std::is_same_v<Float8, float8_e5m2>) return extended << 8;
  const Shorts shifted = extended << 7;
  return shifted ^ ((shifted + 0x80) & 0x4000);  // adding 1 carries out of a NaN alone, and completes its exponent
}

template <class Float8>
constexpr float kFloat8Scale = std::is_same_v<Float8, float8_e4m3fn> ? 256 : 1;  // which undoes that

// `Integer` holds a float16 in its low bits. Multiplying corrects the exponent, of denormals too.
template <class Real, class Integer>
INLINE Real decode_float16(Integer half) {
  Integer magnitude = (half & 0x7fff) << 13, finite = bit_cast<Integer>(bit_cast<Real>(magnitude) * 0x1p112f);
  return bit_cast<Real>((half & 0x8000) << 16 | ((half & 0x7c00) == 0x7c00 ? magnitude | 0x7f800000 : finite));
}

// The nearest bfloat16, with ties to even, in each lane's low bits.
INLINE Bits encode_bfloat16(Vec v) {
  const Bits rounded = ((Bits)v + 0x7fff + ((Bits)v >> 16 & 1)) >> 16;
  return v == v ? rounded : Bits{} + 0x7fc0;
}

namespace portable {

// The maximum, ignoring a NaN in `next`. The exponentials carry that NaN to the result instead.
INLINE Vec larger(Vec so_far, Vec next) { return next > so_far ? next : so_far; }

// A choice by a comparison of floats, in a loop that g++ vectorises.
INLINE float pick(bool holds, float if_so, float if_not) { return holds ? if_so : if_not; }

template <class Comparison>
INLINE bool any_lane(Comparison holds) {
  int any = 0;
  UNROLL for (int lane = 0; lane < kLanes; lane++) any |= holds[lane];
  return any;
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

// Lane i of the result is the sum of the lanes of vectors[i].
INLINE Vec sum_each(Vec (&vectors)[kLanes]) {
  const Bits even = lane_numbers() * 2, odd = even + 1;
  UNROLL for (int left = kLanes / 2; left; left /= 2)
    UNROLL for (int i = 0; i < left; i++) {
      Vec a = vectors[2 * i], b = vectors[2 * i + 1];
      vectors[i] = __builtin_shuffle(a, b, even) + __builtin_shuffle(a, b, odd);
    }
  return vectors[0];
}

// value * 2^whole, or 0 below kLeastExponent. `rounded` is whole + kBiasedRounder. `Real` is Vec or float.
template <class Real>
INLINE Real times_power_of_two(Real value, Real whole, Real rounded) {
  using Integer = std::conditional_t<std::is_same_v<Real, Vec>, Bits, uint32_t>;
  return whole < kLeastExponent ? Real{} : value * bit_cast<Real>(bit_cast<Integer>(rounded) << 23);
}

// A panel's word in every lane, as the `a` of the next two.
INLINE Vec broadcast(const float* word) {
  uint32_t bits;  // it may be a pair of bfloat16
  std::memcpy(&bits, word, sizeof bits);
  return (Vec)(Bits{} + bits);
}

INLINE Vec add_product(Vec sum, Vec a, Vec b) { return sum + a * b; }

// Adds the two bfloat16 products in each lane to `sum`. This form lets the callers be tested on any processor.
INLINE Vec dot_pairs(Vec sum, Vec a, Vec b) {
  return sum + (Vec)((Bits)a & 0xffff0000) * (Vec)((Bits)b & 0xffff0000) + (Vec)((Bits)a << 16) * (Vec)((Bits)b << 16);
}

INLINE Bits zero_extend(Bytes bytes) { return __builtin_convertvector(bytes, Bits); }
INLINE Halves sign_extend(Bytes bytes) { return (__builtin_convertvector(bytes, Halves) ^ 0x80) - 0x80; }

// The same for twice as many bytes.
INLINE HalfPairs sign_extend_two(Halves bytes) {
  typedef int8_t Signed __attribute__((vector_size(sizeof bytes)));
  return __builtin_convertvector((Signed)bytes, HalfPairs);
}

INLINE Vec from_bfloat16(Halves halves) { return (Vec)(__builtin_convertvector(halves, Bits) << 16); }
INLINE Vec from_float16(Halves halves) { return decode_float16<Vec>(__builtin_convertvector(halves, Bits)); }

// The next three round to the nearest, with ties to even.

INLINE Halves to_float16(Vec v) {
  Bits magnitude = (Bits)v & 0x7fffffff;
  Bits normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  Bits denormal = (Bits)((Vec)magnitude + 0.5f) & 0x7ff;  // the addition rounds to units of 2^-24
  Bits beyond = v == v ? Bits{} + 0x7c00 : Bits{} + 0x7e00;
  Bits size = magnitude < 113 << 23 ? denormal : magnitude < 143 << 23 ? normal : beyond;
  return __builtin_convertvector(((Bits)v >> 16 & 0x8000) | size, Halves);
}

INLINE Halves to_bfloat16(Vec v) { return __builtin_convertvector(encode_bfloat16(v), Halves); }

// Two vectors as one of bfloat16.
INLINE Vec narrow_two(Vec first, Vec second) {
  struct Two { Halves first, second; };
  return bit_cast<Vec>(Two{to_bfloat16(first), to_bfloat16(second)});
}

// Twice as many 8-bit floats as there are lanes, exactly, as pairs of bfloat16.
template <class Float8>
INLINE Vec as_bfloat16(Halves raw) {
  struct Two { Bytes low, high; } two = bit_cast<Two>(raw);
  auto widened = [](Bytes bytes) {
    return (Bits)(from_float16(float8_as_float16<Float8>(sign_extend(bytes))) * kFloat8Scale<Float8>);
  };
  const Bits low = widened(two.low), high = widened(two.high), even = lane_numbers() * 2;
  return (Vec)(__builtin_shuffle(low, high, even) >> 16 | __builtin_shuffle(low, high, even + 1));
}

// Widens half a vector of floats to a whole one of doubles. g++ would load twice as many, and shuffle.
INLINE void widen_to_double(double* to, const float* from) { std::copy_n(from, kLanes / 2, to); }

// Loads fewer bytes than a `Vector` has, and zeroes the rest of it.
template <class Vector>
INLINE Vector load_part(const void* from, int bytes) {
  Vector raw{};
  std::memcpy(&raw, from, bytes);
  return raw;
}

// Stores the first `count` lanes, which are fewer than all.
template <class Vector>
INLINE void store_part(void* to, int count, Vector raw) {
  std::memcpy(to, &raw, count * sizeof raw[0]);
}

}  // namespace portable
