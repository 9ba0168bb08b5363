// Integer, bit and predicate instructions.
#pragma once
#include <algorithm>

#include "machine.h"

using Wide = __int128;

inline Wide integer(u64 bits, Type type) {
  i64 value = extend(bits, type);
  return type.kind == kSigned ? Wide(value) : Wide(u64(value));
}

#define INTEGER(name, expression)                                                      \
  HANDLER(name) {                                                                      \
    [[maybe_unused]] const int bits = t.now->type.bits;                                \
    [[maybe_unused]] auto in = [&](int k) { return integer(t[k], t.now->type); };      \
    t[0] = low_bits(u64(expression), bits);                                            \
  }

// Hardware does not trap here, and compilers divide speculatively, so the result is only garbage.
constexpr Wide kQuotientByZero = -1;

INTEGER(add_int, t[1] + t[2])
INTEGER(sub_int, t[1] - t[2])
INTEGER(neg_int, -t[1])
INTEGER(abs_int, in(1) < 0 ? -in(1) : in(1))
INTEGER(min_int, std::min(in(1), in(2)))
INTEGER(max_int, std::max(in(1), in(2)))
INTEGER(div_int, in(2) ? in(1) / in(2) : kQuotientByZero)
INTEGER(rem_int, in(2) ? in(1) % in(2) : kQuotientByZero)
INTEGER(mul_lo, t[1] * t[2])
INTEGER(mad_lo, t[1] * t[2] + t[3])
INTEGER(mul_hi, (unsigned __int128)in(1) * in(2) >> bits)
INTEGER(mad_hi, ((unsigned __int128)in(1) * in(2) >> bits) + t[3])
INTEGER(and_bits, t[1] & t[2])
INTEGER(or_bits, t[1] | t[2])
INTEGER(xor_bits, t[1] ^ t[2])
INTEGER(not_bits, ~t[1])
INTEGER(shl_bits, u32(t[2]) >= 64 ? 0 : t[1] << u32(t[2]))
INTEGER(shr_bits, in(1) >> std::min(u32(t[2]), 64u))
INTEGER(popc_bits, __builtin_popcountll(u64(in(1))))
INTEGER(clz_bits, in(1) ? __builtin_clzll(u64(in(1))) - (64 - bits) : bits)
INTEGER(select, t[3] & 1 ? t[1] : t[2])

inline u64 wide_product(Thread& t) { return u64(extend(t[1], t.now->type)) * extend(t[2], t.now->type); }
HANDLER(mul_wide) { t[0] = low_bits(wide_product(t), 2 * t.now->type.bits); }
HANDLER(mad_wide) { t[0] = low_bits(wide_product(t) + t[3], 2 * t.now->type.bits); }

// dp2a: the two halves of one word times the two lowest `bytes`, unsigned. NVRTC uses it for small indices.
inline u64 dot_halves(u64 halves, u64 bytes) {
  return (halves & 0xffff) * (bytes & 255) + (halves >> 16 & 0xffff) * (bytes >> 8 & 255);
}
INTEGER(dot_halves_lo, dot_halves(t[1], t[2]) + t[3])
INTEGER(dot_halves_hi, dot_halves(t[1], t[2] >> 16) + t[3])

HANDLER(convert_int) { t[0] = extend(extend(t[1], t.now->source), t.now->type); }

HANDLER(move) { t[0] = t[1]; }

HANDLER(pack) {
  int parts = t.now->operand_count - 1, bits = t.now->type.bits / parts;
  u64 whole = 0;
  for (int i = 0; i < parts; i++) whole |= low_bits(t[1 + i], bits) << i * bits;
  t[0] = whole;
}

HANDLER(unpack) {
  int parts = t.now->operand_count - 1, bits = t.now->type.bits / parts;
  u64 whole = t[parts];
  for (int i = 0; i < parts; i++) t[i] = low_bits(whole >> i * bits, bits);
}

