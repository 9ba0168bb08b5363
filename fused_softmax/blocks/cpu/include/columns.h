// Softmax passes over a transposed tile, which is stored as `count` lines of `Slots` floats. Each lane holds
// a row of its own, so no reduction crosses lanes. Only the first `used` are worked on. columns.py calls these.
#pragma once
#include "storage.h"

constexpr int kStrip = kRegisters / 8;  // vectors of a line that are worked on together

INLINE int whole_vectors(int slots) { return (slots + kLanes - 1) & -kLanes; }

// Calls visit(first slot, Vectors) on whole strips, and then on single vectors.
template <class Visit>
INLINE void in_strips(int used, Visit visit) {
  int slot = 0;
  for (; slot + kStrip * kLanes <= used; slot += kStrip * kLanes) visit(slot, std::integral_constant<int, kStrip>{});
  for (; slot < used; slot += kLanes) visit(slot, std::integral_constant<int, 1>{});
}

template <int Slots>
NOINLINE void column_max(float* maxima, const float* tile, int count, int used) {
  in_strips(used, [=](int slot, auto vectors) __attribute__((always_inline)) {
    constexpr int kVectors = vectors;
    Vec highest[kVectors];
    UNROLL for (Vec& each : highest) each = splat(-kInfinity);
    for (int line = 0; line < count; line++)
      UNROLL for (int v = 0; v < kVectors; v++)
        highest[v] = larger(highest[v], load(tile + line * Slots + slot + v * kLanes));
    UNROLL for (int v = 0; v < kVectors; v++) store(maxima + slot + v * kLanes, highest[v]);
  });
}

// Replaces x by 2^(scale * (x - shift)).
template <int Slots>
NOINLINE void column_exp2(float* sums, float* tile, int count, int used, const float* shift, float scale) {
  in_strips(used, [=](int slot, auto vectors) __attribute__((always_inline)) {
    constexpr int kVectors = vectors;
    Vec total[kVectors] = {}, shifts[kVectors];
    UNROLL for (int v = 0; v < kVectors; v++) shifts[v] = load(shift + slot + v * kLanes);
    for (int line = 0; line < count; line++)
      UNROLL for (int v = 0; v < kVectors; v++) {
        float* at = tile + line * Slots + slot + v * kLanes;
        Vec power = exp2_scaled(load(at) - shifts[v], scale);
        store(at, power);
        total[v] += power;
      }
    UNROLL for (int v = 0; v < kVectors; v++) store(sums + slot + v * kLanes, total[v]);
  });
}

// Late in a long row, the maxima often stay as they were, and the factors are all 1.
template <int Slots>
NOINLINE void column_scale(float* tile, int count, int used, const float* factors) {
  in_strips(used, [=](int slot, auto vectors) __attribute__((always_inline)) {
    constexpr int kVectors = vectors;
    Vec own[kVectors];
    bool changes = false;
    UNROLL for (int v = 0; v < kVectors; v++) own[v] = load(factors + slot + v * kLanes), changes |= any_lane(own[v] != 1);
    for (float* at = tile + slot; changes && at < tile + count * Slots; at += Slots)
      UNROLL for (int v = 0; v < kVectors; v++) store(at + v * kLanes, load(at + v * kLanes) * own[v]);
  });
}
