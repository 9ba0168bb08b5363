// Checked memory: every access is in bounds, aligned, and ordered after those that it conflicts with.
#pragma once
#include <algorithm>
#include <string>
#include <utility>

#include "banks.h"
#include "machine.h"

inline void check_aligned(Thread& t, u64 address, u64 alignment, const char* space) {
  if (address % alignment)
    fail(t, "misaligned access: a " + std::string(space) + " address is not a multiple of " +
                std::to_string(alignment));
}

HANDLER(await_previous_kernel) { t.awaited_previous_kernel = true; }

// The wait makes the previous kernel's writes visible to the whole grid, so a barrier passes it on.
inline void check_previous_kernel_done(Thread& t) {
  if (block.launch->programmatic && !t.awaited_previous_kernel && !block.warps[t.warp()].seen[kPreviousKernel])
    fail(t, "race with the previous kernel: this launch has programmatic stream serialisation, "
            "and global memory is used before griddepcontrol.wait (T.pdl_sync)");
}

inline u8* global_bytes(Thread& t, u64 address, u64 size, u64 alignment) {
  check_aligned(t, address, alignment, "global");
  const u64* region = block.launch->regions;
  for (int i = 0; i < block.launch->region_count; i++, region += 2)
    if (address >= region[0] && address < region[1] && size <= region[1] - address) {
      if (!block.launch->settled[i]) check_previous_kernel_done(t);
      block.launch->traffic[i] += size;
      return (u8*)address;
    }
  fail(t, "out-of-bounds access: " + std::to_string(size) + " global bytes lie outside every tensor argument");
}

inline void check_not_being_stored(Thread& t, const u8* bytes, u64 size) {
  if (block.unwritten.empty()) return;
  auto row = block.unwritten.upper_bound(bytes - block.longest_unwritten);
  for (; row != block.unwritten.end() && row->first < bytes + size; row++)
    if (row->first + row->second > bytes)
      fail(t, "global memory is used while a bulk store to it is in flight: only a wait without .read completes one");
}

// Checks a release against unfinished bulk stores. Its readers run later, and would not see the stale data.
inline void check_release(Thread& t) {
  Thread* lanes = &t - t.lane();
  for (int lane = 0; lane < kWarp && t.warp() * kWarp + lane < int(block.threads.size()); lane++)
    if (!std::exchange(lanes[lane].awaited_bulk_writes, false) && lanes[lane].bulk_stores_read > lanes[lane].bulk_stores.done)
      fail(t, "a release follows a bulk store that is still in flight: only a wait without .read completes one");
}

inline void check_shared(Thread& t, u32 address, u32 size, u32 alignment) {
  check_aligned(t, address, alignment, "shared");
  if (address < kSharedStart || u64(address) + size > block.shared.size())
    fail(t, "out-of-bounds access: shared byte " + std::to_string(int(address - kSharedStart)) + " of " +
                std::to_string(block.shared.size() - kSharedStart));
}

template <class Visit>
void each_history(u32 address, u32 size, Visit visit) {
  for (const u32 end = address + size; address < end;) {
    Chunk& chunk = block.chunks[address / kChunk];
    const u32 start = address / kChunk * kChunk, stop = std::min(start + kChunk, end);
    if (!chunk.split && stop - address == kChunk) {
      visit(chunk.whole);
      address = stop;
      continue;
    }
    if (!std::exchange(chunk.split, true)) std::fill_n(&block.bytes[start], kChunk, chunk.whole);
    for (; address < stop; address++) visit(block.bytes[address]);
  }
}

inline bool happened_before(Thread& t, int agent, u32 time) {
  return agent == t.warp() || time <= block.warps[t.warp()].seen[agent];
}

inline void record_read(Thread& t, History& bytes) {
  if (bytes.in_flight) fail(t, "asynchronous data read before its wait");
  if (!bytes.written) fail(t, "read of uninitialised shared memory");
  if (!happened_before(t, bytes.writer, bytes.write_time))
    fail(t, bytes.writer >= kWarp ? "asynchronous data read before its wait"
                                  : "race: shared memory is read after another warp's write, with no barrier between");
  if (!bytes.readers) bytes.first_read_time = block.time;
  bytes.readers |= 1u << t.warp();
  bytes.last_reader = t.warp();
  bytes.last_read_time = block.time;
}

inline u8* read_shared(Thread& t, u32 address, u32 size, u32 alignment) {
  check_shared(t, address, size, alignment);
  each_history(address, size, [&](History& bytes) { record_read(t, bytes); });
  return &block.shared[address];
}

inline void check_overwritable(Thread& t, const History& bytes) {
  if (bytes.in_flight) fail(t, "shared memory is written while an asynchronous copy into it is in flight");
  if (bytes.async_readers) fail(t, "shared memory is written while wgmma, a bulk store or a peer still reads it");
  if (!bytes.readers) return;
  bool ordered = happened_before(t, bytes.last_reader, bytes.last_read_time);
  for (u32 rest = bytes.readers; rest; rest &= rest - 1)
    ordered &= happened_before(t, __builtin_ctz(rest), bytes.first_read_time);
  if (!ordered) fail(t, "race: shared memory is written after another warp's read, with no barrier between");
}