HANDLER(extract_field) {
  Type type = t.now->type;
  int position = std::min<int>(t[2] & 255, type.bits), length = std::min<int>(t[3] & 255, type.bits);
  u64 field = u64(integer(t[1], type) >> position);
  t[0] = length ? low_bits(extend(field, {type.kind, length, 1}), type.bits) : 0;
}

HANDLER(insert_field) {
  int position = t[3] & 255, length = t[4] & 255;
  if (position >= t.now->type.bits) position = length = 0;
  u64 field = low_bits(~u64(0), length) << position;
  t[0] = low_bits((t[2] & ~field) | (t[1] << position & field), t.now->type.bits);
}

// Operands: result, three inputs, and the truth table.
HANDLER(look_up_bits) {
  u32 result = 0;
  for (int row = 0; row < 8; row++)
    if (t[4] >> row & 1) result |= (row & 4 ? t[1] : ~t[1]) & (row & 2 ? t[2] : ~t[2]) & (row & 1 ? t[3] : ~t[3]);
  t[0] = result;
}

inline u32 bit_mask(u32 position, u32 width) { return low_bits(~u64(0), width) << position; }
HANDLER(mask_wrap) { t[0] = bit_mask(t[1] & 31, t[2] & 31); }
HANDLER(mask_clamp) { t[0] = bit_mask(std::min(u32(t[1]), 32u), std::min(u32(t[2]), 32u)); }

// The highest bit that differs from the sign, or -1.
inline int highest_bit(Thread& t) {
  Wide value = integer(t[1], t.now->type);
  u64 bits = value < 0 ? ~value : value;
  return bits ? 63 - __builtin_clzll(bits) : -1;
}

HANDLER(find_bit) { t[0] = u32(highest_bit(t)); }
HANDLER(find_shift) { t[0] = highest_bit(t) < 0 ? ~0u : t.now->type.bits - 1 - highest_bit(t); }

inline u64 joined(Thread& t) { return t[2] << 32 | u32(t[1]); }
HANDLER(funnel_l_wrap) { t[0] = joined(t) << (t[3] & 31) >> 32; }
HANDLER(funnel_r_wrap) { t[0] = u32(joined(t) >> (t[3] & 31)); }
HANDLER(funnel_l_clamp) { t[0] = joined(t) << std::min(u32(t[3]), 32u) >> 32; }
HANDLER(funnel_r_clamp) { t[0] = u32(joined(t) >> std::min(u32(t[3]), 32u)); }

HANDLER(permute_bytes) {
  u32 result = 0;
  for (int i = 0; i < 4; i++) {
    int selector = t[3] >> 4 * i & 15;
    u8 byte = joined(t) >> 8 * (selector & 7);
    bool spread_sign = selector & 8;
    result |= u32(spread_sign ? u8(int8_t(byte) >> 7) : byte) << 8 * i;
  }
  t[0] = result;
}

// A comparison's `count` is the set of outcomes that make it true.
enum Outcome { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

template <class Number>
bool compare(Thread& t, Number a, Number b) {
  if (a < b) return t.now->count & kLess;
  if (a == b) return t.now->count & kEqual;
  return t.now->count & (a > b ? kGreater : kUnordered);
}

// With a boolean operator, the operands after the two numbers are a predicate and the complement's result.
#define COMPARE_AND_COMBINE(name, outcome, op)   \
  HANDLER(name) {                                \
    const bool holds = outcome, other = t[3] & 1; \
    t[0] = holds op other, t[4] = (!holds) op other; \
  }

#define COMPARE(name, outcome)                \
  HANDLER(name) { t[0] = outcome; }           \
  COMPARE_AND_COMBINE(name##_and, outcome, &) \
  COMPARE_AND_COMBINE(name##_or, outcome, |)  \
  COMPARE_AND_COMBINE(name##_xor, outcome, ^)

COMPARE(compare_int, compare(t, integer(t[1], t.now->type), integer(t[2], t.now->type)))
