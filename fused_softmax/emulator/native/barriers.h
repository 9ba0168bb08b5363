// Control flow and everything that makes a thread wait for others.
#pragma once
#include <algorithm>
#include <cstdlib>
#include <string>
#include <vector>

#include "banks.h"
#include "machine.h"
#include "memory.h"

inline u32 lane_bit(const Thread& t) { return 1u << t.lane(); }

inline void suspend(Thread& t, const char* reason) {
  block.warps[t.warp()].runnable &= ~lane_bit(t);
  t.waiting_for = reason;
}

inline void resume_all(std::vector<int>& waiters) {
  for (int id : waiters) block.warps[id / kWarp].runnable |= 1u << id % kWarp;
  waiters.clear();
}

inline void absorb(Clock& into, const Clock& from) {
  for (size_t agent = 0; agent < into.size(); agent++) into[agent] = std::max(into[agent], from[agent]);
}

// Whoever absorbs `into` afterwards is ordered after all that this thread's warp has done or seen.
inline void publish(Thread& t, Clock& into) {
  absorb(into, block.warps[t.warp()].seen);
  into[t.warp()] = block.time++;
  into[kPreviousKernel] |= t.awaited_previous_kernel;
}

inline void release_if_complete(Barrier& barrier) {
  auto is_alive = [](const Warp& warp) { return warp.alive != 0; };
  if (!barrier.arrived) return;
  if (barrier.arrived < (barrier.expected ? barrier.expected : std::count_if(block.warps.begin(), block.warps.end(), is_alive))) return;
  for (int index : barrier.waiters) {
    Warp& warp = block.warps[index];
    absorb(warp.seen, barrier.seen);
    warp.runnable |= warp.alive;
  }
  barrier = {};
}

static void handle_barrier_sync(Thread& t);

// A barrier counts warps. A warp arrives when all its live lanes have.
inline void arrive_if_gathered(int index) {
  Warp& warp = block.warps[index];
  if (!warp.at_barrier || warp.at_barrier != warp.alive) return;
  warp.at_barrier = 0;
  count_bank_conflicts(warp);
  Thread& t = block.threads[index * kWarp + __builtin_ctz(warp.alive)];
  for (u32 rest = warp.alive; rest; rest &= rest - 1) {
    Thread& other = block.threads[index * kWarp + __builtin_ctz(rest)];
    if (other.now->run != t.now->run || u32(other[0]) != u32(t[0])) fail(other, "the lanes of a warp arrive at different barriers");
    warp.seen[kPreviousKernel] |= other.awaited_previous_kernel;
  }
  const bool waits = t.now->run == handle_barrier_sync;
  const u32 id = t[0], threads = t.now->operand_count > 1 ? t[1] : 0;
  if (id >= block.barriers.size() || threads % kWarp || !(threads || waits))
    fail(t, "a barrier needs an id below 16 and a thread count that is a multiple of 32");
  Barrier& barrier = block.barriers[id];
  if (barrier.arrived && barrier.expected != threads / kWarp) fail(t, "a barrier is used with two thread counts at once");
  barrier.expected = threads / kWarp;
  barrier.arrived++;
  publish(t, barrier.seen);
  if (waits) {
    barrier.waiters.push_back(index);
  } else {
    // The manual also warns against bar.arrive and then bar.sync, but FlashAttention 4 counts on that.
    if (barrier.passed >> index & 1) fail(t, "a warp arrives twice in one phase of a barrier");
    barrier.passed |= 1u << index;
    warp.runnable |= warp.alive;
  }
  release_if_complete(barrier);
}

inline void reach_barrier(Thread& t) {
  suspend(t, "a barrier");
  block.warps[t.warp()].at_barrier |= lane_bit(t);
  arrive_if_gathered(t.warp());
}

HANDLER(barrier_sync) { reach_barrier(t); }
HANDLER(barrier_arrive) { reach_barrier(t); }
HANDLER(nothing) {}
HANDLER(trap) { fail(t, "the kernel trapped"); }

// A proxy fence covers the warp's own writes and those ordered before it, and barriers pass that on.
HANDLER(proxy_fence) {
  Clock& seen = block.warps[t.warp()].seen;
  for (int warp = 0; warp < kWarp; warp++) seen[kProxyFenced + warp] = std::max(seen[kProxyFenced + warp], seen[warp]);
  seen[kProxyFenced + t.warp()] = block.time++;
}

