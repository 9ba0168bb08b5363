// As much of the CUDA driver as TileLang's runtime calls. Launches and tensor maps go to Python.
#include <cstdint>
#include <cstring>

struct LaunchConfig {
  unsigned geometry[7];  // grid, block, shared bytes
};

static unsigned shared_limit = 48 * 1024;

extern "C" {
int (*on_launch)(const char* name, const unsigned* geometry, void** params);
int (*on_tensor_map)(void* map, int dtype, int rank, void* base, const uint64_t* extents, const uint64_t* strides,
                     const uint32_t* box, const uint32_t* steps, int interleave, int swizzle, int promotion, int fill);

int cudaSetDevice(int) { return 0; }
int cudaGetDevice(int* device) { return *device = 0; }
int cudaPeekAtLastError() { return 0; }
int cudaGetLastError() { return 0; }
int cuModuleLoadData(void** module, const void* image) { return *module = (void*)image, 0; }
int cuModuleUnload(void*) { return 0; }
int cuModuleGetFunction(char** function, void*, const char* name) { return *function = strdup(name), 0; }
int cuFuncSetAttribute(char*, int, int shared_bytes) { return shared_limit = shared_bytes, 0; }

int cuLaunchKernelEx(const LaunchConfig* config, char* name, void** params, void**) {
  if (config->geometry[6] > 48 * 1024 && config->geometry[6] > shared_limit) return 1;
  return on_launch(name, config->geometry, params);
}

int cuLaunchKernel(char* name, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                   unsigned shared_bytes, void*, void** params, void**) {
  const LaunchConfig config{{gx, gy, gz, bx, by, bz, shared_bytes}};
  return cuLaunchKernelEx(&config, name, params, nullptr);
}

int cuTensorMapEncodeTiled(void* map, int dtype, int rank, void* base, const uint64_t* extents,
                           const uint64_t* strides, const uint32_t* box, const uint32_t* steps, int interleave,
                           int swizzle, int promotion, int fill) {
  return on_tensor_map(map, dtype, rank, base, extents, strides, box, steps, interleave, swizzle, promotion, fill);
}
}
