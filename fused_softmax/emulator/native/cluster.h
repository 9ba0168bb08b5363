// Thread block clusters: the cluster barrier, a block's exit, and the instructions that name a peer.
#pragma once
#include <cstring>
#include <string>
#include <utility>

#include "banks.h"
#include "barriers.h"
#include "machine.h"
#include "memory.h"

inline void pass_cluster_barrier() {
  if (--cluster.missing) return;
  const int running = cluster.running;
  for (auto& finish : std::exchange(cluster.released, {})) finish();
  for (size_t rank = 0; rank < cluster.blocks.size(); rank++) {
    switch_to(rank);
    cluster.arriving[rank][kPeers] = block.time++;
    cluster.missing += block.alive;
    resume_all(block.cluster_waiters);
  }
  cluster.completed.push_back(cluster.arriving);
  switch_to(running);
}

HANDLER(cluster_arrive_relaxed) {
  if (t.cluster_arrivals++ > t.cluster_waits) fail(t, "a thread arrives at the cluster's barrier twice, with no wait between");
  pass_cluster_barrier();
}

HANDLER(cluster_arrive) {
  publish(t, cluster.arriving[t.rank]);
  for (auto& finish : std::exchange(t.peer_accesses, {})) cluster.released.push_back(finish);
  handle_cluster_arrive_relaxed(t);
}

HANDLER(cluster_wait) {
  if (t.cluster_waits < cluster.completed.size())
    return absorb(block.warps[t.warp()].seen, cluster.completed[t.cluster_waits++][t.rank]);
  suspend(t, "the cluster's barrier");
  block.cluster_waiters.push_back(t.id);
  t.pc--;
}

HANDLER(exit) {
  suspend(t, "");
  block.warps[t.warp()].alive &= ~lane_bit(t);
  if (!--block.alive && block.peer_accesses) fail(t, "a block exits while a peer uses its shared memory");
  arrive_if_gathered(t.warp());
  if (!block.warps[t.warp()].alive) {
    count_bank_conflicts(block.warps[t.warp()]);
    for (Barrier& barrier : block.barriers) release_if_complete(barrier);
  }
  if (t.cluster_arrivals == cluster.completed.size()) pass_cluster_barrier();
}

// Operands: destination, value, mbarrier. The value lands at once, but only a wait on the mbarrier may see it.
HANDLER(store_async) {
  const u32 destination = t.address(0), mbarrier = t.address(3), size = t.now->type.bits / 8;
  const u32 address = low_bits(destination, kRankShift), mapped = destination >> kRankShift;
  const u64 value = t[2];
  if (mbarrier >> kRankShift != mapped) fail(t, "st.async's destination and mbarrier are in different blocks");
  if (!t.cluster_waits) fail(t, "a peer's shared memory is used before a cluster barrier shows that it has started");
  switch_to(mapped ? mapped - 1 : t.rank);
  if (!block.alive) fail(t, "a block exits while a peer uses its shared memory");
  auto found = block.mbarriers.find(low_bits(mbarrier, kRankShift));
  if (found == block.mbarriers.end() || !found->second.expected) fail(t, "an mbarrier is used before its initialisation");
  MBarrier& barrier = found->second;
  begin_async_write(t, address, size, size);
  std::memcpy(&block.shared[address], &value, size);
  mark_written(address, size, barrier.agent);
  barrier.arriving[barrier.agent] = block.time++;
  update(t, barrier, 0, -int(size));
  switch_to(t.rank);
}

HANDLER(map_to_peer) {
  if (u32(t[2]) >= cluster.blocks.size()) fail(t, "out-of-bounds access: the cluster has no block " + std::to_string(u32(t[2])));
  t[0] = (t[1] & ~(u64(0xff) << kRankShift)) | u64(u32(t[2]) + 1) << kRankShift;
}