constexpr u64 kJumpsPerTurn = 1 << 12, kJumpLimit = 1 << 25;

HANDLER(branch) {
  t.pc = t[0];
  if (++t.jumps % kJumpsPerTurn) return;
  if (t.jumps >= kJumpLimit) fail(t, "deadlock: a loop has run " + std::to_string(kJumpLimit) + " times");
  // A thread that polls memory must let the writer run.
  suspend(t, "the other threads to run");
  block.warps[t.warp()].yielded |= lane_bit(t);
}

inline MBarrier& mbarrier_at(Thread& t, u32 address) {
  auto found = block.mbarriers.find(address);
  if (found == block.mbarriers.end() || !found->second.expected) fail(t, "an mbarrier is used before its initialisation");
  const u32 released_at = found->second.released_at;
  if (!released_at || t.cluster_waits < released_at) read_shared(t, address, 8, 8);
  return found->second;
}

constexpr i64 kMaxCount = (1 << 20) - 1;  // by an mbarrier, in arrivals or in bytes

inline void update(Thread& t, MBarrier& barrier, int arrivals, int bytes) {
  if (arrivals && barrier.phase_seen != barrier.phase)
    fail(t, "an arrival at an mbarrier comes before any wait has seen its previous phase complete");
  if (std::abs(i64(barrier.bytes_pending) + bytes) > kMaxCount) fail(t, "an mbarrier's transaction count exceeds 2^20 - 1");
  barrier.pending -= arrivals;
  barrier.bytes_pending += bytes;
  if (barrier.pending < 0) fail(t, "more threads arrive at an mbarrier than it expects");
  if (barrier.pending || barrier.bytes_pending) return;
  barrier.phase++;
  barrier.pending = barrier.expected;
  barrier.completed = barrier.arriving;
  resume_all(barrier.waiters);
}

inline void arrive(Thread& t, u32 address, int arrivals, int bytes) {
  MBarrier& barrier = mbarrier_at(t, address);
  publish(t, barrier.arriving);
  update(t, barrier, arrivals, bytes);
}

HANDLER(mbarrier_init) {
  if (!u32(t[2]) || u32(t[2]) > kMaxCount) fail(t, "an mbarrier expects 1 to 2^20 - 1 arrivals");
  write_shared(t, t.address(0), 8, 8);
  MBarrier& barrier = block.mbarriers[t.address(0)];
  int agent = barrier.agent ? barrier.agent : kWarp + block.mbarriers.size() - 1;
  if (agent >= kPeers) fail(t, "unsupported: more than " + std::to_string(kPeers - kWarp) + " mbarriers");
  barrier = {};
  barrier.agent = agent;
  barrier.expected = barrier.pending = t[2];
  barrier.initialiser = t.id;
}

// After it, even a relaxed arrival at the cluster's barrier releases this thread's mbarrier.init, and nothing else.
HANDLER(mbarrier_init_fence) {
  for (auto& [address, barrier] : block.mbarriers)
    if (barrier.initialiser == t.id && !barrier.released_at) barrier.released_at = t.cluster_arrivals + 1;
}

// The entry stays, because shared memory's histories name its agent.
HANDLER(mbarrier_invalidate) {
  MBarrier& barrier = mbarrier_at(t, t.address(0));
  if (!barrier.copies.empty() || !barrier.waiters.empty()) fail(t, "an mbarrier is invalidated while it is in use");
  barrier.expected = 0;
}

HANDLER(mbarrier_arrive) { arrive(t, t.address(1), t.now->operand_count > 3 ? t[3] : 1, 0); }
HANDLER(mbarrier_arrive_expect) { arrive(t, t.address(1), 1, t[3]); }
HANDLER(mbarrier_expect) { update(t, mbarrier_at(t, t.address(0)), 0, t[2]); }

HANDLER(mbarrier_wait) {
  MBarrier& barrier = mbarrier_at(t, t.address(1));
  if ((barrier.phase ^ t[3]) & 1) {  // TileLang leaves the parity's upper bits set
    absorb(block.warps[t.warp()].seen, barrier.completed);
    barrier.phase_seen = barrier.phase;
    t[0] = 1;
  } else {
    suspend(t, "an mbarrier");
    barrier.waiters.push_back(t.id);
    t.pc--;
  }
}
