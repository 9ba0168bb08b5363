// Decode's matmuls: a few float rows times many rows of a tensor. They are memory-bound, so nothing is packed.
// panels.py calls these.
#pragma once
#include "matmul.h"
#include "panels.h"

constexpr int kRun = 16;  // rows that every head processes before any moves on

// The rows of adjacent KV heads. Row i of head h starts at base + h * head_stride + rows[i]. The matmul uses
// the first `count` rows. The rest, up to `known`, are only prefetched, for the next one.
template <class Stored>
struct Heads {
  const Stored* base;
  const int64_t* rows;
  int known, dim, count, heads;
  int64_t head_stride;

  INLINE const Stored* row(int j) const { return base + rows[std::min(j, count - 1)]; }

  // Rows lie too far apart for the hardware prefetcher.
  INLINE void prefetch_ahead_of(int row, int first, int width, int ahead = kRun) const {
    if (row + ahead < known)
      for (int i = 0; i < width; i += 64 / sizeof(Stored)) __builtin_prefetch(base + rows[row + ahead] + first + i, 0, 2);
  }
};

// How rows are read. Widening 8-bit floats costs more than multiplying them. So without pairs, two vectors are
// widened together, and their scale is left for the sums.
template <bool Paired, class Stored>
struct Reader {
  static constexpr bool kWidensTwo = !Paired && sizeof(Stored) == 1;
  static constexpr int kVectors = kWidensTwo ? 2 : 1, kWidth = kVectors * kLanes << Paired;
  static constexpr float kScale = kWidensTwo ? kFloat8Scale<Stored> : 1;

  // Loads `kVectors` vectors of words, with zeros after `count` elements.
  static INLINE void read(Vec* to, const Stored* from, int count) {
    if constexpr (kWidensTwo) {
      struct Two { Halves first, second; };
      const Two two = bit_cast<Two>(float8_as_float16<Stored>(sign_extend_two(load_bytes<Halves>(from, count))));
      to[0] = from_float16(two.first), to[1] = from_float16(two.second);
    } else {
      to[0] = load_words<Paired>(from, count, 0);
    }
  }
};

// Each head has an equal share of the `lines`. Calls visit(head, first row, stop row, first line, Size) on
// groups of up to 4 lines. Taking all heads for each run of rows follows the KV cache's order in memory.
template <class Stored, class Visit>
INLINE void in_groups(const Heads<Stored>& all, int lines, Visit visit) {
  const int each = lines / all.heads;
  for (int run = 0; run < all.count; run += kRun) {
    const int stop = std::min(run + kRun, all.count);
    Heads<Stored> head = all;
    for (int end = each, line = 0; end <= lines; line = end, end += each, head.base += all.head_stride) {
      for (; line + 4 <= end; line += 4) visit(head, run, stop, line, std::integral_constant<int, 4>{});
      if (end - line == 3) visit(head, run, stop, line, std::integral_constant<int, 3>{});
      if (end - line == 2) visit(head, run, stop, line, std::integral_constant<int, 2>{});
      if (end - line == 1) visit(head, run, stop, line, std::integral_constant<int, 1>{});
    }
  }
}

// c[i][j] = a[i] . row j. Lines of `a` are padded with zeros, and those of `c` have room for whole vectors.
template <bool Paired, class Stored, class... Rest>
void dot_rows(float* c, int c_pitch, const float* a, int a_pitch, int lines, const Stored* base, Rest... rest) {
  const Heads<Stored> all{base, rest...};
  in_groups(all, lines, [=](const Heads<Stored>& b, int run, int stop, int line, auto size) {
    constexpr int kGroup = size;
    using Row = Reader<Paired, Stored>;
    constexpr int kSums = kRegisters / 2, kTogether = kSums / (kGroup == 3 ? 4 : kGroup), kWidth = Row::kWidth;
    for (int j = run; j < stop; j += kTogether) {
      const Stored* rows[kTogether];
      UNROLL for (int t = 0; t < kTogether; t++) {
        rows[t] = b.row(j + t);
        b.prefetch_ahead_of(j + t, 0, b.dim);
      }
      Vec sums[kSums / kLanes][kLanes] = {};
      auto add_products = [&](int at, int width) __attribute__((always_inline)) {
        UNROLL for (int t = 0; t < kTogether; t++) {
          Vec pieces[Row::kVectors];
          Row::read(pieces, rows[t] + at, width);
          UNROLL for (int v = 0; v < Row::kVectors; v++)
            UNROLL for (int i = 0; i < kGroup; i++) {
              if (v * kLanes >= width) continue;  // past the padding of `a`
              const Vec left = load(a + (line + i) * a_pitch + (at >> Paired) + v * kLanes);
              Vec& sum = sums[(i * kTogether + t) / kLanes][(i * kTogether + t) % kLanes];
              sum = multiply_add<Paired>(sum, left, pieces[v]);
            }
        }
      };
      int at = 0;
      for (; at + kWidth <= b.dim; at += kWidth) add_products(at, kWidth);
      if (at < b.dim) add_products(at, b.dim - at);
      Vec dots[kSums / kLanes];
      UNROLL for (int v = 0; v < kSums / kLanes; v++) dots[v] = sum_each(sums[v]) * Row::kScale;
      UNROLL for (int i = 0; i < kGroup; i++)
        std::memcpy(c + (line + i) * c_pitch + j, (const float*)dots + i * kTogether, kTogether * sizeof(float));
    }
  });
}

