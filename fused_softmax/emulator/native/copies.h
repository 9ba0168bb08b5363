// Asynchronous copies: cp.async, bulk copies and TMA.
#pragma once
#include "barriers.h"

// Operands: destination, source, size, and optionally how much of it to read rather than zero.
HANDLER(copy_async) {
  u32 destination = t.address(0), size = t[4], read = t.now->operand_count > 5 ? u32(t[5]) : size;
  if (read > size) fail(t, "cp.async is told to read more than it copies");
  const u8* source = read ? global_bytes(t, t.address(2), read, size) : nullptr;
  begin_async_write(t, destination, size, size);
  t.copies.open.push_back([=, warp = t.warp()] {
    std::fill_n(&block.shared[destination], size, 0);
    std::copy_n(source, read, &block.shared[destination]);
    mark_written(destination, size, warp);
  });
}

HANDLER(copy_commit_group) { t.copies.commit(); }
HANDLER(copy_wait_group) { t.copies.wait(t[0]); }
HANDLER(copy_wait_all) { t.copies.commit(), t.copies.wait(0); }
HANDLER(bulk_commit_group) { t.bulk_stores.commit(); }
HANDLER(bulk_wait_group) { t.bulk_stores.wait(t[0]); }

// The mbarrier gets this thread's arrival once its copies so far have landed.
HANDLER(copy_then_arrive) {
  MBarrier& barrier = mbarrier_at(t, t.address(0));
  Backlog earlier;
  std::swap(earlier, t.copies);
  earlier.commit();
  barrier.copies.push_back([&t, &barrier, earlier]() mutable {
    earlier.wait(0);
    publish(t, barrier.arriving);
    update(t, barrier, 1, 0);
  });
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

inline void bulk_store(Thread& t, u32 address, u32 size, u32 alignment, std::function<void()> copy) {
  begin_async_read(t, address, size, alignment);
  t.bulk_stores.open.push_back([=, &t] { copy(), end_async_read(t, address, size); });
}

inline u8* bulk_source(Thread& t, u64 address, u32 size) {
  if (size % 16) fail(t, "misaligned access: a bulk copy's size is not a multiple of 16");
  return global_bytes(t, address, size, 16);
}

HANDLER(linear_load) {
  u32 address = t.address(0), size = t[4];
  const u8* source = bulk_source(t, t.address(2), size);
  bulk_load(t, address, size, 16, t.address(5), [=] { std::copy_n(source, size, &block.shared[address]); });
}

HANDLER(linear_store) {
  u32 address = t.address(2), size = t[4];
  u8* destination = bulk_source(t, t.address(0), size);
  bulk_store(t, address, size, 16, [=] { std::copy_n(&block.shared[address], size, destination); });
}

// Permutes the 16-byte chunks of each `width`-byte line. Width 16 leaves them in place.
inline u32 swizzled(u32 address, u32 width) { return address ^ (address >> 7 & (width / 16 - 1)) << 4; }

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
    check_previous_kernel_done(t);  // here, because the copy itself is carried out later
    std::memcpy(&map, access(t, kGeneric, t.address(operand), 128, false), sizeof map);
    if (map.rank != t.now->count) fail(t, "a TMA instruction and its tensor map differ in rank");
    for (int d = 0; d < map.rank; d++) corner[d] = t[operand + 2 + d], elements *= map.box[d];
    check_aligned(t, i64(corner[0]) * map.element_bytes, 16, "TMA corner");
  }

  u32 bytes() const { return elements * map.element_bytes; }

  // Calls visit(shared, global) on each element; `global` is null beyond the tensor's edge.
  template <class Visit>
  void each(Thread& t, Visit visit) const {
    for (u32 index = 0; index < elements; index++) {
      u64 global = map.base;
      bool inside = true;
      for (u32 d = 0, rest = index; d < map.rank; rest /= map.box[d++]) {
        u64 coordinate = i64(corner[d]) + rest % map.box[d];
        inside &= coordinate < map.extent[d];
        global += coordinate * map.stride[d];
      }
      visit(&block.shared[swizzled(address + index * map.element_bytes, map.swizzle_bytes)],
            inside ? global_bytes(t, global, map.element_bytes, 1) : nullptr);
    }
  }
};

HANDLER(tensor_load) {
  Box box(t, 2, t.address(0));
  bulk_load(t, box.address, box.bytes(), 128, t.address(4 + box.map.rank), [box, &t] {
    box.each(t, [size = box.map.element_bytes](u8* shared, u8* global) {
      global ? std::memcpy(shared, global, size) : std::memset(shared, 0, size);
    });
  });
}

HANDLER(tensor_store) {
  Box box(t, 0, t.address(2 + t.now->count));
  bulk_store(t, box.address, box.bytes(), 128, [box, &t] {
    box.each(t, [size = box.map.element_bytes](u8* shared, u8* global) {
      if (global) std::memcpy(global, shared, size);
    });
  });
}

HANDLER(tensor_add) {
  constexpr int kFloat32 = 7;  // CUtensorMapDataType
  Box box(t, 0, t.address(2 + t.now->count));
  if (box.map.data_type != kFloat32) fail(t, "unsupported: a TMA reduction of anything but float32");
  bulk_store(t, box.address, box.bytes(), 128, [box, &t] {
    box.each(t, [](u8* shared, u8* global) {
      if (global) *(float*)global += *(float*)shared;
    });
  });
}
