// Products of a few float rows with many rows of a tensor. Memory limits them, so nothing is packed.
// Row i of the tensor starts at base + rows[i] and has `dim` elements. panels.py is their caller.
#pragma once
#include "storage.h"

constexpr int kRowsAhead = 16;  // rows are far apart, so the processor does not fetch them by itself

template <class Stored>
INLINE void prefetch_row(const Stored* row, int dim) {
  for (int i = 0; i < dim; i += 64 / sizeof(Stored)) __builtin_prefetch(row + i, 0, 2);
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

// Calls visit(first, Size) on groups of 4, 2 and 1 that together cover `count`.
template <class Visit>
INLINE void in_groups(int count, Visit visit) {
  int first = 0;
  for (; first + 4 <= count; first += 4) visit(first, std::integral_constant<int, 4>{});
  if (count & 2) visit(first, std::integral_constant<int, 2>{});
  if (count & 1) visit(count - 1, std::integral_constant<int, 1>{});
}

// c[i][j] = a[i] . row j. Lines of `a` are filled up with zeros, and those of `c` have room for whole vectors.
template <class Stored>
void dot_rows(float* c, int c_pitch, const float* a, int a_pitch, int a_rows, const Stored* base,
              const int64_t* rows, int count, int dim) {
  in_groups(a_rows, [&](int first, auto group) {
    constexpr int kTogether = kLanes / group;
    for (int j = 0; j < count; j += kTogether) {
      const Stored* b[kTogether];
      UNROLL for (int t = 0; t < kTogether; t++) {
        b[t] = base + rows[std::min(j + t, count - 1)];
        if (j + t + kRowsAhead < count) prefetch_row(base + rows[j + t + kRowsAhead], dim);
      }
      Vec sums[kLanes] = {};
      auto add_products = [&](int at, int width) __attribute__((always_inline)) {
        UNROLL for (int t = 0; t < kTogether; t++) {
          Vec piece = load_first(b[t] + at, width);
          UNROLL for (int i = 0; i < group; i++) sums[i * kTogether + t] += load(a + (first + i) * a_pitch + at) * piece;
        }
      };
      int at = 0;
      for (; at + kLanes <= dim; at += kLanes) add_products(at, kLanes);
      if (at < dim) add_products(at, dim - at);
      const Vec dots = sum_each(sums);
      UNROLL for (int i = 0; i < group; i++)
        std::memcpy(c + (first + i) * c_pitch + j, (const float*)&dots + i * kTogether, kTogether * sizeof(float));
    }
  });
}

// c[i] += the sum over j of a[i][j] * row j. Lines of `c` have room for whole strips.
template <class Stored>
void add_weighted_rows(float* c, int c_pitch, const float* a, int a_pitch, int a_rows, const Stored* base,
                       const int64_t* rows, int count, int dim) {
  constexpr int kVectors = kRegisters / 8, kWidth = kVectors * kLanes;
  for (int run = 0; run < count; run += kRowsAhead)
    in_groups(a_rows, [&](int first, auto group) {
      auto add_strip = [&](int at, int width) __attribute__((always_inline)) {
        Vec sums[group][kVectors] = {};
        for (int j = run; j < std::min(run + kRowsAhead, count); j++) {
          if (j + kRowsAhead < count) prefetch_row(base + rows[j + kRowsAhead] + at, width);
          UNROLL for (int v = 0; v < kVectors; v++) {
            Vec piece = load_first(base + rows[j] + at + v * kLanes, std::max(width - v * kLanes, 0));
            UNROLL for (int i = 0; i < group; i++) sums[i][v] += a[(first + i) * a_pitch + j] * piece;
          }
        }
        UNROLL for (int i = 0; i < group; i++)
          UNROLL for (int v = 0; v < kVectors; v++) {
            float* to = c + (first + i) * c_pitch + at + v * kLanes;
            store(to, load(to) + sums[i][v]);
          }
      };
      int at = 0;
      for (; at + kWidth <= dim; at += kWidth) add_strip(at, kWidth);
      if (at < dim) add_strip(at, dim - at);
    });
}
