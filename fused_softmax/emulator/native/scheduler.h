// Runs one cluster to its end. A thread keeps running until it has to wait, so that the order of
// threads is as uneven as the program allows, which exposes races.
#pragma once
#include <algorithm>
#include <map>
#include <numeric>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "barriers.h"
#include "copies.h"
#include "fragments.h"
#include "machine.h"
#include "tensor_cores.h"

enum Order { kForward, kReverse, kRandom };  // mirrored

class Scheduler {
 public:
  Scheduler(int order, u64 seed)
      : order_(order), random_(seed), warps_(in_order(block.warps.size())), ranks_(in_order(cluster.blocks.size())) {}

  void run() {
    for (bool progressed = true; std::exchange(progressed, false);) {
      if (order_ == kRandom) std::shuffle(ranks_.begin(), ranks_.end(), random_);
      for (int rank : ranks_) {
        switch_to(rank);
        progressed |= run_block();
      }
    }
    for (int rank : ranks_) {
      switch_to(rank);
      if (block.alive) report_deadlock();
      for (Thread& t : block.threads) finish(t);
      for (auto& [address, barrier] : block.mbarriers)
        if (!barrier.copies.empty()) fail(block.threads[0], "the block exits while a copy into its shared memory is in flight");
    }
  }

 private:
  std::vector<int> in_order(int count) const {
    std::vector<int> numbers(count);
    std::iota(numbers.begin(), numbers.end(), 0);
    if (order_ == kReverse) std::reverse(numbers.begin(), numbers.end());
    return numbers;
  }

  // Runs the current block until all its threads wait or exit. Returns whether it made progress.
  bool run_block() {
    bool progressed = false;
    for (; block.alive; progressed = true) {
      if (order_ == kRandom) std::shuffle(warps_.begin(), warps_.end(), random_);
      auto next = std::find_if(warps_.begin(), warps_.end(), [](int warp) { return block.warps[warp].runnable; });
      if (next != warps_.end()) run_warp(*next);
      else if (!land_awaited_copy() && !resume_yielded()) break;
    }
    return progressed;
  }

  void run_warp(int index) {
    const Warp& warp = block.warps[index];
    int start = order_ == kRandom ? random_() % kWarp : 0;
    for (int i = 0; i < kWarp; i++) {
      int lane = order_ == kReverse ? kWarp - 1 - i : (start + i) % kWarp;
      while (warp.runnable >> lane & 1) step(block.threads[index * kWarp + lane]);
    }
  }

  static void step(Thread& t) {
    const Instruction& instruction = block.launch->code[t.pc++];
    if (int(t.registers[instruction.guard] & 1) == instruction.guard_negated) return;
    t.now = &instruction;
    instruction.executed = true;
    if (instruction.fragment_count && instruction.run != handle_wgmma) access_fragments(t);
    instruction.run(t);
  }

  static bool land_awaited_copy() {
    for (auto& [address, barrier] : block.mbarriers)
      if (!barrier.waiters.empty() && !barrier.copies.empty()) {
        barrier.copies.front()();
        barrier.copies.pop_front();
        return true;
      }
    return false;
  }

  bool resume_yielded() {
    bool any = false;
    for (Warp& warp : block.warps) {
      any |= warp.yielded;
      warp.runnable |= std::exchange(warp.yielded, 0);
    }
    return any;
  }

  [[noreturn]] static void report_deadlock() {
    std::map<std::string, int> waiting;
    const Thread* first = nullptr;
    for (const Thread& t : block.threads)
      if (block.warps[t.warp()].alive & lane_bit(t)) {
        waiting[t.waiting_for]++;
        if (!first) first = &t;
      }
    std::string message = "deadlock: " + std::to_string(block.threads.size() - block.alive) + " threads have exited";
    for (auto& [reason, count] : waiting) message += ", " + std::to_string(count) + " wait for " + reason;
    fail(*first, message);
  }

  static void finish(Thread& t) {
    const Warp &warp = block.warps[t.warp()], &first = block.warps[t.warp() / kWarpgroup * kWarpgroup];
    if (warp.products.operations.size() != first.products.operations.size())
      fail(t, "the warps of a warpgroup issue different numbers of wgmma");
    if (!t.lane() && warp.register_counts != first.register_counts) fail(t, "the warps of a warpgroup do not execute the same setmaxnreg");
    if (t.bulk_stores_read < t.bulk_stores.operations.size()) fail(t, "the block exits while a bulk store still reads its shared memory");
    write_bulk_stores(t, t.bulk_stores_read);
  }

  int order_;
  std::mt19937_64 random_;
  std::vector<int> warps_, ranks_;  // by priority
};