inline void mark_written(u32 address, u32 size, int agent, bool needs_proxy_fence = false) {
  History fresh{};
  fresh.written = true;
  fresh.needs_proxy_fence = needs_proxy_fence;
  fresh.writer = agent;
  fresh.write_time = block.time;
  for (u32 chunk = (address + kChunk - 1) / kChunk; chunk < (address + size) / kChunk; chunk++) block.chunks[chunk].split = false;
  each_history(address, size, [&](History& bytes) { bytes = fresh; });
}

inline u8* write_shared(Thread& t, u32 address, u32 size, u32 alignment) {
  check_shared(t, address, size, alignment);
  each_history(address, size, [&](History& bytes) { check_overwritable(t, bytes); });
  mark_written(address, size, t.warp(), true);
  return &block.shared[address];
}

// Starts an asynchronous write. Any access to the bytes is a fault until mark_written.
inline void begin_async_write(Thread& t, u32 address, u32 size, u32 alignment) {
  check_shared(t, address, size, alignment);
  each_history(address, size, [&](History& bytes) {
    check_overwritable(t, bytes);
    bytes.in_flight = true;
  });
}

// Starts an asynchronous read. The bytes are read-only until end_async_read.
inline u8* begin_async_read(Thread& t, u32 address, u32 size, u32 alignment) {
  check_shared(t, address, size, alignment);
  each_history(address, size, [&](History& bytes) {
    record_read(t, bytes);
    if (bytes.needs_proxy_fence && bytes.write_time > block.warps[t.warp()].seen[kProxyFenced + bytes.writer])
      fail(t, "wgmma or a bulk store reads what a thread wrote, with no fence.proxy.async ordered between");
    bytes.async_readers++;
  });
  return &block.shared[address];
}

inline void end_async_read(Thread& t, u32 address, u32 size) {
  each_history(address, size, [&](History& bytes) {
    bytes.async_readers--;
    bytes.last_reader = t.warp();
    bytes.last_read_time = block.time;
  });
}

inline u8* private_bytes(Thread& t, u8* start, u64 capacity, u64 offset, u64 size, const char* space) {
  check_aligned(t, offset, size, space);
  if (offset >= capacity || size > capacity - offset) fail(t, "out-of-bounds access to " + std::string(space) + " memory");
  return start + offset;
}

// An access to a peer's shared memory is in flight until a cluster barrier that its thread releases has completed.
inline u8* peer_bytes(Thread& t, int rank, u32 address, u32 size, bool write) {
  if (!t.cluster_waits) fail(t, "a peer's shared memory is used before a cluster barrier shows that it has started");
  const Clock& seen = cluster.completed[t.cluster_waits - 1][rank];
  switch_to(rank);
  if (!block.alive) fail(t, "a block exits while a peer uses its shared memory");
  check_shared(t, address, size, size);
  each_history(address, size, [&](History& bytes) {
    if (!write && !bytes.written) fail(t, "read of uninitialised shared memory");
    bool ordered = !bytes.in_flight && bytes.write_time <= seen[bytes.writer];
    if (write) ordered &= !bytes.async_readers && bytes.last_read_time <= seen[bytes.last_reader];
    if (!ordered) fail(t, "race: two blocks use the same shared memory, with no cluster barrier between");
    if (write) bytes.in_flight = true;
    else bytes.async_readers++;
  });
  block.peer_accesses++;
  t.peer_accesses.push_back([=] {
    switch_to(rank);
    block.peer_accesses--;
    if (write) return mark_written(address, size, kPeers);
    each_history(address, size, [](History& bytes) {
      bytes.async_readers--;
      bytes.last_reader = kPeers;
      bytes.last_read_time = block.time;
    });
  });
  u8* data = &block.shared[address];
  switch_to(t.rank);
  return data;
}

inline u8* access(Thread& t, int space, u64 address, u32 size, bool write) {
  if (space == kGeneric) {
    space = kGlobal;
    for (int other : {kShared, kLocal, kParam})
      if (address >> 48 == window(other) >> 48) space = other;
    address -= window(space);
  }
  switch (space) {
    case kShared: {
      const int rank = int(u32(address) >> kRankShift) - 1, offset = low_bits(address, kRankShift);
      if (rank >= 0 && rank != t.rank && rank < block.launch->cluster) return peer_bytes(t, rank, offset, size, write);
      note_banks(t, offset, size);
      return (write ? write_shared : read_shared)(t, rank == t.rank ? offset : address, size, size);
    }
    case kLocal: return private_bytes(t, t.local.data(), t.local.size(), address, size, "local");
    case kParam: return private_bytes(t, block.launch->params, block.launch->param_bytes, address, size, "parameter");
    default:
      if (t.now->flags & kRelease) check_release(t);
      check_not_being_stored(t, (u8*)address, size);
      return global_bytes(t, address, size, size);
  }
}