// Interleaves two rows' bfloat16 within each 16 bytes, which is the cheapest shuffle. `Half` is 0 or 1.
template <int Half>
INLINE Vec interleaved(Vec even_row, Vec odd_row) {
  HalfPairs order{};
  UNROLL for (int i = 0; i < 2 * kLanes; i++) order[i] = i / 8 * 8 + Half * 4 + i % 8 / 2 + i % 2 * 2 * kLanes;
  return (Vec)__builtin_shuffle((HalfPairs)even_row, (HalfPairs)odd_row, order);
}

// Undoes that order in the sums of the two halves, and gives their first or second vector.
template <int Half>
INLINE Vec in_order(Vec low, Vec high) {
  const Bits column = lane_numbers() + Half * kLanes;
  return __builtin_shuffle(low, high, column / 8 * 4 + column % 4 + column / 4 % 2 * kLanes);
}

// Rounds the first `count` floats of each line to bfloat16, at the line's start.
INLINE void round_in_place(float* a, int pitch, int lines, int count) {
  for (; lines; lines--, a += pitch)
    for (int j = 0; j < whole_depth(count); j += kLanes) store((BFloat16*)a + j, load_first(a + j, std::max(count - j, 0)));
}

// c[i] += the sum over j of a[i][j] * row j. Lines of `c` have room for whole strips.
// If Paired, `a` is first rounded to bfloat16, in place.
template <bool Paired, class Stored, class... Rest>
void add_weighted_rows(float* c, int c_pitch, float* a, int a_pitch, int lines, const Stored* base, Rest... rest) {
  using Row = Reader<Paired, Stored>;
  const Heads<Stored> all{base, rest...};
  if (Paired) round_in_place(a, a_pitch, lines, all.count);
  in_groups(all, lines, [=](const Heads<Stored>& b, int run, int stop, int line, auto size) {
    constexpr int kGroup = size;
    constexpr int kVectors = kGroup > 2 ? kRegisters / 8 : 4, kWidth = kVectors * kLanes;
    auto add_strip = [&](int at, int width) __attribute__((always_inline)) {
      Vec sums[kGroup][kVectors] = {};
      auto read = [&](Vec* to, int j, int v) __attribute__((always_inline)) {
        Row::read(to, b.base + b.rows[j] + at + v * kLanes, std::max(width - v * kLanes, 0));
      };
      auto add_rows = [&](int j, bool has_two) __attribute__((always_inline)) {
        Vec pieces[kVectors];
        UNROLL for (int v = 0; v < kVectors; v += Row::kWidth / kLanes) {
          read(pieces + v, j, v);
          if constexpr (Paired) {
            Vec next{};
            if (has_two) read(&next, j + 1, v);
            pieces[v + 1] = interleaved<1>(pieces[v], next), pieces[v] = interleaved<0>(pieces[v], next);
          }
        }
        UNROLL for (int i = 0; i < kGroup; i++) {
          const auto weight = broadcast(a + (line + i) * a_pitch + (j >> Paired));
          UNROLL for (int v = 0; v < kVectors; v++)
            sums[i][v] = multiply_add<Paired>(sums[i][v], weight, pieces[v]);
        }
      };
      int j = run;
      if (at * sizeof(Stored) % 64 == 0)  // or an earlier strip has asked for these cache lines
        for (; j + Paired < stop; j += 1 + Paired) {
          UNROLL for (int row = j; row <= j + Paired; row++) b.prefetch_ahead_of(row, at, width);
          add_rows(j, true);
        }
      for (; j + Paired < stop; j += 1 + Paired) add_rows(j, true);
      if (Paired && j < stop) add_rows(j, false);
      UNROLL for (int i = 0; i < kGroup; i++)
        UNROLL for (int v = 0; v < kVectors; v++) {
          const Vec *pair = sums[i] + v / 2 * 2;
          float* to = c + (line + i) * c_pitch + at + v * kLanes;
          store(to, load(to) + (!Paired ? sums[i][v] * Row::kScale : v % 2 ? in_order<1>(pair[0], pair[1]) : in_order<0>(pair[0], pair[1])));
        }
    };
    int at = 0;
    for (; at + kWidth <= b.dim; at += kWidth) add_strip(at, kWidth);
    if (at < b.dim) add_strip(at, b.dim - at);
  });
}
