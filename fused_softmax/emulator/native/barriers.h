// Control flow and everything that makes a thread wait for others.
#pragma once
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
  for (int agent = 0; agent < kAgents; agent++) into[agent] = std::max(into[agent], from[agent]);
}

// Whoever absorbs `into` afterwards is ordered after all that this thread's warp has done or seen.
inline void publish(Thread& t, Clock& into) {
  absorb(into, block.warps[t.warp()].seen);
  into[t.warp()] = block.time++;
}

inline void release_if_complete(Barrier& barrier) {
  if (!barrier.arrived || barrier.arrived < (barrier.expected ? barrier.expected : block.alive)) return;
  for (int id : barrier.waiters) absorb(block.warps[id / kWarp].seen, barrier.seen);
  resume_all(barrier.waiters);
  barrier = {};
}

inline void arrive_at_barrier(Thread& t, bool wait) {
  u32 id = t[0], expected = t.now->operand_count > 1 ? t[1] : 0;
  if (id >= block.barriers.size() || expected % kWarp)
    fail(t, "a barrier needs an id below 16 and a thread count that is a multiple of 32");
  Barrier& barrier = block.barriers[id];
  if (barrier.arrived && barrier.expected != expected) fail(t, "a barrier is used with two thread counts at once");
  barrier.expected = expected;
  barrier.arrived++;
  publish(t, barrier.seen);
  if (wait) suspend(t, "a barrier"), barrier.waiters.push_back(t.id);
  release_if_complete(barrier);
}

HANDLER(barrier_sync) { arrive_at_barrier(t, true); }
HANDLER(barrier_arrive) { arrive_at_barrier(t, false); }
HANDLER(nothing) {}
HANDLER(trap) { fail(t, "the kernel trapped"); }
HANDLER(proxy_fence) { block.proxy_fence_time = block.time++; }

constexpr u64 kJumpsPerTurn = 1 << 12, kJumpLimit = 1 << 25;

HANDLER(branch) {
  t.pc = t[0];
  if (++t.jumps % kJumpsPerTurn) return;
  if (t.jumps >= kJumpLimit) fail(t, "deadlock: a loop has run " + std::to_string(kJumpLimit) + " times");
  // A thread that polls memory must let the writer run.
  suspend(t, "its turn");
  block.warps[t.warp()].napping |= lane_bit(t);
}

inline MBarrier& mbarrier_at(Thread& t, u32 address) {
  auto found = block.mbarriers.find(address);
  if (found == block.mbarriers.end()) fail(t, "an mbarrier is used before its initialisation");
  read_shared(t, address, 8, 8);
  return found->second;
}

inline void update(Thread& t, MBarrier& barrier, int arrivals, int bytes) {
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
  write_shared(t, t.address(0), 8, 8);
  MBarrier& barrier = block.mbarriers[t.address(0)];
  int agent = barrier.agent ? barrier.agent : kWarp + block.mbarriers.size() - 1;
  if (agent >= kPeers) fail(t, "unsupported: more than " + std::to_string(kPeers - kWarp) + " mbarriers");
  barrier = {};
  barrier.agent = agent;
  barrier.expected = barrier.pending = t[2];
}

HANDLER(mbarrier_arrive) { arrive(t, t.address(1), t.now->operand_count > 3 ? t[3] : 1, 0); }
HANDLER(mbarrier_arrive_expect) { arrive(t, t.address(1), 1, t[3]); }
HANDLER(mbarrier_expect) { update(t, mbarrier_at(t, t.address(0)), 0, t[2]); }

HANDLER(mbarrier_wait) {
  MBarrier& barrier = mbarrier_at(t, t.address(1));
  if ((barrier.phase ^ t[3]) & 1) {  // TileLang leaves the parity's upper bits set
    absorb(block.warps[t.warp()].seen, barrier.completed);
    t[0] = 1;
  } else {
    suspend(t, "an mbarrier");
    barrier.waiters.push_back(t.id);
    t.pc--;
  }
}
