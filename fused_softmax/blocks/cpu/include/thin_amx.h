// thin_matmul.h's two products on AMX. A run of rows is first copied to the L1 cache, as bfloat16.
// A head has up to two tiles of lines, and the registers are configured for exactly that many.
#pragma once
#include "amx.h"
#include "thin_matmul.h"

constexpr int kWidestWords = 288;  // of a row: MAX_HEAD_DIM in pairs

// As `dot_rows`, but `a` is transposed. Registers 0 and 1 hold c's transpose, 2 and 3 a, and 4 the rows.
template <class Stored, class... Rest>
NOINLINE void dot_rows_on_amx(float* c, int c_pitch, const float* a, int a_pitch, int lines, const Stored* base, Rest... rest) {
  const Heads<Stored> all{base, rest...};
  const int each = lines / all.heads, first = std::min(each, kTile), second = each - first;
  configure_tiles({{kTile, first}, {kTile, second}, {kTile, first}, {kTile, second}});
  alignas(64) float rows[kWidestWords * kTile], dots[2 * kTile * kTile];
  for (int run = 0; run < all.count; run += kTile) {
    Heads<Stored> b = all;
    for (int line = 0; line < lines; line += each, b.base += all.head_stride) {
      for (int j = 0; j < kTile; j++) {
        const Stored* row = b.row(run + j);
        b.prefetch_ahead_of(run + j, 0, b.dim, kPairedDepth);
        int word = 0;
        for (; 2 * (word + kTile) <= b.dim; word += kTile)
          store(rows + (word + j) * kTile, load_words<true>(row + 2 * word, 2 * kTile, 0));
        if (2 * word < b.dim) store(rows + (word + j) * kTile, load_words<true>(row, b.dim, word));
      }
      TILE_ZERO(0);
      if (second) TILE_ZERO(1);
      for (int word = 0; 2 * word < b.dim; word += kTile) {
        TILE_LOAD(4, rows + word * kTile, kTile);
        TILE_LOAD(2, a + word * a_pitch + line, a_pitch);
        TILE_PRODUCT(0, 4, 2);
        if (second) { TILE_LOAD(3, a + word * a_pitch + line + kTile, a_pitch); TILE_PRODUCT(1, 4, 3); }
      }
      TILE_STORE(0, dots, kTile);
      if (second) TILE_STORE(1, dots + kTile * kTile, kTile);
      for (int done = 0; done < each; done += kTile) {
        Vec square[kLanes];
        UNROLL for (int j = 0; j < kLanes; j++) square[j] = load(dots + (done + j) * kTile);
        transpose(square);
        UNROLL for (int i = 0; i < kLanes; i++)
          if (done + i < each) store(c + (line + done + i) * c_pitch + run, square[i]);
      }
    }
  }
}

// Orders a vector's 8-byte pieces so that `interleaved` gives the columns in order.
INLINE Vec for_interleaving(Vec words) {
  const Bits lane = lane_numbers();
  return __builtin_shuffle(words, lane / 4 * 2 + lane / 2 % 2 * (kLanes / 2) + lane % 2);
}

// As `add_weighted_rows<true>`. Registers 0 to 3 hold c, 4 and 5 a, and 6 and 7 the rows.
template <class Stored, class... Rest>
NOINLINE void add_weighted_rows_on_amx(float* c, int c_pitch, float* a, int a_pitch, int lines, const Stored* base, Rest... rest) {
  const Heads<Stored> all{base, rest...};
  const int each = lines / all.heads, first = std::min(each, kTile), second = each - first;
  configure_tiles({{first, kTile}, {first, kTile}, {second, kTile}, {second, kTile}, {first, kTile}, {second, kTile}});
  round_in_place(a, a_pitch, lines, all.count);
  alignas(64) float pairs[2 * kWidestWords * kTile];
  for (int run = 0; run < all.count; run += kPairedDepth) {
    Heads<Stored> b = all;
    for (int line = 0; line < lines; line += each, b.base += all.head_stride) {
      for (int j = run; j < run + kPairedDepth; j += 2) {
        const Stored *even = b.row(j), *odd = b.row(j + 1);
        b.prefetch_ahead_of(j, 0, b.dim, kPairedDepth), b.prefetch_ahead_of(j + 1, 0, b.dim, kPairedDepth);
        auto stage = [&](int at, int even_width, int odd_width) __attribute__((always_inline)) {
          const Vec upper = for_interleaving(load_words<true>(even + at, even_width, 0));
          const Vec lower = for_interleaving(load_words<true>(odd + at, odd_width, 0));
          float* to = pairs + (at + (j - run) / 2) * kTile;
          store(to, interleaved<0>(upper, lower)), store(to + kTile * kTile, interleaved<1>(upper, lower));
        };
        int at = 0;
        for (; j + 1 < b.count && at + 2 * kTile <= b.dim; at += 2 * kTile) stage(at, 2 * kTile, 2 * kTile);
        for (; at < b.dim; at += 2 * kTile) stage(at, j < b.count ? b.dim - at : 0, j + 1 < b.count ? b.dim - at : 0);
      }
      TILE_LOAD(4, a + line * a_pitch + run / 2, a_pitch);
      if (second) TILE_LOAD(5, a + (line + kTile) * a_pitch + run / 2, a_pitch);
      for (int at = 0; at < b.dim; at += 2 * kTile) {
        float *upper = c + line * c_pitch + at, *lower = upper + kTile * c_pitch;
        TILE_LOAD(6, pairs + at * kTile, kTile); TILE_LOAD(0, upper, c_pitch); TILE_PRODUCT(0, 4, 6);
        TILE_LOAD(7, pairs + (at + kTile) * kTile, kTile); TILE_LOAD(1, upper + kTile, c_pitch); TILE_PRODUCT(1, 4, 7);
        if (second) {
          TILE_LOAD(2, lower, c_pitch); TILE_PRODUCT(2, 5, 6);
          TILE_LOAD(3, lower + kTile, c_pitch); TILE_PRODUCT(3, 5, 7);
          TILE_STORE(2, lower, c_pitch); TILE_STORE(3, lower + kTile, c_pitch);
        }
        TILE_STORE(0, upper, c_pitch); TILE_STORE(1, upper + kTile, c_pitch);
      }
    }
  }
}
