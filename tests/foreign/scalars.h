// Evaluates EXPRESSIONS of the OPERANDs a, b and c. NVRTC makes a kernel of it, and g++ a function.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cuda/std/bit>
#ifndef __CUDACC_RTC__
#include <math.h>
#include <pmmintrin.h>
#endif

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

template <class To, class From>
To bits_as(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

static void evaluate(const OPERAND* operands, OPERAND* results, int index) {
  using cuda::std::byteswap, cuda::std::countl_zero, cuda::std::rotl;
  // Each use loads again, so that the compiler cannot share work between expressions.
  const volatile OPERAND* own = operands + 3 * index;
  OPERAND* result = results + COUNT * index;
#define EVALUATE(...) { const OPERAND a = own[0], b = own[1], c = own[2]; *result++ = (__VA_ARGS__); }
  EXPRESSIONS
}

#ifdef __CUDACC_RTC__
extern "C" __global__ void apply(const OPERAND* operands, OPERAND* results) {
  evaluate(operands, results, blockIdx.x * blockDim.x + threadIdx.x);
}
#else
extern "C" void apply(const OPERAND* operands, OPERAND* results, int count, bool flushes) {
  const unsigned usual = _mm_getcsr();
  if (flushes) _mm_setcsr(usual | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
  for (int index = 0; index < count; index++) evaluate(operands, results, index);
  _mm_setcsr(usual);
}
#endif
