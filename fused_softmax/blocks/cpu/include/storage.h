// Loads and stores of float32, bfloat16, float16 and bool (and loads of 8-bit floats), whole vectors or their first lanes.
#pragma once
#include "simd.h"

// TileLang's C target has no 16-bit floats, so programs declare them as these integers.
using BFloat16 = uint16_t;
using Float16 = int16_t;
using Bool = uint8_t;

template <class Stored>
using Raw = std::conditional_t<sizeof(Stored) == 1, Bytes, std::conditional_t<sizeof(Stored) == 2, Halves, Vec>>;

template <class Stored>
INLINE Vec widen(Raw<Stored> raw) {
  if constexpr (std::is_same_v<Stored, float>) return raw;
  else if constexpr (std::is_same_v<Stored, Bool>) return (Vec)(zero_extend(raw) << 23);  // 0 or not 0
  else if constexpr (std::is_same_v<Stored, BFloat16>) return from_bfloat16(raw);
  else if constexpr (std::is_same_v<Stored, Float16>) return from_float16(raw);
  else return from_float16(float8_as_float16<Stored>(sign_extend(raw))) * kFloat8Scale<Stored>;
}

// Rounds to the nearest, ties to even.
template <class Stored>
INLINE Raw<Stored> narrow(Vec v) {
  if constexpr (std::is_same_v<Stored, float>) return v;
  else if constexpr (std::is_same_v<Stored, Bool>) return __builtin_convertvector((v != 0) & 1, Bytes);
  else if constexpr (std::is_same_v<Stored, BFloat16>) return to_bfloat16(v);
  else return to_float16(v);
}

// Two vectors as one of bfloat16, with each lane's two values side by side.
INLINE Vec pair_up(Vec even, Vec odd) {
  const HalfPairs order = (HalfPairs)(lane_numbers() * 0x10001 + (kLanes << 16));
  return (Vec)__builtin_shuffle((HalfPairs)narrow_two(even, odd), order);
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

// Loads min(bytes, sizeof(Vector)) bytes, and zeroes the rest of the vector.
template <class Vector>
INLINE Vector load_bytes(const void* from, int bytes) {
  if (bytes < int(sizeof(Vector))) return load_part<Vector>(from, bytes);
  Vector raw;
  std::memcpy(&raw, from, sizeof raw);
  return raw;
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
  if (count >= kLanes) store(to, v);
  else store_part(to, count, narrow<Stored>(v));
}
