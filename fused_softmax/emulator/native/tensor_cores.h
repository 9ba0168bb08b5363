// mma.sync and wgmma. Products of 16-bit inputs are summed in ordinary float32.
#pragma once
#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "copies.h"
#include "floats.h"
#include "fragments.h"
#include "machine.h"
#include "memory.h"
#include "warp.h"

constexpr int kRows = 16, kDepth = 16, kMaxColumns = 256;

// One warp's share of a product: kRows x kDepth times kDepth x columns.
struct Product {
  float a[kRows][kDepth], b[kDepth][kMaxColumns], result[kRows][kMaxColumns];

  static float element(Thread& t, int first_operand, int index) {
    return decode(t[first_operand + index / 2] >> 16 * (index % 2), t.now->type);
  }

  void read_a(Thread* lanes, int first_operand) {
    FOR_LANES(lane, kAllLanes)
      for (int i = 0; i < 8; i++)
        a[lane / 4 + (i & 2) * 4][lane % 4 * 2 + (i & 1) + (i & 4) * 2] = element(lanes[lane], first_operand, i);
  }

  void multiply(int columns) {
    for (int row = 0; row < kRows; row++) {
      std::fill_n(result[row], columns, 0.0f);
      for (int k = 0; k < kDepth; k++)
        for (int column = 0; column < columns; column++) result[row][column] += a[row][k] * b[k][column];
    }
  }

  float held_by(int lane, int i) const { return result[lane / 4 + (i & 2) * 4][i / 4 * 8 + lane % 4 * 2 + (i & 1)]; }
};

// Operands: 4 results, 4 of A, 2 of B, 4 addends.
HANDLER(mma) {
  Thread* lanes = gather(t, kAllLanes);
  if (!lanes) return;
  Product product;
  product.read_a(lanes, 4);
  FOR_LANES(lane, kAllLanes)
    for (int i = 0; i < 4; i++)
      product.b[lane % 4 * 2 + (i & 1) + (i & 2) * 4][lane / 4] = Product::element(lanes[lane], 8, i);
  product.multiply(8);
  FOR_LANES(lane, kAllLanes) {
    float sums[4];
    for (int i = 0; i < 4; i++) sums[i] = bit_cast<float>(lanes[lane][10 + i]) + product.held_by(lane, i);
    for (int i = 0; i < 4; i++) lanes[lane][i] = bit_cast<u32>(sums[i]);
  }
}

// The same operands. As on hardware, inputs lose their last 13 bits, and the sum is rounded towards zero.
HANDLER(mma_tf32) {
  Thread* lanes = gather(t, kAllLanes);
  if (!lanes) return;
  float a[kRows][8], b[8][8];
  auto input = [&](int lane, int operand) { return bit_cast<float>(u32(lanes[lane][operand]) & ~0x1fffu); };
  FOR_LANES(lane, kAllLanes) {
    for (int i = 0; i < 4; i++) a[lane / 4 + (i & 1) * 8][lane % 4 + (i & 2) * 2] = input(lane, 4 + i);
    for (int i = 0; i < 2; i++) b[lane % 4 + i * 4][lane / 4] = input(lane, 8 + i);
  }
  FOR_LANES(lane, kAllLanes) {
    float sums[4];
    for (int i = 0; i < 4; i++) {
      double sum = bit_cast<float>(lanes[lane][10 + i]);
      for (int k = 0; k < 8; k++) sum += double(a[lane / 4 + (i & 2) * 4][k]) * b[k][lane % 4 * 2 + (i & 1)];
      sums[i] = sum;
      if (std::isfinite(sums[i]) && std::fabs(sums[i]) > std::fabs(sum)) sums[i] = std::nextafter(sums[i], 0.0f);
    }
    for (int i = 0; i < 4; i++) lanes[lane][i] = bit_cast<u32>(sums[i]);
  }
}

// A wgmma operand in shared memory. `outer` is the row of A or the column of B.
struct Descriptor {
  u32 start, leading, stride, width;
  bool depth_major;

