// The matmul on Arm's BFMMLA, which does the work of two BFDOTs: it adds a 2 x 4 by 4 x 2 product of bfloat16 to
// 2 x 2 floats. Each operand is two words of one row of a, or one column of b, and then the same two of the next:
//
//   a[0][0] a[0][1] a[1][0] a[1][1]    x    b[0][0] b[1][0] b[0][1] b[1][1]    ->    c[0][0] c[0][1] c[1][0] c[1][1]
//
// Shuffles take the same units as products. So the panels are put in that order once, outside the inner loop.
#pragma once
#ifdef __ARM_FEATURE_BF16_VECTOR_ARITHMETIC
#include "matmul.h"

namespace mmla {

constexpr int kSide = 8, kPairs = kSide / 2;  // of a block of c, which takes 16 registers
constexpr int kWords = 64, kColumns = 64;     // of b that are reordered at a time: 16 KiB

// The operands of a block's rows or columns, by step of two words.
using Operands = Vec[kWords / 2][kPairs];

template <int Half>
INLINE Vec halves(Vec first, Vec second) {
  return __builtin_shuffle(first, second, Bits{0, 1, 4, 5} + 2 * Half);
}

// From a panel whose K dimension runs across its lines.
INLINE void reorder_across(Operands& to, const float* from, int64_t pitch, int words) {
  for (int word = 0; word < words; word += 2, from += 2 * pitch)
    UNROLL for (int pair = 0; pair < kPairs; pair += 2) {
      const Vec even = load(from + 2 * pair), odd = word + 1 < words ? load(from + pitch + 2 * pair) : Vec{};
      to[word / 2][pair] = vzip1q_f32(even, odd);
      to[word / 2][pair + 1] = vzip2q_f32(even, odd);
    }
}

// From up to kSide `lines` along which it runs. They have zeros up to a whole vector.
INLINE void reorder_along(Operands& to, const float* from, int64_t pitch, int words, int lines) {
  UNROLL for (int pair = 0; pair < kPairs; pair++) {
    const float* upper = from + std::min(2 * pair, lines - 1) * pitch;
    const float* lower = from + std::min(2 * pair + 1, lines - 1) * pitch;
    for (int word = 0; word < words; word += kLanes) {
      const Vec first = load(upper + word), second = load(lower + word);
      to[word / 2][pair] = halves<0>(first, second);
      to[word / 2 + 1][pair] = halves<1>(first, second);
    }
  }
}

INLINE Vec add_products(Vec sum, Vec a, Vec b) { return vbfmmlaq_f32(sum, (bfloat16x8_t)a, (bfloat16x8_t)b); }

// Covers up to kSide `rows` and `columns` of c.
INLINE void multiply_block(float* c, int64_t c_pitch, const Operands& a, const Operands& b, int rows, int columns,
                           int words, bool accumulate) {
  Vec sums[kPairs][kPairs] = {};
  for (int step = 0; step < (words + 1) / 2; step++)
    UNROLL for (int i = 0; i < kPairs; i++)
      UNROLL for (int j = 0; j < kPairs; j++) sums[i][j] = add_products(sums[i][j], a[step][i], b[step][j]);
  UNROLL for (int row = 0; row < kSide; row++, c += c_pitch)
    UNROLL for (int column = 0; column < kSide; column += kLanes)
      if (row < rows && column < columns) {
        const Vec left = sums[row / 2][column / 2], right = sums[row / 2][column / 2 + 1];
        const Vec sum = row % 2 ? halves<1>(left, right) : halves<0>(left, right);
        store(c + column, accumulate ? load(c + column) + sum : sum);
      }
}

// Covers up to kColumns columns of c from `first` on, with up to kWords of depth.
NOINLINE inline void multiply_strip(const Product p, int rows, int first, int columns, Prefetcher& prefetcher) {
  Operands a, b[kColumns / kSide];
  for (int column = 0; column < columns; column += kSide)
    reorder_across(b[column / kSide], p.b + first + column, p.b_pitch, p.depth);
  for (int row = 0; row < rows; row += kSide) {
    prefetcher.prefetch_share();
    if (p.a_depth_step == 1) reorder_along(a, p.a + row * p.a_row_step, p.a_row_step, p.depth, rows - row);
    else reorder_across(a, p.a + row, p.a_depth_step, p.depth);
    for (int column = 0; column < columns; column += kSide)
      multiply_block(p.c + row * p.c_pitch + first + column, p.c_pitch, a, b[column / kSide], rows - row,
                     columns - column, p.depth, p.accumulate);
  }
}

}  // namespace mmla

// As `multiply<true>`. The lines of b, and of a transposed `a`, must have room for a multiple of kSide words.
template <class... Rows>
void multiply_on_mmla(float* c, int64_t c_pitch, const float* a, int a_row_step, int a_depth_step, const float* b,
                      int b_pitch, int rows, int columns, int depth, bool accumulate, int, Rows... next) {
  using mmla::kColumns, mmla::kWords;
  const int words = (depth + 1) / 2;
  Prefetcher prefetcher = Prefetcher(next...);
  prefetcher.divide_among(rows / mmla::kSide);
  for (int column = 0; column < columns; column += kColumns)
    for (int done = 0; done < words; done += kWords) {
      const Product p{c, a + done * a_depth_step, b + done * b_pitch, c_pitch, a_row_step, a_depth_step,
                      b_pitch, std::min(words - done, kWords), accumulate || done > 0};
      mmla::multiply_strip(p, rows, column, std::min(columns - column, kColumns), prefetcher);
    }
}
#endif
