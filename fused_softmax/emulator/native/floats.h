// Floating-point instructions. Each computes in a wider type and rounds once; the ".approx" ones
// therefore come out more exact than on hardware, except for tanh.
#pragma once
#include <algorithm>
#include <cmath>

#include "integers.h"
#include "machine.h"

constexpr Type kF32{kFloat, 32, 1};

inline int fraction_bits(Type type) {
  if (type.kind == kBFloat) return 7;
  return type.bits == 16 ? 10 : 23;
}

inline int exponent_bias(Type type) { return type.kind == kFloat && type.bits == 16 ? 15 : 127; }

inline double decode(u64 bits, Type type) {
  if (type.bits == 64) return bit_cast<double>(bits);
  if (type.bits == 32) return bit_cast<float>(u32(bits));
  if (type.kind == kBFloat) return bit_cast<float>(u32(bits) << 16);
  u32 sign = u32(bits & 0x8000) << 16, magnitude = u32(bits & 0x7fff) << 13;
  if ((bits & 0x7c00) == 0x7c00) return bit_cast<float>(sign | 0x7f800000 | magnitude);
  return double(bit_cast<float>(sign | magnitude)) * 0x1p112;
}

inline double round_to_integer(double value, int rounding) {
  switch (rounding) {
    case kTowardZero: return std::trunc(value);
    case kDown: return std::floor(value);
    case kUp: return std::ceil(value);
    default: return std::nearbyint(value);
  }
}

inline u64 encode(double value, Type type, int rounding = kNearest) {
  if (type.bits == 64) return bit_cast<u64>(value);
  if (type.bits == 32 && rounding == kNearest) return bit_cast<u32>(float(value));
  const int fraction = fraction_bits(type), bias = exponent_bias(type);
  const u64 sign = u64(std::signbit(value)) << (type.bits - 1), infinity = u64(2 * bias + 1) << fraction;
  if (std::isnan(value)) return low_bits(~u64(0), type.bits - 1);
  if (std::isinf(value)) return sign | infinity;
  if (value == 0) return sign;
  // Counting in units of the last place lets a carry out of the fraction step the exponent by itself.
  int exponent = std::max(std::ilogb(value), 1 - bias);
  u64 units = std::fabs(round_to_integer(std::ldexp(value, fraction - exponent), rounding));
  bool may_overflow = rounding == kNearest || rounding == (sign ? kDown : kUp);
  return sign | std::min((u64(exponent + bias - 1) << fraction) + units, infinity - !may_overflow);
}

inline double flushed(Thread& t, double value, Type type) {
  if (!(t.now->flags & kFlush)) return value;
  double smallest_normal = exponent_bias(type) == 15 ? 0x1p-14 : 0x1p-126;
  return std::fabs(value) < smallest_normal ? std::copysign(0.0, value) : value;
}

inline double read_float(Thread& t, int operand, Type type, int part = 0) {
  return flushed(t, decode(t[operand] >> 16 * part, type), type);
}

inline u64 float_result(Thread& t, double value) {
  if (t.now->flags & kSaturate) value = value > 0 ? std::min(value, 1.0) : 0.0;
  return encode(flushed(t, value, t.now->type), t.now->type, t.now->rounding);
}

#define FLOAT(name, expression)                                              \
  HANDLER(name##_float) {                                                    \
    u64 result = 0;                                                          \
    for (int part = 0; part < t.now->type.packed; part++) {                  \
      auto in = [&](int k) { return read_float(t, k, t.now->type, part); };  \
      result |= float_result(t, expression) << 16 * part;                    \
    }                                                                        \
    t[0] = result;                                                           \
  }

inline double fused_multiply_add(Thread& t, double a, double b, double c) {
  bool native = t.now->type.bits == 32 && t.now->rounding == kNearest;
  return native ? std::fma(float(a), float(b), float(c)) : std::fma(a, b, c);
}

inline double larger(Thread& t, double a, double b) {
  return t.now->flags & kKeepNaN && std::isunordered(a, b) ? NAN : std::fmax(a, b);
}

// tanh.approx may be off by 2^-11 of its result, which is enough to matter. So here it always is, in a
// direction that a hash of the input picks. Subnormal inputs and saturated results stay exact.
inline double coarse_tanh(double x) {
  const double exact = std::tanh(x);
  if (!std::isnormal(float(x)) || std::fabs(float(exact)) == 1) return exact;
  const bool upward = bit_cast<u32>(std::fabs(float(x))) * 0x9e3779b97f4a7c15 >> 63;
  return std::clamp(exact * (upward ? 1 + 0x1p-11 : 1 - 0x1p-11), -1.0, 1.0);
}

FLOAT(add, in(1) + in(2))
FLOAT(sub, in(1) - in(2))
FLOAT(mul, in(1) * in(2))
FLOAT(div, in(1) / in(2))
FLOAT(fma, fused_multiply_add(t, in(1), in(2), in(3)))
FLOAT(neg, -in(1))
FLOAT(abs, std::fabs(in(1)))
FLOAT(max, larger(t, in(1), in(2)))
FLOAT(min, -larger(t, -in(1), -in(2)))
FLOAT(copysign, std::copysign(in(2), in(1)))
FLOAT(rcp, 1 / in(1))
FLOAT(sqrt, std::sqrt(in(1)))
FLOAT(rsqrt, 1 / std::sqrt(in(1)))
FLOAT(ex2, std::exp2(in(1)))
FLOAT(lg2, std::log2(in(1)))
FLOAT(sin, std::sin(in(1)))
FLOAT(cos, std::cos(in(1)))
FLOAT(tanh, coarse_tanh(in(1)))

COMPARE(compare_float, compare(t, read_float(t, 1, t.now->type), read_float(t, 2, t.now->type)))

HANDLER(convert_float) {
  u64 result = 0;
  for (int operand = 1; operand <= t.now->type.packed; operand++) {
    double value = read_float(t, operand, t.now->source);
    if (t.now->flags & kIntegral) value = round_to_integer(value, t.now->rounding);
    result = result << 16 | float_result(t, value);
  }
  t[0] = result;
}

// To 10 bits of fraction, with ties away from zero.
HANDLER(round_to_tf32) {
  const u32 bits = t[1];
  t[0] = std::isnan(bit_cast<float>(bits)) ? 0x7fffe000 : (bits + 0x1000) & ~0x1fffu;
}

HANDLER(widen_e4m3) {
  u64 result = 0;
  for (int part = 0; part < 2; part++) {
    const int byte = t[1] >> 8 * part & 0xff, exponent = byte >> 3 & 15, fraction = byte & 7;
    const double size = exponent ? std::ldexp(8 + fraction, exponent - 10) : std::ldexp(fraction, -9);
    const double value = byte & 0x80 ? -size : size;
    result |= encode((byte & 0x7f) == 0x7f ? NAN : value, {kFloat, 16, 1}) << 16 * part;
  }
  t[0] = result;
}

HANDLER(int_to_float) { t[0] = float_result(t, double(integer(t[1], t.now->source))); }

HANDLER(float_to_int) {
  Type type = t.now->type;
  double value = round_to_integer(read_float(t, 1, t.now->source), t.now->rounding);
  Wide limit = Wide(1) << (type.bits - (type.kind == kSigned));
  Wide whole = std::isnan(value) ? 0 : Wide(std::clamp(value, -0x1p65, 0x1p65));
  t[0] = u64(std::clamp(whole, type.kind == kSigned ? -limit : 0, limit - 1));
}
