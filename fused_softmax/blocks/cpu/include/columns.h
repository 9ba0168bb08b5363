// Softmax passes over a transposed tile, which is stored as `count` lines of `Slots` floats. Each lane holds
// a row of its own, so no reduction crosses lanes. columns.py calls these.
#pragma once
#include "storage.h"

constexpr int kStrip = 4;  // vectors of a line that are worked on together

template <int Slots>
void column_max(float* maxima, const float* tile, int count) {
  static_assert(Slots % (kStrip * kLanes) == 0);
  for (int slot = 0; slot < Slots; slot += kStrip * kLanes) {
    Vec highest[kStrip];
    UNROLL for (Vec& each : highest) each = splat(-kInfinity);
    for (int line = 0; line < count; line++)
      UNROLL for (int v = 0; v < kStrip; v++)
        highest[v] = larger(highest[v], load(tile + line * Slots + slot + v * kLanes));
    UNROLL for (int v = 0; v < kStrip; v++) store(maxima + slot + v * kLanes, highest[v]);
  }
}

// Replaces x by 2^(scale * (x - shift)).
template <int Slots>
void column_exp2(float* sums, float* tile, int count, const float* shift, float scale) {
  for (int slot = 0; slot < Slots; slot += kStrip * kLanes) {
    Vec total[kStrip] = {}, shifts[kStrip];
    UNROLL for (int v = 0; v < kStrip; v++) shifts[v] = load(shift + slot + v * kLanes);
    for (int line = 0; line < count; line++)
      UNROLL for (int v = 0; v < kStrip; v++) {
        float* at = tile + line * Slots + slot + v * kLanes;
        Vec power = exp2_scaled(load(at) - shifts[v], scale);
        store(at, power);
        total[v] += power;
      }
    UNROLL for (int v = 0; v < kStrip; v++) store(sums + slot + v * kLanes, total[v]);
  }
}
