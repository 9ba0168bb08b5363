// Decode's matmuls: a few float rows times many rows of a tensor. They are memory-bound, so nothing is packed.
// panels.py calls these.
#pragma once
#include "matmul.h"
#include "panels.h"

constexpr int kRun = 16;  // rows that every head processes before any moves on; PREFETCH_ROWS in panels.py

// The rows of adjacent KV heads. Row i of head h starts at base + h * head_stride + rows[i]. The matmul uses
// the first `count` rows. The rest, up to `known`, are only prefetched, for the next one.
template <class Stored>
struct Heads {
  const Stored* base;
  const int64_t* rows;
  int known, dim, count, heads;
  int64_t head_stride;

  // Rows lie too far apart for the hardware prefetcher.
  INLINE void prefetch_ahead_of(int row, int first, int width) const {
    if (row + kRun < known)
      for (int i = 0; i < width; i += 64 / sizeof(Stored)) __builtin_prefetch(base + rows[row + kRun] + first + i, 0, 2);
  }
};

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

// Each head has an equal share of the `lines`. Calls visit(head, first row, stop row, first line, Size) on
// groups of 4, 2 and 1 lines. Taking all heads for each run of rows follows the KV cache's order in memory.
template <class Stored, class Visit>
INLINE void in_groups(const Heads<Stored>& all, int lines, Visit visit) {
  const int each = lines / all.heads;
  for (int run = 0; run < all.count; run += kRun) {
    const int stop = std::min(run + kRun, all.count);
    Heads<Stored> head = all;
    for (int end = each, line = 0; end <= lines; line = end, end += each, head.base += all.head_stride) {
      for (; line + 4 <= end; line += 4) visit(head, run, stop, line, std::integral_constant<int, 4>{});
      if (each & 2) visit(head, run, stop, line, std::integral_constant<int, 2>{});
      if (each & 1) visit(head, run, stop, end - 1, std::integral_constant<int, 1>{});
    }
  }
}

// c[i][j] = a[i] . row j. Lines of `a` are padded with zeros, and those of `c` have room for whole vectors.
template <bool Paired, class Stored, class... Rest>
void dot_rows(float* c, int c_pitch, const float* a, int a_pitch, int lines, const Stored* base, Rest... rest) {
  const Heads<Stored> all{base, rest...};
  in_groups(all, lines, [=](const Heads<Stored>& b, int run, int stop, int line, auto group) {
    constexpr int kTogether = kLanes / group, kWidth = kLanes << Paired;
    for (int j = run; j < stop; j += kTogether) {
      const Stored* rows[kTogether];
      UNROLL for (int t = 0; t < kTogether; t++) {
        rows[t] = b.base + b.rows[std::min(j + t, stop - 1)];
        b.prefetch_ahead_of(j + t, 0, b.dim);
      }
      Vec sums[kLanes] = {};
      auto add_products = [&](int at, int width) __attribute__((always_inline)) {
        Vec left[group];
        UNROLL for (int i = 0; i < group; i++) left[i] = load(a + (line + i) * a_pitch + (at >> Paired));
        UNROLL for (int t = 0; t < kTogether; t++) {
          Vec piece = load_words<Paired>(rows[t] + at, width, 0);
          UNROLL for (int i = 0; i < group; i++)
            sums[i * kTogether + t] = multiply_add<Paired>(sums[i * kTogether + t], left[i], piece);
        }
      };
      int at = 0;
      for (; at + kWidth <= b.dim; at += kWidth) add_products(at, kWidth);
      if (at < b.dim) add_products(at, b.dim - at);
      const Vec dots = sum_each(sums);
      UNROLL for (int i = 0; i < group; i++)
        std::memcpy(c + (line + i) * c_pitch + j, (const float*)&dots + i * kTogether, kTogether * sizeof(float));
    }
  });
}

// c[i] += the sum over j of a[i][j] * row j. Lines of `c` have room for whole strips.
template <class Stored, class... Rest>
void add_weighted_rows(float* c, int c_pitch, const float* a, int a_pitch, int lines, const Stored* base, Rest... rest) {
  constexpr int kVectors = kRegisters / 8, kWidth = kVectors * kLanes;
  const Heads<Stored> all{base, rest...};
  in_groups(all, lines, [=](const Heads<Stored>& b, int run, int stop, int line, auto group) {
    auto add_strip = [&](int at, int width) __attribute__((always_inline)) {
      Vec sums[group][kVectors] = {};
      for (int j = run; j < stop; j++) {
        b.prefetch_ahead_of(j, at, width);
        UNROLL for (int v = 0; v < kVectors; v++) {
          Vec piece = load_first(b.base + b.rows[j] + at + v * kLanes, std::max(width - v * kLanes, 0));
          UNROLL for (int i = 0; i < group; i++) sums[i][v] += a[(line + i) * a_pitch + j] * piece;
        }
      }
      UNROLL for (int i = 0; i < group; i++)
        UNROLL for (int v = 0; v < kVectors; v++) {
          float* to = c + (line + i) * c_pitch + at + v * kLanes;
          store(to, load(to) + sums[i][v]);
        }
    };
    int at = 0;
    for (; at + kWidth <= b.dim; at += kWidth) add_strip(at, kWidth);
    if (at < b.dim) add_strip(at, b.dim - at);
  });
}
