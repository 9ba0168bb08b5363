// Passes over one row, with vectors along it. rows.py is their caller.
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

// Writes 2^(scale * (x - shift)) to `to`, in whole vectors, and returns the sum. This pass is bound by
// arithmetic, so it also fetches as much of what follows: `next_read` and `next_written`, which may be anything.
template <class Stored, class Output>
INLINE float row_exp2(float* to, const Stored* row, int count, float shift, float scale, const Stored* next_read,
                      const Output* next_written) {
  constexpr int kBlock = 32 * kSweep;  // summing in blocks keeps long rows accurate
  Vec total{};
  int i = 0;
  while (i + kSweep <= count) {
    Vec chains[kChains] = {};
    for (int stop = std::min(count, i + kBlock); i + kSweep <= stop; i += kSweep)
      UNROLL for (int c = 0; c < kChains; c++) {
        const int at = i + c * kLanes;
        if (c * kLanes * sizeof(Stored) % 64 == 0) __builtin_prefetch(next_read + at, 0, 2);
        if (c * kLanes * sizeof(Output) % 64 == 0) __builtin_prefetch(next_written + at, 1, 2);
        Vec power = exp2_scaled(load(row + at) - shift, scale);
        store(to + at, power);
        chains[c] += power;
      }
    total += (chains[0] + chains[1]) + (chains[2] + chains[3]);
  }
  for (; i < count; i += kLanes) {
    Vec power = exp2_scaled(load_first(row + i, count - i, -kInfinity) - shift, scale);
    store(to + i, power);
    total += power;
  }
  return across_lanes<plus>(total);
}

template <class Output, class Stored, class Function>
INLINE void map_row(Output* to, const Stored* row, int count, Function function) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) store(to + i, function(load(row + i)));
  if (i < count) store_first(to + i, count - i, function(load_first(row + i, count - i)));
}

template <class Output>
INLINE void row_times(Output* to, const float* row, int count, float factor) {
  map_row(to, row, count, [=](Vec v) { return v * factor; });
}

template <class Output, class Stored>
INLINE void row_minus(Output* to, const Stored* row, int count, float first, float second) {
  map_row(to, row, count, [=](Vec v) { return v - first - second; });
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
