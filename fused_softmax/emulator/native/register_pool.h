// setmaxnreg: warpgroups give registers to the block's pool, and take them from it.
#pragma once
#include <string>

#include "barriers.h"
#include "machine.h"
#include "memory.h"
#include "warp.h"

inline void set_register_count(Thread& t, bool raises) {
  Thread* lanes = gather(t, kAllLanes);
  if (!lanes) return;
  Warp& warp = block.warps[t.warp()];
  const size_t earlier = warp.register_counts.size(), first = t.warp() / kWarpgroup * kWarpgroup;
  const int wanted = t[0], held = earlier ? warp.register_counts.back() : block.launch->launch_registers;
  if (wanted % 8 || wanted < 24 || wanted > 256) fail(t, "setmaxnreg takes a multiple of 8 from 24 to 256");
  if (!held) fail(t, "ptxas ignores setmaxnreg in a kernel with neither .minnctapersm nor .maxnreg");
  if (raises ? wanted < held : wanted > held)
    fail(t, std::string("setmaxnreg.") + (raises ? "inc lowers" : "dec raises") + " the count, from " + std::to_string(held) +
                " to " + std::to_string(wanted));
  if (first + kWarpgroup > block.warps.size()) fail(t, "setmaxnreg needs a whole warpgroup");
  for (size_t index = first; earlier && index < first + kWarpgroup; index++) {
    const Warp& other = block.warps[index];
    if (other.register_counts.size() < earlier || (other.register_counts.size() == earlier && !happened_before(t, index, other.register_time)))
      fail(t, "a warpgroup executes setmaxnreg twice, with no barrier between");
  }
  if (wanted - held > block.spare_registers) {
    FOR_LANES(lane, kAllLanes) {
      suspend(lanes[lane], "registers that setmaxnreg.inc asks for and the block does not have");
      block.register_waiters.push_back(lanes[lane].id);
      lanes[lane].pc--;
    }
    return;
  }
  block.spare_registers -= wanted - held;
  warp.register_counts.push_back(wanted);
  warp.register_time = block.time;
  if (!raises) resume_all(block.register_waiters);
}

HANDLER(registers_inc) { set_register_count(t, true); }
HANDLER(registers_dec) { set_register_count(t, false); }
