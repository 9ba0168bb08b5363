// The matmul microkernel: c = a b or c += a b on panels (see panels.h), with a block of c in registers.
#pragma once
#include "storage.h"

// The block leaves enough registers for one row of b and one element of a.
constexpr int kBlockRows = 6, kBlockVectors = kRegisters / 8;
constexpr int kStripWidth = kBlockVectors * kLanes;
constexpr int kDeepestStrip = 4096 / kStripWidth;  // such a strip of b takes 16 KiB of the L1

// Prefetches the rows that will be packed next. They lie too far apart for the hardware prefetcher, and
// asking for all at once would stall, so each block of a matmul asks for its share.
struct Prefetcher {
  const char* base = nullptr;
  const int64_t* rows = nullptr;
  int count = 0, element_bytes = 0, row_bytes = 0, share = 0;

  Prefetcher() = default;
  template <class Stored>
  Prefetcher(const Stored* base, const int64_t* rows, int count, int dim)
      : base((const char*)base), rows(rows), count(count), element_bytes(sizeof *base), row_bytes(dim * sizeof *base) {}

  INLINE void divide_among(int blocks) { share = (count + std::max(blocks, 1) - 1) / std::max(blocks, 1); }

  INLINE void prefetch_share() {
    for (int i = 0; i < share && count > 0; i++, count--, rows++)
      for (int at = 0; at < row_bytes; at += 64) __builtin_prefetch(base + *rows * element_bytes + at, 0, 2);
  }
};

struct Product {
  float* c;
  const float *a, *b;
  int64_t c_pitch, a_row_step, a_depth_step, b_pitch;
  int depth;  // the K dimension, in 4-byte words
  bool accumulate;
};

// `a` is a vector, or what `broadcast` returns.
template <bool Paired, class Factor>
INLINE Vec multiply_add(Vec sum, Factor a, Vec b) {
  return Paired ? dot_pairs(sum, a, b) : add_product(sum, a, b);
}

// Covers min(rows, Rows) rows of c from (row, column) on.
template <bool Paired, int Rows, int Vectors>
INLINE void multiply_block(const Product& p, int row, int column, int rows) {
  if constexpr (Rows > 1)
    if (rows < Rows) return multiply_block<Paired, Rows - 1, Vectors>(p, row, column, rows);
  const float *a = p.a + row * p.a_row_step, *b = p.b + column;
  Vec sums[Rows][Vectors] = {};
  for (int step = 0; step < p.depth; step++, a += p.a_depth_step, b += p.b_pitch) {
    Vec line[Vectors];
    UNROLL for (int v = 0; v < Vectors; v++) line[v] = load(b + v * kLanes);
    UNROLL for (int r = 0; r < Rows; r++) {
      const auto element = broadcast(a + r * p.a_row_step);
      UNROLL for (int v = 0; v < Vectors; v++) sums[r][v] = multiply_add<Paired>(sums[r][v], element, line[v]);
    }
  }
  float* c = p.c + row * p.c_pitch + column;
  UNROLL for (int r = 0; r < Rows; r++, c += p.c_pitch) {
    asm("" : "+r"(c));  // or g++ keeps an address for each vector, on the stack
    UNROLL for (int v = 0; v < Vectors; v++)
      store(c + v * kLanes, p.accumulate ? load(c + v * kLanes) + sums[r][v] : sums[r][v]);
  }
}

template <bool Paired, int Vectors>
NOINLINE void multiply_strip(const Product p, int rows, int column, int vectors, Prefetcher& prefetcher) {
  if constexpr (Vectors > 1)
    if (vectors < Vectors) return multiply_strip<Paired, Vectors - 1>(p, rows, column, vectors, prefetcher);
  constexpr int kRows = Vectors == 1 ? 8 : kBlockRows;  // eight sums hide the latency of two multiply-add units
  for (int row = 0; row < rows; row += kRows) {
    prefetcher.prefetch_share();
    multiply_block<Paired, kRows, Vectors>(p, row, column, rows - row);
  }
}

// `columns` is rounded up to whole vectors, and `depth` counts elements. The last arguments make a Prefetcher.
// Rounding error grows with the length of a running sum, so floats are summed in chunks of at most `longest_sum`.
template <bool Paired, class... Rows>
void multiply(float* c, int64_t c_pitch, const float* a, int a_row_step, int a_depth_step, const float* b,
              int b_pitch, int rows, int columns, int depth, bool accumulate, int longest_sum, Rows... next) {
  const int words = (depth + Paired) >> Paired, run = Paired ? std::max(words, 1) : std::min(longest_sum, kDeepestStrip);
  Prefetcher prefetcher = Prefetcher(next...);
  prefetcher.divide_among(std::max(columns / kStripWidth, 1) * std::max(words / run, 1) * (rows / kBlockRows));
  for (int column = 0; column < columns; column += kStripWidth)
    for (int done = 0; done < words; done += run) {
      const Product p{c, a + done * a_depth_step, b + done * b_pitch, c_pitch, a_row_step, a_depth_step,
                      b_pitch, std::min(words - done, run), accumulate || done > 0};
      multiply_strip<Paired, kBlockVectors>(p, rows, column, (columns - column + kLanes - 1) / kLanes, prefetcher);
    }
}
