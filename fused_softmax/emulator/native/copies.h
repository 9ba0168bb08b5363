// Asynchronous copies: cp.async, bulk copies and TMA.
#pragma once
#include <algorithm>
#include <cstring>
#include <functional>
#include <utility>
#include <vector>

#include "barriers.h"
#include "machine.h"
#include "memory.h"

// Operands: destination, source, size, and optionally how much of it to read rather than zero.
HANDLER(copy_async) {
  u32 destination = t.address(0), size = t[4], read = t.now->operand_count > 5 ? u32(t[5]) : size;
  if (read > size) fail(t, "cp.async is told to read more than it copies");
  const u8* source = read ? global_bytes(t, t.address(2), read, size) : nullptr;
  if (read) check_not_being_stored(t, source, read);
  begin_async_write(t, destination, size, size);
  t.copies.operations.push_back({source, destination, size, read, false});
}

// cp.async writes through the generic proxy. Yet FlashAttention 3 and 4 hand its data to wgmma through an
// mbarrier with no proxy fence, so the emulator allows that too.
inline void land_copies(Thread& t, size_t count) {
  for (; t.copies.done < count; t.copies.done++) {
    const AsyncCopy& copy = t.copies.operations[t.copies.done];
    std::fill_n(&block.shared[copy.destination], copy.size, 0);
    std::copy_n(copy.source, copy.read, &block.shared[copy.destination]);
    mark_written(copy.destination, copy.size, t.warp(), !copy.tracked);
  }
}

HANDLER(copy_commit_group) { t.copies.commit(); }
HANDLER(copy_wait_group) { land_copies(t, t.copies.before(t[0])); }
HANDLER(copy_wait_all) {
  t.copies.commit();
  land_copies(t, t.copies.before(0));
}

// The mbarrier gets this thread's arrival once its copies so far have landed.
HANDLER(copy_then_arrive) {
  MBarrier& barrier = mbarrier_at(t, t.address(0));
  const size_t count = t.copies.operations.size();
  for (size_t i = t.copies.done; i < count; i++) t.copies.operations[i].tracked = true;
  barrier.copies.push_back([&t, &barrier, count] {
    land_copies(t, count);
    publish(t, barrier.arriving);
    update(t, barrier, 1, 0);
  });
}

// Without .noinc, the arrival is one more than the mbarrier was set up to expect.
HANDLER(copy_holds_phase) {
  mbarrier_at(t, t.address(0)).pending++;
  handle_copy_then_arrive(t);
}

inline void bulk_load(Thread& t, u32 address, u32 size, u32 alignment, u32 mbarrier, std::function<void()> copy) {
  MBarrier& barrier = mbarrier_at(t, mbarrier);
  begin_async_write(t, address, size, alignment);
  barrier.copies.push_back([=, &t, &barrier] {
    copy();
    mark_written(address, size, barrier.agent);
    barrier.arriving[barrier.agent] = block.time++;
    update(t, barrier, 0, -int(size));
  });
}

// Permutes the 16-byte chunks of each `width`-byte line. Width 16 leaves them in place.
inline u32 swizzled(u32 address, u32 width) { return address ^ (address >> 7 & (width / 16 - 1)) << 4; }

inline void bulk_store(Thread& t, BulkStore store, u32 alignment) {
  begin_async_read(t, store.address, store.size, alignment);
  for (const BulkStore::Row& row : store.rows) {
    block.unwritten.emplace(row.global, row.size);
    block.longest_unwritten = std::max(block.longest_unwritten, row.size);
  }
  t.bulk_stores.operations.push_back(std::move(store));
}

inline void read_bulk_stores(Thread& t, size_t count) {
  for (; t.bulk_stores_read < count; t.bulk_stores_read++) {
    BulkStore& store = t.bulk_stores.operations[t.bulk_stores_read];
    store.data.resize(store.size);
    for (u32 offset = 0; offset < store.size; offset += kChunk)
      std::memcpy(&store.data[offset], &block.shared[swizzled(store.address + offset, store.swizzle_bytes)], kChunk);
    end_async_read(t, store.address, store.size);
  }
}

inline void write_bulk_stores(Thread& t, size_t count) {
  read_bulk_stores(t, count);
  for (; t.bulk_stores.done < count; t.bulk_stores.done++) {
    const BulkStore store = std::move(t.bulk_stores.operations[t.bulk_stores.done]);
    for (auto [global, offset, size] : store.rows) {
      const u8* data = store.data.data() + offset;
      if (store.adds)
        for (u32 i = 0; i < size / 4; i++) ((float*)global)[i] += ((float*)data)[i];
      else std::copy_n(data, size, global);
      auto row = block.unwritten.lower_bound(global);
      while (row->second != size) row++;
      block.unwritten.erase(row);
    }
  }
}