  Descriptor(Thread& t, u64 bits, bool transposed) : depth_major(!transposed) {
    if (bits >> 49 & 7) fail(t, "unsupported: a wgmma descriptor with a base offset");
    auto field = [&](int shift) { return u32(bits >> shift & 0x3fff) * 16; };
    start = field(0);
    leading = field(16);
    stride = field(32);
    width = bits >> 62 ? 256 >> (bits >> 62) : 16;
  }

  // The address of the eight adjacent elements that begin at (outer, k).
  u32 chunk(int outer, int k) const {
    const bool is_swizzled = width != 16;
    u32 offset;
    if (depth_major) offset = outer % 8 * width + outer / 8 * stride + k / 8 * (is_swizzled ? 16 : leading);
    else if (is_swizzled) offset = outer * 2 % width + outer * 2 / width * leading + k % 8 * width + k / 8 * stride;
    else offset = outer / 8 * stride + k % 8 * 16 + k / 8 * leading;
    return swizzled(start + offset, width);
  }

  template <class Put>
  void read(Thread& t, int first, int count, std::vector<u32>& chunks, Put put) const {
    for (int outer = 0; outer < count; outer += depth_major ? 1 : 8)
      for (int k = 0; k < kDepth; k += depth_major ? 8 : 1) {
        chunks.push_back(chunk(first + outer, k));
        const u16* data = (u16*)begin_async_read(t, chunks.back(), 16, 16);
        for (int i = 0; i < 8; i++) put(depth_major ? outer : outer + i, depth_major ? k + i : k, decode(data[i], t.now->type));
      }
  }
};

// Operands: the accumulators, A (4 registers or a descriptor), B's descriptor, accumulate?, A's sign,
// B's sign, A transposed? (only with a descriptor), B transposed?
HANDLER(wgmma) {
  Thread* lanes = gather(t, kAllLanes);
  if (!lanes) return;
  const int columns = t.now->count, held = columns / 2, last = t.now->operand_count - 1;
  const bool a_in_registers = t.now->operand_count == held + 9;
  const int b = held + (a_in_registers ? 4 : 1);
  FOR_LANES(lane, kAllLanes)
    if (lanes[lane][b] != t[b] || (!a_in_registers && lanes[lane][held] != t[held]))
      fail(t, "the lanes of a warp pass different descriptors to wgmma");

  Product product;
  std::vector<u32> chunks;
  if (a_in_registers) product.read_a(lanes, held);
  else
    Descriptor(t, t[held], t[last - 1]).read(t, t.warp() % 4 * kRows, kRows, chunks, [&](int row, int k, float value) {
      product.a[row][k] = value;
    });
  Descriptor(t, t[b], t[last]).read(t, 0, columns, chunks, [&](int column, int k, float value) { product.b[k][column] = value; });
  product.multiply(columns);

  Warp& warp = block.warps[t.warp()];
  warp.products.operations.push_back(std::move(chunks));
  float sign = int(t[b + 2]) * int(t[b + 3]);
  FOR_LANES(lane, kAllLanes) {
    Thread& each = lanes[lane];
    hand_over_fragments(each, warp);
    const bool accumulates = each[b + 1] & 1;
    for (int i = 0; i < held; i++)
      each[i] = bit_cast<u32>((accumulates ? bit_cast<float>(each[i]) : 0) + sign * product.held_by(lane, i));
  }
}

HANDLER(wgmma_fence) {
  if (gather(t, kAllLanes)) block.warps[t.warp()].product_fences++;
}

HANDLER(wgmma_commit_group) {
  if (gather(t, kAllLanes)) block.warps[t.warp()].products.commit();
}

HANDLER(wgmma_wait_group) {
  if (!gather(t, kAllLanes)) return;
  auto& products = block.warps[t.warp()].products;
  for (const size_t count = products.before(t[0]); products.done < count; products.done++)
    for (u32 address : std::exchange(products.operations[products.done], {})) end_async_read(t, address, kChunk);
}
