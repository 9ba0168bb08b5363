// The entry points that machine.py calls.
#pragma once
#include <algorithm>
#include <vector>

// Every header is here, because including one is what registers its handlers.
#include "accesses.h"
#include "banks.h"
#include "barriers.h"
#include "cluster.h"
#include "copies.h"
#include "floats.h"
#include "fragments.h"
#include "integers.h"
#include "machine.h"
#include "memory.h"
#include "register_pool.h"
#include "scheduler.h"
#include "tensor_cores.h"
#include "warp.h"

inline void start_block(const Launch& launch, i64 index, int rank, u64* registers) {
  const int count = launch.block[0] * launch.block[1] * launch.block[2];
  block = {};
  block.launch = &launch;
  block.threads.resize(count);
  block.warps.resize((count + kWarp - 1) / kWarp);
  block.alive = count;
  block.shared.resize(launch.shared_end);
  block.chunks.resize((launch.shared_end + kChunk - 1) / kChunk);
  block.bytes.reset(new History[block.chunks.size() * kChunk]);
  block.time = 1;

  for (int id = 0; id < count; id++) {
    Thread& t = block.threads[id];
    t.rank = rank;
    t.id = id;
    t.registers = &registers[id * launch.register_count];
    std::copy_n(launch.registers, launch.register_count, t.registers);
    t.local.assign(launch.local_bytes, 0xff);
    t.fragments.resize(launch.fragment_count);
    i64 thread_rest = id, block_rest = index;
    for (int d = 0; d < 3; thread_rest /= launch.block[d], block_rest /= launch.grid[d], d++) {
      t.registers[kTid + d] = thread_rest % launch.block[d];
      t.registers[kNtid + d] = launch.block[d];
      t.registers[kCtaid + d] = block_rest % launch.grid[d];
      t.registers[kNctaid + d] = launch.grid[d];
    }
    t.registers[kRank] = rank;
    t.registers[kRanks] = launch.cluster;
    t.registers[kLaneId] = t.lane();
    t.registers[kWarpId] = t.warp();
    block.warps[t.warp()].runnable = block.warps[t.warp()].alive |= lane_bit(t);
  }
}

inline void start_cluster(const Launch& launch, i64 index) {
  const i64 threads = launch.block[0] * launch.block[1] * launch.block[2], each = threads * launch.register_count;
  static std::vector<u64> registers;
  registers.resize(launch.cluster * each);
  cluster = {};
  cluster.blocks.resize(launch.cluster);
  cluster.arriving.resize(launch.cluster);
  cluster.missing = launch.cluster * threads;
  for (int rank = 0; rank < launch.cluster; rank++) {
    switch_to(rank);
    start_block(launch, index * launch.cluster + rank, rank, &registers[rank * each]);
  }
}

extern "C" Handler find_handler(const char* name) { return handlers().at(name); }

// Returns null, or what went wrong; `where` then gets the block's rank, the thread and its source line.
extern "C" const char* run_cluster(const Launch* launch, i64 index, int order, u64 seed, int where[3]) {
  static Fault fault;
  try {
    start_cluster(*launch, index);
    Scheduler(order, seed).run();
    return nullptr;
  } catch (Fault& caught) {
    fault = caught;
    where[0] = fault.rank;
    where[1] = fault.thread;
    where[2] = fault.line;
    return fault.message.c_str();
  }
}
