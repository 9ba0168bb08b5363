// Moves elements between tensors of any type and strides, and the dense arrays of float or double that the row
// kernels compute on. along.py and across.py are the callers.
#pragma once
#include "storage.h"

constexpr int kAbreast = 16;  // rows side by side in a staged tile: the widest vector

template <class Staged, class Stored>
INLINE Staged staged(Stored value) {
  if constexpr (sizeof(Stored) == 2) return widen_one(value);
  else return value;
}

// These two move the first `count` of `kLanes` elements. `count` is positive, and may be more than that.

template <class Staged, class Stored>
INLINE void stage_vector(Staged* to, const Stored* from, int64_t stride, int count) {
  if constexpr (sizeof(Stored) < 8) {
    if (stride == 1) return store(to, load_first(from, count));
    if (stride == 0) return store(to, splat(staged<float>(*from)));
  } else if (stride == 1 && count >= kLanes) {
#pragma omp simd
    for (int i = 0; i < kLanes; i++) to[i] = from[i];
    return;
  }
  for (int i = 0; i < kLanes; i++) to[i] = staged<Staged>(from[std::min(i, count - 1) * stride]);
}

template <class Stored, class Staged>
INLINE void unstage_vector(Stored* to, const Staged* from, int64_t stride, int count) {
  count = std::min(count, kLanes);
  Stored narrowed[kLanes];
  if constexpr (sizeof(Stored) < 8) {
    if (stride == 1) return store_first(to, count, load(from));
    store(narrowed, load(from));
  } else {
    if (stride == 1 && count == kLanes) return void(std::memcpy(to, from, sizeof narrowed));
    std::memcpy(narrowed, from, sizeof narrowed);
  }
  for (int i = 0; i < count; i++) to[i * stride] = narrowed[i];
}

template <int kCount, class Staged, class Stored>
INLINE void stage_run(Staged* to, const Stored* from, int64_t stride, int count) {
  UNROLL for (int i = 0; i < kCount; i += kLanes)
    if (i < count) stage_vector(to + i, from + i * stride, stride, count - i);
}

template <int kCount, class Stored, class Staged>
INLINE void unstage_run(Stored* to, const Staged* from, int64_t stride, int count) {
  UNROLL for (int i = 0; i < kCount; i += kLanes)
    if (i < count) unstage_vector(to + i * stride, from + i, stride, count - i);
}

// `ahead` may lead anywhere.
template <int kCount, bool kToWrite, class Stored>
INLINE void prefetch_run(const Stored* run, int64_t ahead) {
  UNROLL for (int i = 0; i < kCount; i += 64 / sizeof(Stored)) __builtin_prefetch(run + ahead + i, kToWrite, 2);
}

// A staged tile is indexed [row / kAbreast][column][row % kAbreast].
INLINE int in_tile(int row, int column, int cols) { return (row / kAbreast * cols + column) * kAbreast + row % kAbreast; }

template <class Staged, class Stored>
INLINE void stage_tile(Staged* to, const Stored* from, int64_t row_stride, int64_t column_stride, int rows, int cols) {
  if constexpr (sizeof(Stored) < 8)
    if (column_stride == 1 && row_stride != 1) {
      for (int row = 0; row < rows; row += kLanes)
        for (int column = 0; column < cols; column += kLanes) {
          Vec square[kLanes];
          UNROLL for (int i = 0; i < kLanes; i++)
            square[i] = load_first(from + std::min(row + i, rows - 1) * row_stride + column, cols - column);
          transpose(square);
          UNROLL for (int i = 0; i < kLanes; i++)
            if (column + i < cols) store(to + in_tile(row, column + i, cols), square[i]);
        }
      return;
    }
  for (int column = 0; column < cols; column++)
    for (int row = 0; row < rows; row += kAbreast)
      stage_run<kAbreast>(to + in_tile(row, column, cols), from + row * row_stride + column * column_stride, row_stride, rows - row);
}

template <class Stored, class Staged>
INLINE void unstage_tile(Stored* to, const Staged* from, int64_t row_stride, int64_t column_stride, int rows, int cols) {
  if constexpr (sizeof(Stored) < 8)
    if (column_stride == 1 && row_stride != 1) {
      for (int row = 0; row < rows; row += kLanes)
        for (int column = 0; column < cols; column += kLanes) {
          Vec square[kLanes];
          UNROLL for (int i = 0; i < kLanes; i++) square[i] = load(from + in_tile(row, std::min(column + i, cols - 1), cols));
          transpose(square);
          UNROLL for (int i = 0; i < kLanes; i++)
            if (row + i < rows) store_first(to + (row + i) * row_stride + column, cols - column, square[i]);
        }
      return;
    }
  for (int column = 0; column < cols; column++)
    for (int row = 0; row < rows; row += kAbreast)
      unstage_run<kAbreast>(to + row * row_stride + column * column_stride, from + in_tile(row, column, cols), row_stride, rows - row);
}
