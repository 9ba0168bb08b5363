// What the host code of a CuTe DSL kernel needs of CUDA. Its launch goes to Python, and the rest succeeds.
#pragma once

extern "C" {
int (*on_launch)(const void* config, void** params);

int _cudaLaunchKernelEx(const void* config, void*, void** params) { return on_launch(config, params); }
int _cudaGetDevice(int* device) { return *device = 0; }
int _cudaSetDevice() { return 0; }
int cuda_dialect_init_library_once() { return 0; }
void cuda_dialect_unload_library_once() {}
}

// Only the loading of the cubin, which is skipped, and a failed launch refer to these.
#define UNUSED(name) extern "C" void name() { __builtin_trap(); }
UNUSED(_cudaLibraryLoadData)
UNUSED(_cudaLibraryGetKernel)
UNUSED(_cudaDeviceGetAttribute)
UNUSED(_cudaFuncSetAttribute)
UNUSED(_cudaKernelSetAttributeForDevice)
UNUSED(_cuKernelGetAttribute)
UNUSED(CuteDSLRT_TVMFFISetRaisedCudaError)
