// The matmul on Intel's AMX. A tile register holds 16 lines of 16 words, and one instruction adds a 16 x 32 by
// 32 x 16 product of bfloat16 to a tile of floats. The intrinsics do not tell g++ what memory they touch.
#pragma once
#include "matmul.h"

#define TILE_LOAD(tile, from, pitch) asm volatile("tileloadd (%0,%1,4), %%tmm" #tile : : "r"(from), "r"(int64_t(pitch)) : "memory")
#define TILE_STORE(tile, to, pitch) asm volatile("tilestored %%tmm" #tile ", (%0,%1,4)" : : "r"(to), "r"(int64_t(pitch)) : "memory")
#define TILE_ZERO(tile) asm volatile("tilezero %tmm" #tile)
#define TILE_START(tile, from, pitch, accumulate) \
  if (accumulate) TILE_LOAD(tile, from, pitch);   \
  else TILE_ZERO(tile)
#define TILE_PRODUCT(c, a, b) asm volatile("tdpbf16ps %tmm" #b ", %tmm" #a ", %tmm" #c)

constexpr int kTile = 16;

struct TileShape {
  int lines = kTile, words = kTile;
};

// Shapes the registers, whole by default. PyTorch configures them for itself, so every task does it again.
INLINE void configure_tiles(const TileShape (&shapes)[8] = {}) {
  alignas(64) struct {
    uint8_t palette[16] = {1};
    uint16_t line_bytes[16] = {};
    uint8_t lines[16] = {};
  } config;
  UNROLL for (int i = 0; i < 8; i++)
    if (shapes[i].lines && shapes[i].words) config.lines[i] = shapes[i].lines, config.line_bytes[i] = 4 * shapes[i].words;
  asm volatile("ldtilecfg %0" : : "m"(config));
}

// Or the operating system would save 8 KiB of them at every switch of threads.
INLINE void release_tiles() { asm volatile("tilerelease"); }

// One or two tiles of c each way, from `a` and `b` on. Registers 0 to 3 hold c, 4 and 5 a, and 6 and 7 b.
template <bool Tall, bool Wide>
INLINE void multiply_tiles(const Product& p, float* c, int64_t c_pitch, const float* a, const float* b) {
  float* lower = c + kTile * c_pitch;
  TILE_START(0, c, c_pitch, p.accumulate);
  if (Wide) { TILE_START(1, c + kTile, c_pitch, p.accumulate); }
  if (Tall) { TILE_START(2, lower, c_pitch, p.accumulate); }
  if (Tall && Wide) { TILE_START(3, lower + kTile, c_pitch, p.accumulate); }
  for (int done = 0; done < p.depth; done += kTile, a += kTile, b += kTile * p.b_pitch) {
    TILE_LOAD(4, a, p.a_row_step);
    TILE_LOAD(6, b, p.b_pitch);
    TILE_PRODUCT(0, 4, 6);
    if (Wide) { TILE_LOAD(7, b + kTile, p.b_pitch); TILE_PRODUCT(1, 4, 7); }
    if (Tall) { TILE_LOAD(5, a + kTile * p.a_row_step, p.a_row_step); TILE_PRODUCT(2, 5, 6); }
    if (Tall && Wide) TILE_PRODUCT(3, 5, 7);
  }
  TILE_STORE(0, c, c_pitch);
  if (Wide) TILE_STORE(1, c + kTile, c_pitch);
  if (Tall) TILE_STORE(2, lower, c_pitch);
  if (Tall && Wide) TILE_STORE(3, lower + kTile, c_pitch);
}

template <bool Tall>
INLINE void multiply_tile_rows(const Product& p, int row, int columns, Prefetcher& prefetcher) {
  float* c = p.c + row * p.c_pitch;
  const float* a = p.a + row * p.a_row_step;
  for (int column = 0; column < columns; column += 2 * kTile) {
    prefetcher.prefetch_share();
    if (column + kTile < columns) multiply_tiles<Tall, true>(p, c + column, p.c_pitch, a, p.b + column);
    else multiply_tiles<Tall, false>(p, c + column, p.c_pitch, a, p.b + column);
  }
}

// As `multiply<true>`, for an `a` that is not transposed. Both operands must have zeros up to a whole tile's depth.
template <class... Rows>
NOINLINE void multiply_on_amx(float* c, int64_t c_pitch, const float* a, int a_pitch, int, const float* b,
                                               int b_pitch, int rows, int columns, int depth, bool accumulate, int, Rows... next) {
  const Product p{c, a, b, c_pitch, a_pitch, 1, b_pitch, (depth + 1) / 2, accumulate};
  Prefetcher prefetcher = Prefetcher(next...);
  prefetcher.divide_among(rows / (2 * kTile) * (columns / (2 * kTile)));
  int row = 0;
  for (; row + 2 * kTile <= rows; row += 2 * kTile) multiply_tile_rows<true>(p, row, columns, prefetcher);
  for (; row + kTile <= rows; row += kTile) multiply_tile_rows<false>(p, row, columns, prefetcher);
  // What follows the last rows of c may be another thread's, so they go through a copy.
  for (int column = 0; row < rows && column < columns; column += kTile) {
    alignas(64) float corner[kTile * kTile];
    float* first = c + row * c_pitch + column;
    for (int i = 0; accumulate && i < kTile; i++) store(corner + i * kTile, row + i < rows ? load(first + i * c_pitch) : Vec{});
    multiply_tiles<false, false>(p, corner, kTile, a + row * a_pitch, b + column);
    for (int i = 0; row + i < rows; i++) store(first + i * c_pitch, load(corner + i * kTile));
  }
}
