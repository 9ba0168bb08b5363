// The rules for the registers that wgmma holds: its accumulators, and A where that is not in shared memory.
#pragma once
#include <string>

#include "integers.h"
#include "machine.h"

// Checks and records a wgmma's use of its accumulators, which it writes, and of its registers of A.
inline void hand_over_fragments(Thread& t, const Warp& warp) {
  const Instruction& now = *t.now;
  const u32 fence = warp.product_fences, product = warp.products.operations.size(), columns = now.count;
  if (!fence) fail(t, "no wgmma.fence comes before the warp's first wgmma");
  for (int i = 0; i < now.fragment_count; i++) {
    Fragment& fragment = t.fragments[now.fragments[i]];
    const bool accumulator = i < now.fragments_written, chained = accumulator && fragment.columns == columns;
    if (fragment.read_after_fence == fence || (fragment.written_after_fence == fence && !chained))
      fail(t, std::string("no wgmma.fence comes between an access to a register and the wgmma that takes it as ") +
                  (accumulator ? "an accumulator" : "A"));
    if (accumulator) {
      fragment.written_after_fence = fence;
      fragment.written_by_product = product;
      fragment.columns = columns;
    } else if (fragment.written_by_product > warp.products.done) {
      fail(t, "asynchronous data read before its wait: a wgmma accumulator");
    } else {
      fragment.read_by_product = product;
    }
  }
}

inline void check_not_held_as_a(Thread& t, const Warp& warp, const Fragment& fragment) {
  if (fragment.read_by_product > warp.products.done) fail(t, "a register is written while a wgmma that takes it as A is in flight");
}

// Checks any other instruction that names one of those registers, before it runs.
inline void access_fragments(Thread& t) {
  const Instruction& now = *t.now;
  const Warp& warp = block.warps[t.warp()];
  if (now.run == handle_move && now.fragment_count == 2) {  // moves between registers only rename them
    Fragment &to = t.fragments[now.fragments[0]], &from = t.fragments[now.fragments[1]];
    if (t[0] != t[1]) check_not_held_as_a(t, warp, to);
    to = {0, from.written_after_fence, from.written_by_product, to.read_by_product, from.columns};
    return;
  }
  for (int i = 0; i < now.fragment_count; i++) {
    Fragment& fragment = t.fragments[now.fragments[i]];
    const bool written = i < now.fragments_written;
    if (fragment.written_by_product > warp.products.done)
      fail(t, written ? "a wgmma accumulator is written before its wait" : "asynchronous data read before its wait: a wgmma accumulator");
    if (written) {
      check_not_held_as_a(t, warp, fragment);
      fragment = {0, warp.product_fences, 0, 0, 0};
    } else {
      fragment.read_after_fence = warp.product_fences;
    }
  }
}
