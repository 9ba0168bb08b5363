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

INLINE Vec pair_up(Vec even, Vec odd) {
  return (Vec)(zero_extend(narrow<BFloat16>(even)) | zero_extend(narrow<BFloat16>(odd)) << 16);
}

// Packs each row into a line. The K dimension runs along the rows.
template <bool Paired, class Stored>
void pack_rows(float* panel, int pitch, const Stored* base, const int64_t* rows, int count, int dim) {
  for (int row = 0; row < count; row++)
    for (int word = 0; word << Paired < dim; word += kLanes)
      store(panel + row * pitch + word, load_words<Paired>(base + rows[row], dim, word));
}

// Packs rows whose index is the K dimension: a line holds one row, or two interleaved if Paired.
template <bool Paired, class Stored>
void pack_across_rows(float* panel, int pitch, const Stored* base, const int64_t* rows, int count, int dim) {
  if constexpr (!Paired) return pack_rows<false>(panel, pitch, base, rows, count, dim);
  for (int row = 0; row < count; row += 2)
    for (int i = 0; i < dim; i += kLanes) {
      auto bits = [&](int r) { return (Bits)load_first(base + rows[r] + i, dim - i); };
      store(panel + row / 2 * pitch + i, (Vec)(bits(row) >> 16 | (row + 1 < count ? bits(row + 1) : Bits{})));
    }
}

// The transpose of pack_rows. A line's last vector is padded with zeros.
template <bool Paired, class Stored>
void pack_columns(float* panel, int pitch, const Stored* base, const int64_t* rows, int count, int dim) {
  for (int row = 0; row < count; row += kLanes)
    for (int word = 0; word << Paired < dim; word += kLanes) {
      Vec square[kLanes];
      UNROLL for (int i = 0; i < kLanes; i++)
        square[i] = row + i < count ? load_words<Paired>(base + rows[row + i], dim, word) : Vec{};
      transpose(square);
      UNROLL for (int i = 0; i < kLanes; i++) store(panel + (word + i) * pitch + row, square[i]);
    }
}

// The inverse of pack_columns, from floats.
template <class Stored>
void unpack_columns(const float* panel, int pitch, Stored* base, const int64_t* rows, int count, int dim) {
  for (int row = 0; row < count; row += kLanes)
    for (int word = 0; word < dim; word += kLanes) {
      Vec square[kLanes];
      UNROLL for (int i = 0; i < kLanes; i++) square[i] = load(panel + (word + i) * pitch + row);
      transpose(square);
      UNROLL for (int i = 0; i < kLanes; i++)
        if (row + i < count) store_first(base + rows[row + i] + word, dim - word, square[i]);
    }
}

// Rounds `count` lines of floats to bfloat16, and pairs each even line with the next.
inline void pair_lines(float* panel, const float* tile, int pitch, int count) {
  for (int line = 0; line < count; line += 2, tile += 2 * pitch, panel += pitch)
    for (int i = 0; i < pitch; i += kLanes)
      store(panel + i, pair_up(load(tile + i), line + 1 < count ? load(tile + pitch + i) : Vec{}));
}

// Rounds `count` lines of floats to bfloat16, which pairs neighbours along a line.
inline void pair_along_lines(float* panel, const float* tile, int pitch, int count) {
  for (int i = 0; i < count * pitch; i += kLanes) store((BFloat16*)panel + i, load(tile + i));
}
