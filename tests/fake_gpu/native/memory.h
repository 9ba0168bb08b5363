// Device memory, which is host memory that only the fake GPU touches, and pinned memory.
#pragma once
#include <c10/core/Allocator.h>

#include "driver.h"

namespace fake {

constexpr size_t kAlignment = 512;            // as in PyTorch's caching allocator
constexpr size_t kMostPoisonedBytes = 1 << 26;  // a larger block stays untouched, so that it takes no memory
constexpr int kPinned = -1;                   // in place of a device

struct Block {
  size_t bytes;
  int device;
  bool is_graphs;            // allocated during a capture, so never freed: the graph's nodes have its address
  std::vector<char> before;  // its content when the current capture began
};

inline std::mutex& blocks_in_use = *new std::mutex;  // never destroyed, for tensors that are freed at exit
inline std::map<char*, Block>& blocks = *new std::map<char*, Block>;

inline int current_device() { return current() ? current()->device : 0; }

// All bits set is a NaN in every float format, and -1 as an index.
inline void poison(char* start, size_t bytes) {
  if (bytes <= kMostPoisonedBytes) memset(start, 0xff, bytes);
}

inline void release(void* start) {
  std::lock_guard lock(blocks_in_use);
  auto block = blocks.find(static_cast<char*>(start));
  if (block == blocks.end() || block->second.is_graphs) return;
  blocks.erase(block);
  free(start);
}

struct Allocator : c10::Allocator {
  bool is_pinned;
  explicit Allocator(bool is_pinned) : is_pinned(is_pinned) {}

  c10::DataPtr allocate(size_t bytes) override {
    const c10::Device device = is_pinned ? c10::Device(c10::kCPU) : c10::Device(c10::kCUDA, current_device());
    if (!bytes) return {nullptr, device};
    char* start = static_cast<char*>(aligned_alloc(kAlignment, (bytes + kAlignment - 1) / kAlignment * kAlignment));
    TORCH_CHECK(start, "the fake GPU is out of memory");
    poison(start, bytes);
    std::lock_guard lock(blocks_in_use);
    blocks[start] = {bytes, is_pinned ? kPinned : device.index(), capturing && !is_pinned};
    return {start, start, release, device};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
};

inline Allocator device_memory(false), pinned_memory(true);

}  // namespace fake

// The start of the block of `device` that holds the address, or null. `bytes` gets its size.
extern "C" char* fake_block_at(const void* address, int device, size_t* bytes) {
  std::lock_guard lock(fake::blocks_in_use);
  auto after = fake::blocks.upper_bound(static_cast<char*>(const_cast<void*>(address)));
  if (after == fake::blocks.begin()) return nullptr;
  const auto& [start, block] = *std::prev(after);
  if (bytes) *bytes = block.bytes;
  return address < start + block.bytes && block.device == device ? start : nullptr;
}
