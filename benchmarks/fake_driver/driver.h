// A stand-in for libcuda.so.1: as much of the CUDA driver as a launch calls, with the rules that cuda.h states.
// It runs nothing itself. What passes its checks goes to the callbacks, if there are any.
#pragma once
#include <cuda.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <vector>

struct CUctx_st {
  CUdevice device;
  int largest_cluster;  // a green context has fewer SMs than its device
};

struct CUstream_st {
  CUcontext context;
};

struct CUlib_st {
  std::map<std::string, CUkernel> kernels;
};

struct CUkern_st {
  struct OnDevice {
    bool is_loaded = false;
    unsigned shared_bytes = 48 * 1024;
    int largest_cluster = 8;
  };
  std::map<CUdevice, OnDevice> devices;
  CUkernel function_of = nullptr;  // set if this handle is a kernel's CUfunction, which only the occupancy query takes
};

namespace fake {

struct Device {
  int major, shared_bytes;
  CUctx_st primary;
};

struct Launch {  // `_Launch` in tests/fake_gpu/execution.py
  CUkernel kernel;
  CUcontext context;
  CUstream stream;
  void** params;
  int device;
  unsigned grid[3], block[3], cluster[3], shared_bytes, programmatic, cooperative;
};

inline std::map<CUdevice, Device> devices;
inline std::recursive_mutex kernels_in_use;
inline thread_local std::vector<CUcontext> contexts;
inline thread_local std::string complaint;  // the rule that this thread broke last
inline CUstream capturing;                  // the stream that a graph is being captured from
inline bool is_capture_invalid;

inline CUcontext current() { return contexts.empty() ? nullptr : contexts.back(); }
inline CUcontext context_of(CUstream stream) { return stream ? stream->context : current(); }

}  // namespace fake

// What the driver's user cannot reach: the machine's make-up, and the callbacks.
extern "C" {
int fake_driver_version = 13000;
CUresult (*fake_on_library)(CUlibrary, const void* cubin);
CUresult (*fake_on_kernel)(CUkernel, CUlibrary, const char* name);
CUresult (*fake_on_launch)(const fake::Launch*);
decltype(&cuTensorMapEncodeTiled) fake_on_tensor_map;

void fake_add_device(CUdevice device, int major, int shared_bytes, int largest_cluster) {
  fake::devices[device] = {major, shared_bytes, {device, largest_cluster}};
}

CUcontext fake_green_context(CUdevice device, int sms) {
  return new CUctx_st{device, std::min(sms, fake::devices.at(device).primary.largest_cluster)};
}

CUresult fake_refuse(CUresult status, const char* rule) {
  fake::complaint = rule;
  return status;
}
}

#define REQUIRE(condition, error, rule) \
  if (!(condition)) return fake_refuse(CUDA_ERROR_##error, rule)
#define REQUIRE_CONTEXT(context) REQUIRE(context, INVALID_CONTEXT, "this thread has no current context")
#define REQUIRE_DEVICE(device) REQUIRE(fake::devices.count(device), INVALID_DEVICE, "there is no such device")

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = fake::complaint.c_str();
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  *version = fake_driver_version;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  REQUIRE_DEVICE(ordinal);
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  REQUIRE_DEVICE(device);
  REQUIRE(attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, NOT_SUPPORTED, "the fake lacks this attribute");
  *value = fake::devices[device].major;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  REQUIRE_DEVICE(device);
  *context = &fake::devices[device].primary;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = fake::current();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  REQUIRE_CONTEXT(fake::current());
  *device = fake::current()->device;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  REQUIRE(context, INVALID_VALUE, "the context is null");
  fake::contexts.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  REQUIRE_CONTEXT(fake::current());
  if (context) *context = fake::current();
  fake::contexts.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  REQUIRE_CONTEXT(fake::context_of(stream));
  *status = stream && stream == fake::capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuLibraryLoadData(CUlibrary* library, const void* cubin, CUjit_option*, void**, unsigned, CUlibraryOption*,
                           void**, unsigned) {
  REQUIRE(memcmp(cubin, "\177ELF", 4) == 0, INVALID_IMAGE, "the image is no cubin");
  *library = new CUlib_st;
  return fake_on_library ? fake_on_library(*library, cubin) : CUDA_SUCCESS;
}

CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char* name) {
  {
    std::lock_guard lock(fake::kernels_in_use);
    CUkernel& known = library->kernels[name];
    if (!known) known = new CUkern_st;
    *kernel = known;
  }
  return fake_on_kernel ? fake_on_kernel(*kernel, library, name) : CUDA_SUCCESS;
}

CUresult cuKernelGetFunction(CUfunction* function, CUkernel kernel) {
  REQUIRE_CONTEXT(fake::current());
  *function = reinterpret_cast<CUfunction>(new CUkern_st{{}, kernel});
  return CUDA_SUCCESS;
}

CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel kernel, CUdevice device) {
  REQUIRE_DEVICE(device);
  std::lock_guard lock(fake::kernels_in_use);
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
    REQUIRE(value <= fake::devices[device].shared_bytes, INVALID_VALUE, "the device has less shared memory");
    kernel->devices[device].shared_bytes = value;
    return CUDA_SUCCESS;
  }
  REQUIRE(attribute == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, NOT_SUPPORTED, "the fake lacks this attribute");
  kernel->devices[device].largest_cluster = value ? 16 : 8;
  return CUDA_SUCCESS;
}

