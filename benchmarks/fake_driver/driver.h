// As much of the CUDA driver as a launch calls. It is built against cuda.h, so it checks our copies of that
// header's names, numbers and layouts. Launches and tensor maps go to callbacks, if there are any.
#include <cuda.h>

#include <cstring>
#include <vector>

struct CUctx_st {
  int device;
};

struct CUmod_st {
  CUcontext context;
};

struct CUfunc_st {
  char* name;
  CUcontext context;
  unsigned most_shared_bytes = 48 * 1024, largest_cluster = 8;
};

static thread_local std::vector<CUcontext> contexts;
static CUcontext current() { return contexts.empty() ? nullptr : contexts.back(); }

extern "C" {
// `geometry` is the grid, the block, the shared bytes, the blocks of a cluster, and whether it is programmatic.
int (*on_launch)(const char* name, const unsigned* geometry, void** params, int device, void* stream);
decltype(&cuTensorMapEncodeTiled) on_tensor_map;
}

CUresult cuGetErrorString(CUresult, const char** text) { return *text = "the fake driver refuses", CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = current(), CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) { return contexts.push_back(context), CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext* context) { return *context = current(), contexts.pop_back(), CUDA_SUCCESS; }

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return *context = new CUctx_st{device}, CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (memcmp(image, "\177ELF", 4)) return CUDA_ERROR_INVALID_IMAGE;
  return *module = new CUmod_st{current()}, current() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return *function = new CUfunc_st{strdup(name), module->context}, CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) function->most_shared_bytes = value;
  else if (attribute == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED) function->largest_cluster = 8 << value;
  else return CUDA_ERROR_INVALID_VALUE;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** params, void** extra) {
  unsigned geometry[] = {c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY, c->blockDimZ,
                         c->sharedMemBytes, 1, 0};
  for (const CUlaunchAttribute* each = c->attrs; each != c->attrs + c->numAttrs; each++) {
    const auto& cluster = each->value.clusterDim;
    if (each->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION && cluster.y == 1 && cluster.z == 1) geometry[7] = cluster.x;
    else if (each->id != CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) return CUDA_ERROR_NOT_SUPPORTED;
    else geometry[8] = each->value.programmaticStreamSerializationAllowed;
  }
  if (function->context != current()) return CUDA_ERROR_INVALID_HANDLE;
  if (geometry[7] > function->largest_cluster) return CUDA_ERROR_INVALID_CLUSTER_SIZE;
  if (c->sharedMemBytes > function->most_shared_bytes || extra) return CUDA_ERROR_INVALID_VALUE;
  return CUresult(on_launch ? on_launch(function->name, geometry, params, current()->device, c->hStream) : 0);
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType dtype, cuuint32_t rank, void* base,
                                const cuuint64_t* extents, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  if (!current()) return CUDA_ERROR_INVALID_CONTEXT;
  if (uintptr_t(map) % alignof(CUtensorMap)) return CUDA_ERROR_INVALID_VALUE;
  if (!on_tensor_map) return CUDA_SUCCESS;
  return on_tensor_map(map, dtype, rank, base, extents, strides, box, steps, interleave, swizzle, promotion, fill);
}
