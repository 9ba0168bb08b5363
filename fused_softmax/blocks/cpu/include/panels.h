// Copies between a tensor's rows and the dense panels that matmul.h multiplies. panels.py calls these.
//
// A panel is stored as lines of `pitch` 4-byte words. A word is a float or, if `Paired`, two bfloat16 that are
// adjacent in the matmul's K dimension. Row i of a tensor starts at base + rows[i] and has `dim` elements.
#pragma once
#include "storage.h"

// Loads a vector of a row's words, from number `word` on, with zeros after the row's end.
template <bool Paired, class Stored>
INLINE Vec load_words(const Stored* row, int dim, int word) {
  if constexpr (Paired && sizeof(Stored) == 1) return as_bfloat16<Stored>(load_bytes<Halves>(row + 2 * word, dim - 2 * word));
  else if constexpr (Paired) return load_bytes<Vec>(row + 2 * word, 2 * (dim - 2 * word));
  else return load_first(row + word, dim - word);
}

// A paired panel has zeros up to a multiple of this depth, which AMX needs.
constexpr int kPairedDepth = 32;

INLINE int whole_depth(int count) { return (count + kPairedDepth - 1) & -kPairedDepth; }

// Packs each row into a line. The K dimension runs along the rows.
template <bool Paired, class Stored>
NOINLINE void pack_rows(float* panel, int pitch, const Stored* base, const int64_t* rows, int count, int dim) {
  for (int row = 0; row < count; row++)
    for (int word = 0; word << Paired < dim; word += kLanes)
      store(panel + row * pitch + word, load_words<Paired>(base + rows[row], dim, word));
}

// A vector of a row's bfloat16, from element `i` on, each paired with the next row's. Rows from `count` on are 0.
template <class Stored>
INLINE Vec load_row_pair(const Stored* base, const int64_t* rows, int row, int count, int dim, int i) {
  auto bits = [&](int r) { return r < count ? (Bits)load_first(base + rows[r] + i, dim - i) : Bits{}; };
  return (Vec)(bits(row) >> 16 | bits(row + 1));
}

// Packs rows whose index is the K dimension: a line holds one row, or two interleaved if Paired.
template <bool Paired, class Stored>
NOINLINE void pack_across_rows(float* panel, int pitch, const Stored* base, const int64_t* rows, int count, int dim) {
  if constexpr (!Paired) return pack_rows<false>(panel, pitch, base, rows, count, dim);
  for (int row = 0; row < whole_depth(count); row += 2)
    for (int i = 0; i < dim; i += kLanes) store(panel + row / 2 * pitch + i, load_row_pair(base, rows, row, count, dim, i));
}

// The transpose of pack_across_rows<true>.
template <bool Paired, class Stored>
NOINLINE void pack_paired_columns(float* panel, int pitch, const Stored* base, const int64_t* rows, int count, int dim) {
  for (int row = 0; row < count; row += 2 * kLanes)
    for (int first = 0; first < dim; first += kLanes) {
      Vec square[kLanes];
      UNROLL for (int i = 0; i < kLanes; i++) square[i] = load_row_pair(base, rows, row + 2 * i, count, dim, first);
      transpose(square);
      UNROLL for (int i = 0; i < kLanes; i++) store(panel + (first + i) * pitch + row / 2, square[i]);
    }
}

// The transpose of pack_rows, as a panel for every `pitch` rows. A line's last vector is padded with zeros.
template <bool Paired, class Stored>
NOINLINE void pack_columns(float* panels, int pitch, const Stored* base, const int64_t* rows, int count, int dim) {
  const int lines = (((dim + Paired) >> Paired) + 15) & -16;
  for (int row = 0; row < count; row += kLanes)
    for (int word = 0; word << Paired < dim; word += kLanes) {
      Vec square[kLanes];
      UNROLL for (int i = 0; i < kLanes; i++)
        square[i] = row + i < count ? load_words<Paired>(base + rows[row + i], dim, word) : Vec{};
      transpose(square);
      float* corner = panels + (row / pitch * lines + word) * pitch + row % pitch;
      UNROLL for (int i = 0; i < kLanes; i++) store(corner + i * pitch, square[i]);
    }
}

// The inverse of pack_columns, from floats.
template <class Stored>
NOINLINE void unpack_columns(const float* panel, int pitch, Stored* base, const int64_t* rows, int count, int dim) {
  for (int row = 0; row < count; row += kLanes)
    for (int word = 0; word < dim; word += kLanes) {
      Vec square[kLanes];
      UNROLL for (int i = 0; i < kLanes; i++) square[i] = load(panel + (word + i) * pitch + row);
      transpose(square);
      UNROLL for (int i = 0; i < kLanes; i++)
        if (row + i < count) store_first(base + rows[row + i] + word, dim - word, square[i]);
    }
}

// Rounds the first `used` floats of `count` lines to bfloat16, and pairs each even line with the next.
// The panel takes the tile's place, which is in the cache.
template <int Slots>
NOINLINE void pair_lines(float* tile, int count, int used) {
  float* panel = tile;
  for (int line = 0; line < whole_depth(count); line += 2, tile += 2 * Slots, panel += Slots)
    for (int i = 0; i < used; i += kLanes)
      store(panel + i, pair_up(line < count ? load(tile + i) : Vec{}, line + 1 < count ? load(tile + Slots + i) : Vec{}));
}

// The same rounding, into another buffer, which pairs neighbours along a line.
template <int Slots>
NOINLINE void pair_along_lines(float* panel, const float* tile, int count, int used) {
  for (int line = 0; line < count; line++, tile += Slots, panel += Slots / 2)
    for (int i = 0; i < whole_depth(used); i += 2 * kLanes) {
      auto floats = [&](int at) { return load_first(tile + at, std::max(used - at, 0)); };
      store(panel + i / 2, narrow_two(floats(i), floats(i + kLanes)));
    }
}
