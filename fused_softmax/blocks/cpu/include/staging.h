// Moves elements between tensors of any type and strides, and the dense arrays of float or double that the row
// kernels compute on. Attention uses it for tiles of attn_mask.
#pragma once
#include "storage.h"

constexpr int kStagedLanes = 16;  // rows side by side in a staged tile: the widest vector

// These move up to `kStagedLanes` elements at any stride. Inlined, they would take the callers' loops' registers.

template <class Staged, class Stored>
NOINLINE void gather(Staged* to, const Stored* from, int64_t stride, int count) {
  Stored raw[kStagedLanes];
  UNROLL for (int i = 0; i < kStagedLanes; i++, from += i < count ? stride : 0) raw[i] = *from;
  if constexpr (sizeof(Staged) == 8 || sizeof(Stored) == 8) std::copy_n(raw, kStagedLanes, to);
  else UNROLL for (int i = 0; i < kStagedLanes; i += kLanes) store(to + i, load(raw + i));
}

template <class Stored, class Staged>
NOINLINE void scatter(Stored* to, const Staged* from, int64_t stride, int count) {
  Stored raw[kStagedLanes];
  if constexpr (sizeof(Stored) == 8) std::copy_n(from, kStagedLanes, raw);
  else UNROLL for (int i = 0; i < kStagedLanes; i += kLanes) store(raw + i, load(from + i));
  for (int i = 0; i < std::min(count, kStagedLanes); i++) to[i * stride] = raw[i];
}

// These move `kCount` adjacent elements.

template <int kCount, class Staged, class Stored>
INLINE void stage_whole(Staged* to, const Stored* from) {
  if constexpr (sizeof(Stored) == 8) {
#pragma omp simd
    for (int i = 0; i < kCount; i++) to[i] = from[i];
  } else if constexpr (sizeof(Staged) == 8) {
    UNROLL for (int i = 0; i < kCount; i += kLanes / 2) widen_to_double(to + i, from + i);
  } else {
    UNROLL for (int i = 0; i < kCount; i += kLanes) store(to + i, load(from + i));
  }
}

template <int kCount, class Stored, class Staged>
INLINE void unstage_whole(Stored* to, const Staged* from) {
  if constexpr (sizeof(Stored) == 8) stage_whole<kCount>(to, from);
  else UNROLL for (int i = 0; i < kCount; i += kLanes) store(to + i, load(from + i));
}

// These move min(count, kStagedLanes) elements. `count` is positive.

template <class Staged, class Stored>
INLINE void stage_some(Staged* to, const Stored* from, int64_t stride, int count) {
  if (stride == 1 && count >= kStagedLanes) return stage_whole<kStagedLanes>(to, from);
  if constexpr (sizeof(Staged) < 8 && sizeof(Stored) < 8)
    if (stride == 1) {
      UNROLL for (int i = 0; i < kStagedLanes; i += kLanes) store(to + i, load_first(from + i, std::max(count - i, 0)));
      return;
    }
  gather(to, from, stride, count);
}

template <class Stored, class Staged>
INLINE void unstage_some(Stored* to, const Staged* from, int64_t stride, int count) {
  if (stride == 1 && count >= kStagedLanes) return unstage_whole<kStagedLanes>(to, from);
  if constexpr (sizeof(Stored) < 8)
    if (stride == 1) {
      UNROLL for (int i = 0; i < kStagedLanes; i += kLanes) store_first(to + i, std::max(count - i, 0), load(from + i));
      return;
    }
  scatter(to, from, stride, count);
}

template <class Value>
NOINLINE void zero_spare_lanes(Value* values, int rows) {
  for (int row = rows; row % kStagedLanes; row++) values[row] = 0;
}

// Brings `kCount` elements into the cache of level `kLevel`. `ahead` may point outside the tensor.
template <int kCount, int kLevel, class Stored>
INLINE void prefetch(const Stored* run, int64_t ahead) {
  UNROLL for (int i = 0; i < kCount; i += 64 / sizeof(Stored)) __builtin_prefetch(run + ahead + i, 0, 4 - kLevel);
}