HANDLER(bulk_commit_group) { t.bulk_stores.commit(); }
HANDLER(bulk_wait_for_reads) { read_bulk_stores(t, t.bulk_stores.before(t[0])); }
HANDLER(bulk_wait_group) {
  write_bulk_stores(t, t.bulk_stores.before(t[0]));
  t.awaited_bulk_writes = true;
}

inline u8* bulk_source(Thread& t, u64 address, u32 size) {
  if (size % 16) fail(t, "misaligned access: a bulk copy's size is not a multiple of 16");
  return global_bytes(t, address, size, 16);
}

HANDLER(linear_load) {
  u32 address = t.address(0), size = t[4];
  const u8* source = bulk_source(t, t.address(2), size);
  check_not_being_stored(t, source, size);
  bulk_load(t, address, size, 16, t.address(5), [=] { std::copy_n(source, size, &block.shared[address]); });
}

inline void store_linear(Thread& t, bool adds) {
  const u32 address = t.address(2), size = t[4];
  bulk_store(t, {address, size, kChunk, adds, {{bulk_source(t, t.address(0), size), 0, size}}, {}}, 16);
}

HANDLER(linear_store) { store_linear(t, false); }
HANDLER(linear_add) { store_linear(t, true); }

struct TensorMap {  // mirrored in driver.py
  u64 base, extent[5], stride[5];
  u16 box[5];
  u8 rank, element_bytes, swizzle_bytes, data_type;
};

// The part of a tensor that one TMA instruction moves.
struct Box {
  TensorMap map;
  int corner[5];
  u32 address, elements = 1;

  // `operand` is the tensor map's address, which the coordinates follow.
  Box(Thread& t, int operand, u32 address) : address(address) {
    access(t, kGeneric, t.address(operand) + 64, 64, false);  // it has 128 bytes, aligned to 64
    std::memcpy(&map, access(t, kGeneric, t.address(operand), 64, false), sizeof map);
    if (map.rank != t.now->count) fail(t, "a TMA instruction and its tensor map differ in rank");
    for (int d = 0; d < map.rank; d++) {
      corner[d] = t[operand + 2 + d];
      elements *= map.box[d];
    }
    check_aligned(t, i64(corner[0]) * map.element_bytes, 16, "TMA corner");
  }

  u32 bytes() const { return elements * map.element_bytes; }

  // The parts of its rows that lie within the tensor.
  std::vector<BulkStore::Row> rows(Thread& t) const {
    std::vector<BulkStore::Row> found;
    const i64 first = std::max(corner[0], 0), end = std::min<i64>(i64(corner[0]) + map.box[0], map.extent[0]);
    for (u32 row = 0; first < end && row < elements / map.box[0]; row++) {
      u64 global = map.base + first * map.element_bytes;
      bool inside = true;
      for (u32 d = 1, rest = row; d < map.rank; rest /= map.box[d++]) {
        u64 coordinate = i64(corner[d]) + rest % map.box[d];
        inside &= coordinate < map.extent[d];
        global += coordinate * map.stride[d];
      }
      const u32 offset = (row * map.box[0] + first - corner[0]) * map.element_bytes, size = (end - first) * map.element_bytes;
      if (inside) found.push_back({global_bytes(t, global, size, 1), offset, size});
    }
    return found;
  }
};

HANDLER(tensor_load) {
  const Box box(t, 2, t.address(0));
  const std::vector<BulkStore::Row> rows = box.rows(t);
  for (const auto& row : rows) check_not_being_stored(t, row.global, row.size);
  bulk_load(t, box.address, box.bytes(), 128, t.address(4 + box.map.rank), [box, rows] {
    std::vector<u8> data(box.bytes());
    for (auto [global, offset, size] : rows) std::copy_n(global, size, &data[offset]);
    for (u32 offset = 0; offset < data.size(); offset += kChunk)
      std::memcpy(&block.shared[swizzled(box.address + offset, box.map.swizzle_bytes)], &data[offset], kChunk);
  });
}

inline void store_tensor(Thread& t, bool adds) {
  constexpr int kFloat32 = 7;  // CUtensorMapDataType
  const Box box(t, 0, t.address(2 + t.now->count));
  if (adds && box.map.data_type != kFloat32) fail(t, "unsupported: a TMA reduction of anything but float32");
  bulk_store(t, {box.address, box.bytes(), box.map.swizzle_bytes, adds, box.rows(t), {}}, 128);
}

HANDLER(tensor_store) { store_tensor(t, false); }
HANDLER(tensor_add) { store_tensor(t, true); }