// A library is loaded onto a device when one of its kernels is first needed there.
static CUresult load(CUfunction function, CUcontext context, CUkern_st::OnDevice& loaded) {
  REQUIRE_CONTEXT(context);
  std::lock_guard lock(fake::kernels_in_use);
  CUkern_st::OnDevice& state = reinterpret_cast<CUkernel>(function)->devices[context->device];
  if (!state.is_loaded && fake::capturing && fake_driver_version < 12030) {
    fake::is_capture_invalid = true;
    return fake_refuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "this driver loads no module during a capture");
  }
  state.is_loaded = true;
  loaded = state;
  return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxPotentialClusterSize(int* size, CUfunction function, const CUlaunchConfig* config) {
  if (CUkernel kernel = reinterpret_cast<CUkernel>(function)->function_of) function = reinterpret_cast<CUfunction>(kernel);
  else REQUIRE(fake_driver_version >= 12080, INVALID_HANDLE, "this driver's occupancy query takes no CUkernel");
  CUcontext context = fake::context_of(config->hStream);
  CUkern_st::OnDevice allowed;
  if (CUresult status = load(function, context, allowed)) return status;
  *size = std::min(allowed.largest_cluster, context->largest_cluster);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** params, void** extra) {
  CUcontext context = fake::context_of(config->hStream);
  CUkern_st::OnDevice allowed;
  if (CUresult status = load(function, context, allowed)) return status;
  fake::Launch launch{reinterpret_cast<CUkernel>(function), context, config->hStream, params, context->device,
                      {config->gridDimX, config->gridDimY, config->gridDimZ},
                      {config->blockDimX, config->blockDimY, config->blockDimZ}, {1, 1, 1}, config->sharedMemBytes};
  for (unsigned at = 0; at < config->numAttrs; at++) {
    const auto& [id, padding, value] = config->attrs[at];
    if (id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) memcpy(launch.cluster, &value.clusterDim, sizeof launch.cluster);
    else if (id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE) launch.cooperative = value.cooperative;
    else if (id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
      launch.programmatic = value.programmaticStreamSerializationAllowed;
    else return fake_refuse(CUDA_ERROR_NOT_SUPPORTED, "the fake lacks this launch attribute");
  }

  REQUIRE(!(params && extra), INVALID_VALUE, "the parameters are given twice");
  REQUIRE(launch.shared_bytes <= allowed.shared_bytes, INVALID_VALUE, "the kernel has not opted in to its shared memory");
  const int cluster = launch.cluster[0] * launch.cluster[1] * launch.cluster[2];
  REQUIRE(cluster <= allowed.largest_cluster, INVALID_CLUSTER_SIZE, "the kernel has not opted in to its cluster size");
  REQUIRE(cluster <= context->largest_cluster, INVALID_CLUSTER_SIZE, "the context has no room for a cluster");
  for (int axis = 0; axis < 3; axis++)
    REQUIRE(launch.grid[axis] % launch.cluster[axis] == 0, INVALID_CLUSTER_SIZE, "the grid must be whole clusters");
  return fake_on_launch ? fake_on_launch(&launch) : CUDA_SUCCESS;
}

// A map's first word is its tensor's address. In the second, a driver for Blackwell may set the bit with which
// TMA reads ahead of a small tensor, and this one always does. The rest is the callback's.
static CUresult point_at(CUtensorMap* map, void* tensor) {
  REQUIRE_CONTEXT(fake::current());
  const int major = fake::devices[fake::current()->device].major;
  REQUIRE(major >= 9, NOT_SUPPORTED, "the device has no TMA");
  REQUIRE(uintptr_t(tensor) % 16 == 0, INVALID_VALUE, "the address must be a multiple of 16");
  const uint64_t words[] = {uintptr_t(tensor), major >= 10 ? 1u << 21 : 0};
  memcpy(static_cast<void*>(map), words, sizeof words);
  return CUDA_SUCCESS;
}

// The map's own alignment is not checked here, because cuda-bindings allocates it, at any multiple of 16.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType dtype, cuuint32_t rank, void* tensor,
                                const cuuint64_t* extents, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  if (CUresult status = point_at(map, tensor)) return status;
  if (!fake_on_tensor_map) return CUDA_SUCCESS;
  return fake_on_tensor_map(map, dtype, rank, tensor, extents, strides, box, steps, interleave, swizzle, promotion, fill);
}

CUresult cuTensorMapReplaceAddress(CUtensorMap* map, void* tensor) {
  REQUIRE(uintptr_t(map) % 64 == 0, INVALID_VALUE, "a tensor map must be aligned to 64 bytes");
  return point_at(map, tensor);
}

// How cuda-bindings finds every other function. cuda.h renames some of those above, to end in _v2.
CUresult cuGetProcAddress(const char* name, void** function, int, cuuint64_t,
                          CUdriverProcAddressQueryResult* found) {
  Dl_info self;
  dladdr(reinterpret_cast<void*>(&fake_refuse), &self);
  void* library = dlopen(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  *function = dlsym(library, (name + std::string("_v2")).c_str());
  if (!*function) *function = dlsym(library, name);
  if (found) *found = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}