constexpr int kColumnsAhead = 8;  // the prefetch distance: the hardware prefetcher cannot follow the stride

// The offset of the next tile, in a tensor whose rows are contiguous.
INLINE int64_t next_tile(int64_t row_stride, int rows, int cols) {
  return cols < row_stride ? cols : rows * row_stride;
}

// A staged tile is indexed [row / kStagedLanes][column][row % kStagedLanes].
INLINE int in_tile(int row, int column, int cols) {
  return (row / kStagedLanes * cols + column) * kStagedLanes + row % kStagedLanes;
}

// Calls `move(row, column, rows, cols)` for each square of a tile, with constant sizes if it is whole.
template <class Move>
INLINE void each_square(int rows, int cols, Move move) {
  for (int row = 0; row < rows; row += kLanes)
    for (int column = 0; column < cols; column += kLanes)
      if (row + kLanes <= rows && column + kLanes <= cols) move(row, column, kLanes, kLanes);
      else if (row + kLanes <= rows) move(row, column, kLanes, cols - column);
      else move(row, column, rows - row, cols - column);
}

template <class Staged, class Stored>
NOINLINE void stage_tile(Staged* to, const Stored* from, int64_t row_stride, int64_t column_stride,
                                          int rows, int cols) {
  if constexpr (sizeof(Stored) < 8)
    if (column_stride == 1 && row_stride != 1)
      return each_square(rows, cols, [=](int row, int column, int height, int width) __attribute__((always_inline)) {
        Vec square[kLanes] = {};
        const Stored* line = from + row * row_stride + column;
        UNROLL for (int i = 0; i < kLanes; i++, line += row_stride)
          if (i < height) prefetch<kLanes, 2>(line, next_tile(row_stride, rows, cols)), square[i] = load_first(line, width);
        transpose(square);
        Staged* corner = to + in_tile(row, column, cols);
        UNROLL for (int i = 0; i < kLanes; i++)
          if (i < width) store(corner + i * kStagedLanes, square[i]);
      });
  const int whole = row_stride == 1 ? rows / kStagedLanes * kStagedLanes : 0;
  for (int column = 0; column < cols; column++, from += column_stride, to += kStagedLanes) {
    for (int64_t row = 0; row < whole; row += kStagedLanes) {
      prefetch<kStagedLanes, 2>(from + row, kColumnsAhead * column_stride);
      stage_whole<kStagedLanes>(to + row * cols, from + row);
    }
    for (int64_t row = whole; row < rows; row += kStagedLanes)
      stage_some(to + row * cols, from + row * row_stride, row_stride, rows - row);
  }
}

template <class Stored, class Staged>
NOINLINE void unstage_tile(Stored* to, const Staged* from, int64_t row_stride, int64_t column_stride,
                                            int rows, int cols) {
  if constexpr (sizeof(Stored) < 8)
    if (column_stride == 1 && row_stride != 1)
      return each_square(rows, cols, [=](int row, int column, int height, int width) __attribute__((always_inline)) {
        Vec square[kLanes] = {};
        const Staged* corner = from + in_tile(row, column, cols);
        UNROLL for (int i = 0; i < kLanes; i++)
          if (i < width) square[i] = load(corner + i * kStagedLanes);
        transpose(square);
        Stored* line = to + row * row_stride + column;
        UNROLL for (int i = 0; i < kLanes; i++, line += row_stride)
          if (i < height) prefetch<kLanes, 2>(line, next_tile(row_stride, rows, cols)), store_first(line, width, square[i]);
      });
  const int whole = row_stride == 1 ? rows / kStagedLanes * kStagedLanes : 0;
  for (int column = 0; column < cols; column++, to += column_stride, from += kStagedLanes) {
    for (int64_t row = 0; row < whole; row += kStagedLanes) {
      prefetch<kStagedLanes, 2>(to + row, kColumnsAhead * column_stride);
      unstage_whole<kStagedLanes>(to + row, from + row * cols);
    }
    for (int64_t row = whole; row < rows; row += kStagedLanes)
      unstage_some(to + row * row_stride, from + row * cols, row_stride, rows - row);
  }
}
