// Loads, stores and atomics.
#pragma once
#include <cstring>
#include <vector>

#include "banks.h"
#include "floats.h"
#include "integers.h"
#include "machine.h"
#include "memory.h"

inline int element_bytes(Thread& t) { return t.now->type.bits * t.now->type.packed / 8; }

HANDLER(load) {
  int count = t.now->count, size = element_bytes(t);
  const u8* data = access(t, t.now->space, t.address(count), count * size, false);
  for (int i = 0; i < count; i++) {
    u64 value = 0;
    std::memcpy(&value, data + i * size, size);
    t[i] = t.now->type.kind == kSigned ? extend(value, t.now->type) : value;
  }
}

// The last operand has a bit for each byte that the program uses. The others may hold anything.
HANDLER(load_in_part) {
  int count = t.now->count, size = element_bytes(t);
  u64 address = t.address(count), used = t[count + 2];
  check_aligned(t, address, count * size, "vector's");
  std::vector<SharedAccess>& accesses = block.warps[t.warp()].accesses;
  const size_t earlier = accesses.size();
  for (int i = 0; i < count; i++) {
    u64 value = 0;
    for (int byte = 0; byte < size; byte++, address++, used >>= 1)
      value |= u64(used & 1 ? *access(t, t.now->space, address, 1, false) : 0xff) << 8 * byte;
    t[i] = t.now->type.kind == kSigned ? extend(value, t.now->type) : value;
  }
  if (accesses.size() == earlier) return;
  // The banks see one wide load.
  const u32 start = accesses[earlier].address / (count * size) * (count * size);
  accesses.resize(earlier);
  note_banks(t, start, count * size);
}

HANDLER(store) {
  int count = t.now->count, size = element_bytes(t);
  u8* data = access(t, t.now->space, t.address(0), count * size, true);
  for (int i = 0; i < count; i++) std::memcpy(data + i * size, &t[2 + i], size);
}

HANDLER(create_policy) { t[0] = 0; }
HANDLER(to_generic) { t[0] = t[1] + window(t.now->space); }
HANDLER(from_generic) { t[0] = t[1] - window(t.now->space); }

// Serves atom, whose operands are (old, address, value), and red, which has no `old`.
template <class Update>
void atomic(Thread& t, Update update) {
  int count = t.now->count, size = element_bytes(t);
  int results = t.now->operand_count - 2 - count;
  u64 address = t.address(results);
  bool shared = t.now->space == kShared || address >> 48 == window(kShared) >> 48;
  // Atomics do not race with each other, so shared ones skip the ordering checks.
  if (shared) {
    check_shared(t, address, count * size, count * size);
    each_history(address, count * size, [&](History& bytes) {
      if (!bytes.written) fail(t, "read of uninitialised shared memory");
    });
  } else if (t.now->flags & kRelease) {
    check_release(t);
  }
  u8* data = shared ? &block.shared[u32(address)] : global_bytes(t, address, count * size, count * size);
  for (int i = 0; i < count; i++) {
    u64 old = 0;
    std::memcpy(&old, data + i * size, size);
    u64 updated = update(old, t[results + 2 + i], t.now->type);
    std::memcpy(data + i * size, &updated, size);
    if (results) t[i] = old;
  }
}

inline u64 add_floats(u64 a, u64 b, Type type) {
  u64 sum = 0;
  for (int shift = 0; shift < 16 * type.packed; shift += 16)
    sum |= encode(decode(a >> shift, type) + decode(b >> shift, type), type) << shift;
  return sum;
}

#define ATOMIC(name, expression) \
  HANDLER(atomic_##name) { atomic(t, []([[maybe_unused]] u64 a, u64 b, [[maybe_unused]] Type type) { return expression; }); }

ATOMIC(add, type.kind >= kFloat ? add_floats(a, b, type) : a + b)
ATOMIC(min, integer(a, type) < integer(b, type) ? a : b)
ATOMIC(max, integer(a, type) > integer(b, type) ? a : b)
ATOMIC(and, a & b)
ATOMIC(or, a | b)
ATOMIC(xor, a ^ b)
ATOMIC(exch, b)
ATOMIC(inc, a >= u32(b) ? 0 : a + 1)
ATOMIC(dec, a == 0 || a > u32(b) ? b : a - 1)
