// Counts bank conflicts: the wavefronts of a shared-memory access beyond the fewest that its width allows.
#pragma once
#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <tuple>
#include <utility>

#include "machine.h"

constexpr u32 kBanks = 32, kBankBytes = 4;

inline void note_banks(Thread& t, u32 address, u32 size) {
  if (block.launch->bank_conflicts) block.warps[t.warp()].accesses.push_back({t.now, u32(t.lane()), address, size});
}

// Lanes run one after another, so each lane's nth execution of an instruction since the warp last converged
// counts as one request. It is served 128 bytes' worth of lanes at a time; a bank gives one word per wavefront.
inline void count_bank_conflicts(Warp& warp) {
  if (warp.accesses.empty()) return;
  std::map<const Instruction*, std::array<u32, kWarp>> executions;
  std::map<std::tuple<const Instruction*, u32, u32>, std::set<u32>> words;
  for (auto [instruction, lane, address, size] : std::exchange(warp.accesses, {})) {
    const u32 width = std::max(size / kBankBytes, 1u);
    std::set<u32>& together = words[{instruction, executions[instruction][lane]++, lane * width / kBanks}];
    for (u32 i = 0; i < width; i++) together.insert(address / kBankBytes + i);
  }
  for (auto& [request, together] : words) {
    int wavefronts[kBanks] = {};
    for (u32 word : together) wavefronts[word % kBanks]++;
    i64& total = block.launch->bank_conflicts[std::get<0>(request)->line];
    total = std::max<i64>(total, 0) + *std::max_element(wavefronts, wavefronts + kBanks) - 1;
  }
}
