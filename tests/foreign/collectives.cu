// Kernels whose instructions come from NVIDIA's libraries: CUB, cooperative groups, libcu++ and CUTLASS.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cutlass/arch/memory_sm80.h>

#include <cub/block/block_scan.cuh>
#include <cuda/barrier>
#include <cuda/ptx>

namespace cg = cooperative_groups;
constexpr int kThreads = 64;

// Reverses a block's vectors through shared memory, and adds 1 to each element before and after.
template <class Element, int kCount>
void reverse(void* values) {
  struct alignas(sizeof(Element) * kCount) Vector {
    Element elements[kCount];
  };
  __shared__ Vector staged[kThreads];
  const auto incremented = [](Vector vector) {
    for (Element& element : vector.elements) element += 1;
    return vector;
  };
  staged[threadIdx.x] = incremented(static_cast<Vector*>(values)[threadIdx.x]);
  __syncthreads();
  static_cast<Vector*>(values)[threadIdx.x] = incremented(staged[kThreads - 1 - threadIdx.x]);
}

#define REVERSE(name, Element, count) \
  extern "C" __global__ void reverse_##name##_##count(void* values) { reverse<Element, count>(values); }
REVERSE(int8, signed char, 1)
REVERSE(int8, signed char, 2)
REVERSE(int8, signed char, 4)
REVERSE(int16, short, 1)
REVERSE(int16, short, 2)
REVERSE(int16, short, 4)
REVERSE(float32, float, 2)
REVERSE(float64, double, 1)
REVERSE(float64, double, 2)

// NVRTC loads all four words, and marks the one that is not used.
extern "C" __global__ void add_three_of_four(const float4* source, float* sums) {
  __shared__ float4 staged[kThreads];
  staged[threadIdx.x] = source[threadIdx.x];
  __syncthreads();
  const float4& other = staged[kThreads - 1 - threadIdx.x];
  sums[threadIdx.x] = other.x + other.y + other.z;
}

extern "C" __global__ void widen(const int* source, long long* target, int number) {
  target[threadIdx.x] = source[threadIdx.x];
  target[kThreads + threadIdx.x] = number;
}

extern "C" __global__ void scan(int* values) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  Scan(storage).InclusiveSum(values[threadIdx.x], values[threadIdx.x]);
}

// Each thread gets five facts about its warp's values.
extern "C" __global__ void summarise(const int* values, int (*facts)[5]) {
  const auto warp = cg::tiled_partition<32>(cg::this_thread_block());
  const int value = values[threadIdx.x];
  int* own = facts[threadIdx.x];
  own[0] = __any_sync(~0u, value < 0);
  own[1] = __all_sync(~0u, value >= 0);
  own[2] = __popc(warp.ballot(value % 2));
  own[3] = cg::reduce(warp, value, cg::plus<int>());
  own[4] = cg::reduce(warp, value, cg::greater<int>());
}

// Adds up the threads' vectors, and hands out tickets.
extern "C" __global__ void add_atomically(const float4* values, float* sums, double* wide_sum, int* tickets) {
  const float4 value = values[threadIdx.x];
  atomicAdd(reinterpret_cast<float4*>(sums), value);
  atomicAdd(reinterpret_cast<float2*>(sums + 4), make_float2(value.x, value.y));
  atomicAdd(sums + 6, value.z);
  atomicAdd(wide_sum, double(value.w));
  tickets[1 + threadIdx.x] = atomicAdd(tickets, 1);
}

// Each block of a cluster takes the next block's values, from its shared memory.
extern "C" __global__ void rotate_blocks(int* values) {
  __shared__ int staged[kThreads];
  const auto cluster = cg::this_cluster();
  int& own = values[blockIdx.x * kThreads + threadIdx.x];
  staged[threadIdx.x] = own;
  cluster.sync();
  own = cluster.map_shared_rank(staged, (cluster.block_rank() + 1) % cluster.num_blocks())[threadIdx.x];
  cluster.sync();
}

// On sm_90 libcu++ makes a bulk copy of this.
extern "C" __global__ void reverse_by_bulk_copy(const int* source, int* target) {
  alignas(16) __shared__ int staged[kThreads];
  __shared__ cuda::barrier<cuda::thread_scope_block> landed;
  if (threadIdx.x == 0) init(&landed, kThreads);
  __syncthreads();
  if (threadIdx.x == 0) cuda::memcpy_async(staged, source, cuda::aligned_size_t<16>(sizeof staged), landed);
  auto* mbarrier = cuda::device::barrier_native_handle(landed);
  cuda::ptx::mbarrier_arrive(mbarrier);
  while (!cuda::ptx::mbarrier_try_wait_parity(cuda::ptx::sem_acquire, cuda::ptx::scope_cluster, mbarrier, 0)) {}
  target[threadIdx.x] = staged[kThreads - 1 - threadIdx.x];
}

struct alignas(64) TensorMap {
  char opaque[128];
};

// Copies the box of 2 x 4 x 4 x 32 floats that starts at [1, 2, 1, 16].
extern "C" __global__ void copy_box(const __grid_constant__ TensorMap map, float* target) {
  constexpr int kElements = 1024;
  alignas(128) __shared__ float box[kElements];
  __shared__ cuda::std::uint64_t landed;
  namespace ptx = cuda::ptx;
  if (threadIdx.x == 0) {
    ptx::mbarrier_init(&landed, 1);
    ptx::fence_proxy_async();
    ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, box, &map, {16, 1, 2, 1}, &landed);
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &landed, sizeof box);
  }
  __syncthreads();
  while (!ptx::mbarrier_try_wait_parity(&landed, 0)) {}
  for (int index = threadIdx.x; index < kElements; index += kThreads) target[index] = box[index];
}

// CUTLASS's cp.async has no source size, and its wait for every group is an instruction of its own.
extern "C" __global__ void reverse_by_async_copy(const int4* source, int4* target) {
  __shared__ int4 staged[kThreads];
  cutlass::arch::cp_async<sizeof(int4), cutlass::arch::CacheOperation::Global>(&staged[threadIdx.x], &source[threadIdx.x]);
  cutlass::arch::cp_async_wait<0>();
  __syncthreads();
  target[threadIdx.x] = staged[kThreads - 1 - threadIdx.x];
}
