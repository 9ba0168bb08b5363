// What Arm's NEON does better than portable.h, with its bfloat16 instructions where present.
#pragma once
#include <arm_neon.h>

constexpr int kLanes = 4, kRegisters = 32;

#include "portable.h"

namespace isa {
using namespace portable;

// A signalling NaN is not ignored, but its row's result is NaN either way.
INLINE Vec larger(Vec so_far, Vec next) { return vmaxnmq_f32(so_far, next); }

// g++ negates the comparison in a `?:`, and then takes seven instructions to make that hold for a NaN.
INLINE float pick(bool holds, float if_so, float if_not) {
  const uint32_t mask = -uint32_t(holds);
  return bit_cast<float>((bit_cast<uint32_t>(if_so) & mask) | (bit_cast<uint32_t>(if_not) & ~mask));
}

template <class Comparison>
INLINE bool any_lane(Comparison holds) { return vmaxvq_u32((uint32x4_t)holds); }

// The portable form is told that nothing underflows, so that its `?:` goes.
template <class Real>
INLINE Real times_power_of_two(Real value, Real whole, Real rounded) {
  const Real product = portable::times_power_of_two(value, Real{}, rounded);
  if constexpr (std::is_same_v<Real, Vec>) return (Vec)vbicq_u32((Bits)product, vcltq_f32(whole, splat(kLeastExponent)));
  else return pick(whole < kLeastExponent, 0, product);
}

INLINE Vec sum_each(Vec (&vectors)[kLanes]) {
  return vpaddq_f32(vpaddq_f32(vectors[0], vectors[1]), vpaddq_f32(vectors[2], vectors[3]));
}

// A multiply-add can take its factor from one lane, which saves the instruction that would fill the others.
// g++ does that only for a factor with one use, so these are assembly.
struct Lane {
  float word;
  operator Vec() const { return vdupq_n_f32(word); }
};

INLINE Lane broadcast(const float* word) { return {*word}; }

using portable::add_product;
INLINE Vec add_product(Vec sum, Lane a, Vec b) {
  asm("fmla %0.4s, %1.4s, %2.s[0]" : "+w"(sum) : "w"(b), "w"(a.word));
  return sum;
}

// NEON has no vector of four bytes, so g++ would convert them one by one.
INLINE uint8x8_t as_eight(Bytes bytes) { return (uint8x8_t)vdup_n_u32(bit_cast<uint32_t>(bytes)); }

INLINE Bits zero_extend(Bytes bytes) { return vmovl_u16(vget_low_u16(vmovl_u8(as_eight(bytes)))); }
INLINE Halves sign_extend(Bytes bytes) { return (Halves)vget_low_s16(vmovl_s8((int8x8_t)as_eight(bytes))); }
INLINE HalfPairs sign_extend_two(Halves bytes) { return (HalfPairs)vmovl_s8((int8x8_t)bytes); }

INLINE Vec from_bfloat16(Halves halves) { return (Vec)vshll_n_u16(halves, 16); }
INLINE Vec from_float16(Halves halves) { return vcvt_f32_f16((float16x4_t)halves); }
INLINE Halves to_float16(Vec v) { return (Halves)vcvt_f16_f32(v); }

#ifdef __ARM_FEATURE_BF16_VECTOR_ARITHMETIC
// It rounds its float32 sums to odd and flushes denormals, both far below the rounding of a bfloat16 result.
INLINE Vec dot_pairs(Vec sum, Vec a, Vec b) { return vbfdotq_f32(sum, (bfloat16x8_t)a, (bfloat16x8_t)b); }
INLINE Vec dot_pairs(Vec sum, Lane a, Vec b) {
  asm("bfdot %0.4s, %1.8h, %2.2h[0]" : "+w"(sum) : "w"(b), "w"(a.word));
  return sum;
}

INLINE Halves to_bfloat16(Vec v) { return (Halves)vcvt_bf16_f32(v); }
INLINE Vec narrow_two(Vec first, Vec second) { return (Vec)vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(first), second); }
#endif

INLINE void widen_to_double(double* to, const float* from) { vst1q_f64(to, vcvt_f64_f32(vld1_f32(from))); }

// NEON has no masks, and a call of memcpy would make a loop keep its vectors on the stack.

INLINE uint64_t load_under_eight(const uint8_t* from, int bytes) {
  uint16_t two = 0;
  uint32_t four = 0;
  uint64_t loaded = bytes & 1 ? from[bytes - 1] : 0;
  if (bytes & 2) std::memcpy(&two, from + (bytes & 4), 2), loaded = loaded << 16 | two;
  if (bytes & 4) std::memcpy(&four, from, 4), loaded = loaded << 32 | four;
  return loaded;
}

template <class Vector>
INLINE Vector load_part(const void* from, int bytes) {
  const uint64_t last = load_under_eight((const uint8_t*)from + (bytes & 8), bytes & 7);
  if (sizeof(Vector) <= 8 || bytes < 8) return bit_cast<Vector>(uint64x2_t{last, 0});
  return bit_cast<Vector>(vcombine_u8(vld1_u8((const uint8_t*)from), vcreate_u8(last)));
}

template <class Vector>
INLINE void store_part(void* to, int count, Vector raw) {
  UNROLL for (int lane = 0; lane < kLanes - 1; lane++) {
    const auto element = raw[lane];
    if (lane < count) std::memcpy((char*)to + lane * sizeof element, &element, sizeof element);
  }
}

}  // namespace isa
