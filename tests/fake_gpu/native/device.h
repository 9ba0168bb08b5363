// Tells PyTorch's CPU build that there are CUDA devices, and switches between them as the CUDA runtime does.
#pragma once
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>

#include "streams.h"

namespace fake {

using c10::DeviceIndex, c10::Stream;

// A stream's id is its handle.
struct Guard : c10::impl::DeviceGuardImplInterface {
  using Time = std::chrono::steady_clock::time_point;  // all that an event holds

  static int index_of(c10::Device device) { return device.has_index() ? device.index() : current_device(); }
  static Stream wrap(int device, CUstream stream) {
    return Stream(Stream::UNSAFE, c10::Device(c10::kCUDA, device), reinterpret_cast<c10::StreamId>(stream));
  }

  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return devices.size(); }
  c10::Device getDevice() const override { return {c10::kCUDA, DeviceIndex(current_device())}; }

  // A thread that stays on device 0 never gets a context, and one that changes device loses a green one.
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (index_of(device) == current_device()) return;
    if (current()) contexts.pop_back();
    contexts.push_back(&devices[device.index()].primary);
  }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(devices.count(index_of(device)), "invalid device ordinal");
    uncheckedSetDevice(device);
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  Stream getStream(c10::Device device) const override { return wrap(index_of(device), current_streams[index_of(device)]); }
  Stream getDefaultStream(c10::Device device) const override { return wrap(index_of(device), nullptr); }
  Stream getNewStream(c10::Device device, int) const override {
    return wrap(index_of(device), fake_new_stream(&devices.at(index_of(device)).primary));
  }
  Stream exchangeStream(Stream stream) const override {
    const Stream previous = getStream(stream.device());
    current_streams[stream.device_index()] = reinterpret_cast<CUstream>(stream.id());
    return previous;
  }
  bool isStreamCapturing(const Stream& stream) const override {
    return capturing && reinterpret_cast<CUstream>(stream.id()) == capturing;
  }

  void record(void** event, const Stream&, DeviceIndex, c10::EventFlag) const override {
    if (!*event) *event = new Time;
    *static_cast<Time*>(*event) = std::chrono::steady_clock::now();
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Time*>(event); }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    return std::chrono::duration<double, std::milli>(*static_cast<Time*>(end) - *static_cast<Time*>(start)).count();
  }
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeEvent(void*) const override { sync("an event's synchronize"); }
  void synchronizeStream(const Stream&) const override { sync("a stream's synchronize"); }
  void synchronizeDevice(DeviceIndex) const override { sync("a device's synchronize"); }
};

}  // namespace fake

namespace at {

struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return fake::devices.size(); }
  DeviceIndex deviceCount() const override { return fake::devices.size(); }
  DeviceIndex current_device() const override { return fake::current_device(); }
  DeviceIndex getCurrentDevice() const override { return fake::current_device(); }
  Allocator* getPinnedMemoryAllocator() const override { return &fake::pinned_memory; }
  bool isPinnedPtr(const void* address) const override { return fake_block_at(address, fake::kPinned, nullptr); }
};

REGISTER_CUDA_HOOKS(CUDAHooks);
C10_REGISTER_GUARD_IMPL(CUDA, fake::Guard);
REGISTER_ALLOCATOR(kCUDA, &fake::device_memory)

}  // namespace at
