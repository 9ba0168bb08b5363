// Streams, host syncs and graph capture. All work runs at once, in the order in which it is issued.
//
// Work is run during a capture too, because PyTorch's CPU kernels check their inputs' values. The capture's end
// undoes it: older memory gets its content back, and memory allocated meanwhile is poisoned.
#pragma once
#include <functional>

#include "memory.h"

namespace fake {

inline thread_local std::map<int, CUstream> current_streams;  // by device; null is the default stream
inline std::vector<std::function<void()>>& captured = *new std::vector<std::function<void()>>;  // of all graphs

inline void forbid_in_capture(const std::string& subject) {
  if (capturing) is_capture_invalid = true;
  TORCH_CHECK(!capturing, subject, " is not permitted while a CUDA graph is being captured");
}

// Notes work that has just run on the device's current stream, if a graph is being captured.
inline void capture(int device, std::function<void()> work) {
  if (!capturing) return;
  if (current_streams[device] != capturing) forbid_in_capture("work on another stream");
  captured.push_back(std::move(work));
}

}  // namespace fake

extern "C" {
int fake_sync_debug_mode;  // as in torch.cuda.set_sync_debug_mode: 1 warns, and 2 raises

CUstream fake_current_stream(int device) { return fake::current_streams[device]; }
CUstream fake_new_stream(CUcontext context) { return new CUstream_st{context}; }
CUstream fake_capturing_stream() { return fake::capturing; }
size_t fake_captured_count() { return fake::captured.size(); }

void fake_begin_capture(CUstream stream) {
  std::lock_guard lock(fake::blocks_in_use);
  for (auto& [start, block] : fake::blocks)
    if (block.device != fake::kPinned) block.before.assign(start, start + block.bytes);
  fake::capturing = stream;
  fake::is_capture_invalid = false;
}

// Returns whether the capture is valid.
int fake_end_capture() {
  std::lock_guard lock(fake::blocks_in_use);
  for (auto& [start, block] : fake::blocks) {
    if (!block.before.empty()) memcpy(start, block.before.data(), block.bytes);
    else if (block.is_graphs) fake::poison(start, block.bytes);
    block.before = std::vector<char>();
  }
  fake::capturing = nullptr;
  return !fake::is_capture_invalid;
}

// Runs a range of the captured operations again. If one fails, `cuGetErrorString` says why.
CUresult fake_replay(size_t first, size_t end) {
  try {
    for (size_t at = first; at < end; at++) fake::captured[at]();
    return CUDA_SUCCESS;
  } catch (const std::exception& error) {
    return fake_refuse(CUDA_ERROR_LAUNCH_FAILED, error.what());
  }
}
}

namespace fake {

// The host waits for the device.
inline void sync(const std::string& cause) {
  forbid_in_capture("a host sync (" + cause + ")");
  TORCH_CHECK(fake_sync_debug_mode != 2, "called a synchronizing CUDA operation: ", cause);
  if (fake_sync_debug_mode == 1) TORCH_WARN("called a synchronizing CUDA operation: ", cause);
}

}  // namespace fake
