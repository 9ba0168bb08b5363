// As much of the CUDA driver as TileLang's runtime calls. Launches and tensor maps go to callbacks, if any.
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

struct Attribute {
  int id;
  alignas(8) unsigned value[16];
};

struct LaunchConfig {
  unsigned geometry[7];  // grid, block, shared bytes
  void* stream;
  Attribute* attributes;
  unsigned attribute_count;
};

constexpr int kMostSharedBytes = 8, kClusterShape = 4, kProgrammaticSerialisation = 6;  // as in cuda.h

struct Function {
  char* name;
  unsigned shared_limit;
};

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

int cuFuncSetAttribute(Function* function, int attribute, int value) {
  if (attribute == kMostSharedBytes) function->shared_limit = value;
  return 0;
}

int cuModuleGetFunction(Function** function, void*, const char* name) {
  return *function = new Function{strdup(name), 48 * 1024}, 0;
}

int cuLaunchKernelEx(const LaunchConfig* config, Function* function, void** params, void**) {
  if (config->geometry[6] > function->shared_limit) return 1;
  unsigned geometry[9] = {0, 0, 0, 0, 0, 0, 0, 1, 0};  // then the blocks of a cluster, and the serialisation
  memcpy(geometry, config->geometry, sizeof config->geometry);
  for (unsigned i = 0; i < config->attribute_count; i++) {
    const Attribute& attribute = config->attributes[i];
    if (attribute.id != kClusterShape && attribute.id != kProgrammaticSerialisation) {
      fprintf(stderr, "the emulator does not model launch attribute %d\n", attribute.id);
      exit(1);
    }
    geometry[attribute.id == kClusterShape ? 7 : 8] = attribute.value[0];
  }
  return on_launch ? on_launch(function->name, geometry, params) : 0;
}

int cuLaunchKernel(Function* function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                   unsigned shared_bytes, void*, void** params, void**) {
  const LaunchConfig config{{gx, gy, gz, bx, by, bz, shared_bytes}};
  return cuLaunchKernelEx(&config, function, params, nullptr);
}

int cuTensorMapEncodeTiled(void* map, int dtype, int rank, void* base, const uint64_t* extents,
                           const uint64_t* strides, const uint32_t* box, const uint32_t* steps, int interleave,
                           int swizzle, int promotion, int fill) {
  if (!on_tensor_map) return 0;
  return on_tensor_map(map, dtype, rank, base, extents, strides, box, steps, interleave, swizzle, promotion, fill);
}
}
