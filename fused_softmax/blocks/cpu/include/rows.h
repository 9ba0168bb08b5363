// Softmax passes over one row, with vectors along it. rows.py calls these.
#pragma once
#include "storage.h"

constexpr int kChains = 4;  // independent accumulators, to hide the latency of an addition
constexpr int kSweep = kChains * kLanes;

template <class Stored>
INLINE float row_max(const Stored* row, int count) {
  Vec chains[kChains];
  UNROLL for (Vec& chain : chains) chain = splat(-kInfinity);
  int i = 0;
  for (; i + kSweep <= count; i += kSweep)
    UNROLL for (int c = 0; c < kChains; c++) chains[c] = larger(chains[c], load(row + i + c * kLanes));
  for (; i < count; i += kLanes) chains[0] = larger(chains[0], load_first(row + i, count - i, -kInfinity));
  return across_lanes<larger>(larger(larger(chains[0], chains[1]), larger(chains[2], chains[3])));
}

// Replaces x by 2^(scale * (x - shift)), in whole vectors, and returns the sum.
INLINE float row_exp2(float* row, int count, float shift, float scale) {
  Vec total{};
  for (int i = 0; i < count; i += kLanes) {
    Vec power = exp2_scaled(load_first(row + i, count - i, -kInfinity) - shift, scale);
    store(row + i, power);
    total += power;
  }
  return across_lanes<plus>(total);
}

template <class Output>
INLINE void row_times(Output* to, const float* row, int count, float factor) {
  for (int i = 0; i < count; i += kLanes) store_first(to + i, count - i, load_first(row + i, count - i) * factor);
}

template <class Stored>
INLINE void row_add_scaled(float* to, const Stored* row, int count, float factor) {
  for (int i = 0; i < count; i += kLanes) store(to + i, load(to + i) + factor * load_first(row + i, count - i));
}

template <class Stored>
INLINE float row_dot(const Stored* a, const Stored* b, int count) {
  Vec total{};
  for (int i = 0; i < count; i += kLanes) total += load_first(a + i, count - i) * load_first(b + i, count - i);
  return across_lanes<plus>(total);
}
