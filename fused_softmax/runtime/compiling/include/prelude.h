// What TileLang's generated source names, for the library's own kernels.
// TileLang's headers, which users' kernels get, include CUTLASS, and take NVRTC longer than any of our kernels.
#define TL_DEVICE __forceinline__ __device__
#define CUDART_INF_F __int_as_float(0x7f800000)
#define CUDART_NAN_F __int_as_float(0x7fffffff)
#define CUDART_INF __longlong_as_double(0x7ff0000000000000ULL)
#define CUDART_NAN __longlong_as_double(0xfff8000000000000ULL)

using int8_t = signed char;
using uint8_t = unsigned char;
using uchar = unsigned char;
using int16_t = short;
using ushort = unsigned short;
using uint = unsigned;
using int64_t = long long;
using uint64_t = unsigned long long;

struct alignas(64) CUtensorMap {
  uint64_t opaque[16];
};

// The 16-bit floats are only stored and converted: all arithmetic is in float.
struct half_t {
  static constexpr ushort kInfinity = 0x7c00;
  ushort bits;
  half_t() = default;
  TL_DEVICE explicit half_t(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  TL_DEVICE operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
  TL_DEVICE half_t operator-() const { return of_bits(bits ^ 0x8000); }
  static TL_DEVICE half_t of_bits(ushort bits) { return reinterpret_cast<half_t&>(bits); }
};

struct bfloat16_t {
  static constexpr ushort kInfinity = 0x7f80;
  ushort bits;
  bfloat16_t() = default;
  TL_DEVICE explicit bfloat16_t(float x) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  TL_DEVICE operator float() const { return __uint_as_float(uint(bits) << 16); }
  TL_DEVICE bfloat16_t operator-() const { return of_bits(bits ^ 0x8000); }
  static TL_DEVICE bfloat16_t of_bits(ushort bits) { return reinterpret_cast<bfloat16_t&>(bits); }
};

namespace std {
template <class Half>
struct numeric_limits {
  static TL_DEVICE Half infinity() { return Half::of_bits(Half::kInfinity); }
  static TL_DEVICE Half quiet_NaN() { return Half::of_bits(0x7fff); }
};
}  // namespace std

template <class Half>
TL_DEVICE uint __pack_half2(Half low, Half high) {
  return uint(high.bits) << 16 | low.bits;
}
#define __pack_nv_bfloat162 __pack_half2

TL_DEVICE uint smem_ptr_to_uint(const void* shared) { return uint(__cvta_generic_to_shared(shared)); }

TL_DEVICE void cudaGridDependencySynchronize() { asm volatile("griddepcontrol.wait;" : : : "memory"); }

TL_DEVICE void AtomicAdd(float* total, float value) { atomicAdd(total, value); }

TL_DEVICE void AtomicAdd(double* total, double value) { atomicAdd(total, value); }

TL_DEVICE void AtomicAddx2(float* totals, const float* values) {
#if __CUDA_ARCH__ >= 900
  atomicAdd(reinterpret_cast<float2*>(totals), make_float2(values[0], values[1]));
#else
  atomicAdd(totals, values[0]), atomicAdd(totals + 1, values[1]);
#endif
}

namespace tl {

enum class DataType { kFloat16, kBFloat16, kFloat32 };

#define MMA(type)                                                                                    \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                          \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

template <DataType A, DataType B, DataType Sum, int M, int N, int K, bool kTransposeA, bool kTransposeB>
TL_DEVICE void mma_sync(float* sums, const uint* a, const uint* b) {
  static_assert(A == B && A != Sum && M == 16 && N == 8 && K == 16 && !kTransposeA && kTransposeB);
  if constexpr (A == DataType::kFloat16) MMA("f16");
  else MMA("bf16");
}

#define LDMATRIX_X4(name, modifier)                                                   \
  TL_DEVICE void name(const void* shared, void* local) {                              \
    uint* into = static_cast<uint*>(local);                                           \
    asm volatile("ldmatrix.sync.aligned.x4" modifier ".m8n8.shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(into[0]), "=r"(into[1]), "=r"(into[2]), "=r"(into[3])         \
                 : "r"(smem_ptr_to_uint(shared)));                                    \
  }
LDMATRIX_X4(ptx_ldmatrix_x4, "")
LDMATRIX_X4(ptx_ldmatrix_x4_trans, ".trans")

#define LDMATRIX_X2(name, modifier)                                           \
  TL_DEVICE void name(const void* shared, void* local) {                      \
    uint* into = static_cast<uint*>(local);                                   \
    asm volatile("ldmatrix.sync.aligned.x2" modifier ".m8n8.shared.b16 {%0, %1}, [%2];" \
                 : "=r"(into[0]), "=r"(into[1])                               \
                 : "r"(smem_ptr_to_uint(shared)));                            \
  }
LDMATRIX_X2(ptx_ldmatrix_x2, "")
LDMATRIX_X2(ptx_ldmatrix_x2_trans, ".trans")

// Where the source does not exist, it writes zeros.
template <int kBytes>
TL_DEVICE void cp_async_gs_conditional(const void* shared, const void* global, bool exists) {
  static_assert(kBytes == 16);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(smem_ptr_to_uint(shared)), "l"(global), "r"(exists ? 16 : 0));
}

TL_DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;"); }

template <int kPending>
TL_DEVICE void cp_async_wait() {
  if constexpr (kPending == 0) asm volatile("cp.async.wait_all;");
  else asm volatile("cp.async.wait_group %0;" : : "n"(kPending));
}

TL_DEVICE void prefetch_tma_descriptor(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" : : "l"(&map) : "memory");
}

// One thread of the block.
template <int kThreads>
TL_DEVICE bool tl_shuffle_elect() {
  static_assert(kThreads == 0);
  return threadIdx.x == 0;
}

TL_DEVICE void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed.aligned;"); }
TL_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;"); }

TL_DEVICE int block_rank_in_cluster() {
  int rank;
  asm volatile("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

}  // namespace tl
