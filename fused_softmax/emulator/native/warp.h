// Instructions that the lanes of a warp execute together.
#pragma once
#include <algorithm>
#include <functional>
#include <string>

#include "banks.h"
#include "barriers.h"
#include "machine.h"
#include "memory.h"

constexpr u32 kAllLanes = ~0u;

#define FOR_LANES(lane, members) \
  for (int lane = 0; lane < kWarp; lane++) if ((members) >> lane & 1)

// Suspends the thread until all of `members` have arrived. The last to arrive gets the warp's threads and
// executes for all; the others get null. Lanes that wait in different places end as a deadlock.
inline Thread* gather(Thread& t, u32 members) {
  if (!(members & lane_bit(t))) fail(t, "a thread is missing from its own member mask");
  Warp& warp = block.warps[t.warp()];
  t.members = members;
  warp.arrived |= lane_bit(t);
  suspend(t, "the other lanes of a warp collective");
  if ((warp.arrived & members) != members) return nullptr;
  Thread* lanes = &t - t.lane();
  FOR_LANES(lane, members)
    if (lanes[lane].members != members || lanes[lane].now->run != t.now->run) return nullptr;
  warp.arrived &= ~members;
  warp.runnable |= members;
  if (members == warp.alive) count_bank_conflicts(warp);
  return lanes;
}

// A member mask may name lanes beyond the end of the block.
inline u32 existing(Thread& t, u32 members) { return low_bits(members, block.threads.size() - t.warp() * kWarp); }

HANDLER(sync_warp) { gather(t, existing(t, t[0])); }

// Operands: result, in range?, value, lane or offset, clamp and segment mask, members.
template <class Source>
void shuffle(Thread& t, bool upward, Source source_of) {
  u32 members = existing(t, t[5]), values[kWarp];
  Thread* lanes = gather(t, members);
  if (!lanes) return;
  FOR_LANES(lane, members) values[lane] = lanes[lane][2];
  FOR_LANES(lane, members) {
    Thread& each = lanes[lane];
    int segment = each[4] >> 8 & 31, bound = (lane & segment) | (each[4] & 31 & ~segment);
    int source = source_of(lane, int(each[3] & 31), segment);
    bool in_range = upward ? source >= bound : source <= bound;
    if (!in_range) source = lane;
    if (!(members >> source & 1)) fail(each, "a shuffle reads lane " + std::to_string(source) + ", which takes no part");
    each[0] = values[source];
    each[1] = in_range;
  }
}

HANDLER(shuffle_up) { shuffle(t, true, [](int lane, int by, int) { return lane - by; }); }
HANDLER(shuffle_down) { shuffle(t, false, [](int lane, int by, int) { return lane + by; }); }
HANDLER(shuffle_bfly) { shuffle(t, false, [](int lane, int by, int) { return lane ^ by; }); }
HANDLER(shuffle_idx) {
  shuffle(t, false, [](int lane, int index, int segment) { return (lane & segment) | (index & ~segment); });
}

template <class Verdict>
void vote(Thread& t, Verdict verdict) {
  u32 members = existing(t, t[2]), ayes = 0;
  Thread* lanes = gather(t, members);
  if (!lanes) return;
  FOR_LANES(lane, members) ayes |= u32(lanes[lane][1] & 1) << lane;
  FOR_LANES(lane, members) lanes[lane][0] = verdict(ayes, members);
}

HANDLER(vote_ballot) { vote(t, [](u32 ayes, u32) { return ayes; }); }
HANDLER(vote_any) { vote(t, [](u32 ayes, u32) { return ayes != 0; }); }
HANDLER(vote_all) { vote(t, [](u32 ayes, u32 members) { return ayes == members; }); }
HANDLER(vote_uni) { vote(t, [](u32 ayes, u32 members) { return !ayes || ayes == members; }); }

// redux. Operands: result, value, members.
template <class Combine>
void reduce(Thread& t, Combine combine) {
  u32 members = existing(t, t[2]);
  Thread* lanes = gather(t, members);
  if (!lanes) return;
  i64 total = extend(t[1], t.now->type);
  FOR_LANES(lane, members & ~lane_bit(t)) total = combine(total, extend(lanes[lane][1], t.now->type));
  FOR_LANES(lane, members) lanes[lane][0] = u32(total);
}

HANDLER(reduce_add) { reduce(t, std::plus()); }
HANDLER(reduce_min) { reduce(t, [](i64 a, i64 b) { return std::min(a, b); }); }
HANDLER(reduce_max) { reduce(t, [](i64 a, i64 b) { return std::max(a, b); }); }
HANDLER(reduce_and) { reduce(t, std::bit_and()); }
HANDLER(reduce_or) { reduce(t, std::bit_or()); }
HANDLER(reduce_xor) { reduce(t, std::bit_xor()); }

HANDLER(elect) {
  u32 members = existing(t, t[2]);
  Thread* lanes = gather(t, members);
  if (!lanes) return;
  int leader = __builtin_ctz(members);
  FOR_LANES(lane, members) {
    lanes[lane][0] = leader;
    lanes[lane][1] = lane == leader;
  }
}

// ldmatrix and stmatrix: lanes 8m to 8m + 7 give the rows of matrix m, and each lane holds two elements.
inline void move_matrices(Thread& t, bool store) {
  Thread* lanes = gather(t, kAllLanes);
  if (!lanes) return;
  int count = t.now->count, address = store ? 0 : count, first = store ? 2 : 0;
  u16* rows[kWarp];
  for (int lane = 0; lane < 8 * count; lane++) {
    rows[lane] = (u16*)(store ? write_shared : read_shared)(lanes[lane], lanes[lane].address(address), 16, 16);
    note_banks(lanes[lane], lanes[lane].address(address), 16);
  }
  for (int matrix = 0; matrix < count; matrix++)
    FOR_LANES(lane, kAllLanes) {
      auto element = [&](int half) -> u16& {
        int row = lane / 4, column = lane % 4 * 2 + half;
        return t.now->flags & kTransposed ? rows[8 * matrix + column][row] : rows[8 * matrix + row][column];
      };
      u64& pair = lanes[lane][first + matrix];
      if (store) {
        element(0) = pair;
        element(1) = pair >> 16;
      } else {
        pair = element(0) | u32(element(1)) << 16;
      }
    }
}

HANDLER(ldmatrix) { move_matrices(t, false); }
HANDLER(stmatrix) { move_matrices(t, true); }
